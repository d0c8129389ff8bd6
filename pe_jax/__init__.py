"""Positional encodings for JAX, and one fused attention function that runs them all.

What a module lists in `__all__` is public, and later releases keep it. All else may change. This module's `__all__`
is what `_library.py` imports.
"""

import importlib.util
from typing import TYPE_CHECKING, Any

from pe_jax import _xla_flags

_xla_flags.avoid_miscompilation()

__version__ = "0.1.0"

if TYPE_CHECKING:
    from pe_jax import nnx as nnx
    from pe_jax._library import *  # noqa: F403
    from pe_jax.api.encodings import show as show
    from pe_jax.api.evaluations import evaluate as evaluate
    from pe_jax.api.reports import report as report
    from pe_jax.api.training import list_runs as list_runs
    from pe_jax.api.training import sweep as sweep
    from pe_jax.api.training import train as train
    from pe_jax.runs.progress import status as status
    from pe_jax.tasks.own import Task as Task
else:

    def __getattr__(name: str) -> Any:
        """JAX loads on first use, so that the command line can answer `--help` without it."""
        _xla_flags.avoid_miscompilation()  # again, as the user may have replaced XLA_FLAGS since the import
        if name in ("data", "nnx", "runs"):
            return importlib.import_module(f"pe_jax.{name}")
        # These are not in `__all__`, as they need the trainer's packages.
        if name in ("evaluate", "list_runs", "report", "show", "status", "sweep", "train"):
            return getattr(importlib.import_module("pe_jax.api"), name)
        if name == "Task":
            return importlib.import_module("pe_jax.tasks.own").Task
        if name == "__all__":
            return sorted(_exports())
        # `from pe_jax import cli` asks here before it imports the module.
        may_be_exported = name.isidentifier() and not name.startswith("_")
        if may_be_exported and not importlib.util.find_spec(f"pe_jax.{name}") and name in _exports():
            return globals().setdefault(name, _exports()[name])
        raise AttributeError(f"module 'pe_jax' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return sorted({*globals(), *__getattr__("__all__")})

    def _exports() -> dict[str, Any]:
        library = importlib.import_module("pe_jax._library")
        return {name: value for name, value in vars(library).items() if not name.startswith("_")}
