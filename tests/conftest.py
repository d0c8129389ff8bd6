import os
import random
from pathlib import Path

# Keeps libtpu, where it is installed without a TPU, from asking a cloud metadata server for one.
os.environ.setdefault("TPU_SKIP_MDS_QUERY", "1")
os.environ.setdefault(
    "PE_JAX_PROGRESS_SECONDS", "0"
)  # or what a command prints would depend on the machine's speed

import jax
import pytest

if jax.__version_info__ >= (0, 11, 2) and (os.cpu_count() or 1) < 8:
    os.environ.setdefault("PJRT_NPROC", "8")  # the threads that Mosaic GPU's interpreter needs


def pytest_addoption(parser):
    parser.addoption(
        "--quick-compile", action="store_true", help="have XLA optimise less, and keep its programs"
    )


def pytest_configure(config):
    if config.getoption("--quick-compile"):
        flags = [os.environ.get("XLA_FLAGS", ""), "--xla_backend_optimization_level=0"]
        if jax.__version_info__ < (0, 11):
            flags.append("--xla_cpu_use_fusion_emitters=false")
        os.environ["XLA_FLAGS"] = " ".join(flags).strip()
        # For every worker, for the processes that tests start, and for the next run.
        folder = os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", str(config.cache.mkdir("compiled")))
        os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"
        jax.config.update("jax_compilation_cache_dir", folder)
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)


@pytest.fixture
def strict():
    """Makes implicit dtype and rank promotion an error."""
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        yield


@pytest.fixture(scope="session")
def data_dir():
    """The folder of real data sets."""
    if not os.environ.get("PE_JAX_DATA"):
        pytest.skip("PE_JAX_DATA does not name a folder of real data")
    return Path(os.environ["PE_JAX_DATA"]).resolve()


@pytest.fixture(scope="session", autouse=True)
def _own_cache(tmp_path_factory):
    """Keeps prepared data out of the user's cache."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PE_JAX_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """The settings of a run that takes a moment, on twelve seeded documents."""
    folder, rng = tmp_path_factory.mktemp("corpus"), random.Random(0)
    words = ["tide", "rock", "gull", "salt", "wind", "boat", "rope", "knot", "mast", "dune"]
    for number in range(12):
        (folder / f"{number:02}.txt").write_text(
            " ".join(rng.choices(words, k=rng.randint(8, 12) + 40 * (number % 10 == 1)))
        )
    return [
        *(f"data.path={folder}", "data.tokenizer=bytes", "model.layers=1", "model.width=16", "model.heads=2"),
        *(
            "train.length=16",
            "train.batch_size=8",
            "train.steps=12",
            "train.warmup_steps=2",
            "train.log_every=1",
        ),
        *("train.checkpoint_every=4", "eval.lengths=16", "eval.tokens=32"),
    ]
