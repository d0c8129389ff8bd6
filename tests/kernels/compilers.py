"""Whether the tests that compile for a GPU can run here."""

import shutil

import jax
import pytest

from pe_jax.errors import UserError
from pe_jax.kernels import gpu
from pe_jax.kernels.gpu import cards


def require_compilers():
    """Skips the test unless this machine can compile the GPU kernels."""
    if jax.__version_info__ < gpu.MIN_JAX:
        pytest.skip("Mosaic GPU needs a later jax")
    if not shutil.which("ptxas"):
        pytest.skip("ptxas is not on the PATH")
    try:
        cards.absent("h100")
    except UserError:
        pytest.skip("jax's CUDA plug-in is not installed")
