import functools
import multiprocessing
from concurrent import futures

import pytest


@pytest.fixture(scope="module")
def elsewhere():
    """A process for each card but the H100, since jax keeps to the first that it compiles for."""
    pools = []

    @functools.cache
    def pool(card):
        pools.append(futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")))
        return pools[-1]

    yield pool
    for opened in pools:
        opened.shutdown()
