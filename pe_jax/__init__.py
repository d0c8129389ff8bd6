"""Positional encodings for JAX, and one fused attention function that runs them all.

What a module lists in `__all__` is public, and later releases keep it. All else may change.
"""

import importlib
from typing import TYPE_CHECKING, Any

from pe_jax import _xla_flags

_xla_flags.avoid_miscompilation()

__version__ = "0.1.0"

__all__ = [
    "FIRE",
    "KERPLE",
    "ALiBi",
    "AxialALiBi",
    "AxialPoPE",
    "AxialRoPE",
    "Call",
    "CoPE",
    "Compose",
    "Context",
    "Coordinates",
    "DualChunk",
    "Encoding",
    "FoX",
    "Layer",
    "Learned",
    "MRoPE",
    "MixedRoPE",
    "NoPE",
    "PaTH",
    "PeNorm",
    "PoPE",
    "Prepared",
    "ReRoPE",
    "RoPE",
    "SelectiveRoPE",
    "SelfExtend",
    "Shaw",
    "SiPE",
    "Sinusoidal",
    "StickBreaking",
    "Streaming",
    "T5Bias",
    "Tokens",
    "TransformerXL",
    "UserError",
    "Vectors",
    "XPos",
    "attention",
    "attention_fn",
    "grid",
    "logit_scales",
    "pope",
    "rope",
    "scalings",
]

if TYPE_CHECKING:
    from pe_jax import nnx as nnx
    from pe_jax._library import *  # noqa: F403
    from pe_jax.api import evaluate as evaluate
    from pe_jax.api import report as report
    from pe_jax.api import show as show
    from pe_jax.api import sweep as sweep
    from pe_jax.api import train as train
    from pe_jax.tasks.own import Task as Task
else:

    def __getattr__(name: str) -> Any:
        """JAX loads on first use, so that the command line can answer `--help` without it."""
        _xla_flags.avoid_miscompilation()  # again, as the user may have replaced XLA_FLAGS since the import
        if name in ("data", "nnx", "runs"):
            return importlib.import_module(f"pe_jax.{name}")
        if name in (
            "evaluate",
            "report",
            "show",
            "sweep",
            "train",
        ):  # not in `__all__`, as they need the trainer's packages
            return getattr(importlib.import_module("pe_jax.api"), name)
        if name == "Task":
            return importlib.import_module("pe_jax.tasks.own").Task
        if name not in __all__:
            raise AttributeError(f"module 'pe_jax' has no attribute {name!r}")
        return globals().setdefault(name, getattr(importlib.import_module("pe_jax._library"), name))

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
