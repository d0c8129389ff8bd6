import os

# Keeps libtpu, where it is installed without a TPU, from asking a cloud metadata server for one.
os.environ.setdefault("TPU_SKIP_MDS_QUERY", "1")

import jax
import pytest


@pytest.fixture
def strict():
    """Makes implicit dtype and rank promotion an error."""
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        yield
