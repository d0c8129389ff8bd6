"""A run's directory: its lock, checkpoints, metrics and results. `load` opens one, or a public model."""

import importlib
from typing import TYPE_CHECKING, Any

__all__ = ["Trained", "load"]

if TYPE_CHECKING:
    from pe_jax.runs.opened import Trained, load
else:

    def __getattr__(name: str) -> Any:
        """JAX loads on first use, so that `pe-jax status` can read a run without it."""
        if name in __all__:
            return getattr(importlib.import_module("pe_jax.runs.opened"), name)
        raise AttributeError(f"module 'pe_jax.runs' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
