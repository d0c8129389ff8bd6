"""Chooses the implementation of a call.

An implementation is a module of this package with two functions of `(options, operands)`: `refusal`
gives the reason why it cannot serve the call here, or None, and `attend` gives the `Result`.
"""

import contextlib
import contextvars
import importlib
from collections.abc import Iterator
from types import ModuleType
from typing import NamedTuple

import jax

from pe_jax.errors import require, require_choice
from pe_jax.kernels import chips
from pe_jax.kernels.call import Operands, Options, Result

IMPLEMENTATIONS = ("reference", "xla", "tpu", "gpu", "cudnn")

# Fastest first; `xla` serves whatever these refuse.
_PREFERRED = {"tpu": ("tpu",), "gpu": ("cudnn", "gpu")}


class Choice(NamedTuple):
    """The implementation that served a call, and the call's shapes on one device."""

    implementation: str
    options: Options
    operands: Operands


_record: contextvars.ContextVar[list[Choice] | None] = contextvars.ContextVar("record", default=None)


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


def attend(name: str | None, options: Options, operands: Operands) -> Result:
    """Runs the call on the implementation that `choose` gives."""
    name = choose(name, options, operands)
    if (choices := _record.get()) is not None:
        shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), operands)
        choices.append(Choice(name, options, shapes))
    return _compiled(name, options, operands)


@contextlib.contextmanager
def recording() -> Iterator[list[Choice]]:
    """Collects the choice for each call that is traced meanwhile."""
    choices: list[Choice] = []
    token = _record.set(choices)
    try:
        yield choices
    finally:
        _record.reset(token)


@jax.jit(static_argnums=(0, 1))
def _compiled(name: str, options: Options, operands: Operands) -> Result:
    return load(name).attend(options, operands)
