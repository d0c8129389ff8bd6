"""Chooses the implementation of a call.

An implementation is a module of this package with two functions of `(options, operands)`: `refusal`
gives the reason why it cannot serve the call here, or None, and `attend` gives the `Result`.
"""

import importlib
from types import ModuleType

from pe_jax.errors import require, require_choice
from pe_jax.kernels import chips
from pe_jax.kernels.call import Operands, Options

IMPLEMENTATIONS = ("reference", "xla", "tpu", "gpu", "cudnn")

# Fastest first; `xla` serves whatever these refuse.
_PREFERRED = {"tpu": ("tpu",), "gpu": ("cudnn", "gpu")}


def load(name: str) -> ModuleType:
    """Imports an implementation on first use, since Pallas is slow to load."""
    require_choice("implementation", name, IMPLEMENTATIONS)
    return importlib.import_module(f"pe_jax.kernels.{name}")


def choose(name: str | None, options: Options, operands: Operands) -> str:
    """The fastest implementation that can serve the call, or else the named one, which must be able to."""
    if name is None:
        preferred = _PREFERRED.get(chips.current().platform, ())
        return next((name for name in preferred if load(name).refusal(options, operands) is None), "xla")
    reason = load(name).refusal(options, operands)
    require(reason is None, f"the {name!r} implementation cannot run this attention: {reason}")
    return name
