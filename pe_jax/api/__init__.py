"""What the commands do, as functions that return data. Each loads on first use, so a command imports only its own."""

import importlib
from typing import Any

__all__ = ["evaluate", "list_runs", "report", "show", "status", "sweep", "train"]

_MODULES = {
    "evaluate": "api.evaluations",
    "list_runs": "api.training",
    "report": "api.reports",
    "show": "api.encodings",
    "status": "runs.progress",
    "sweep": "api.training",
    "train": "api.training",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"pe_jax.{_MODULES[name]}"), name)
