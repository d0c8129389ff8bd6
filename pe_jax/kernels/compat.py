"""What differs between the supported versions of jax, or has no public name in them."""

import importlib
from typing import Any


def mosaic_gpu() -> Any:
    """Pallas's Mosaic GPU module. It is untyped, as its signatures differ in a jax too old for the kernels."""
    return importlib.import_module("jax.experimental.pallas.mosaic_gpu")


def cuda_runtime_version() -> int | None:
    """The CUDA runtime that jax has loaded, such as 12091 for 12.9.1. None if there is no telling."""
    try:
        from jax._src.lib import cuda_versions

        return cuda_versions.cuda_runtime_get_version() if cuda_versions else None
    except (ImportError, RuntimeError):
        return None
