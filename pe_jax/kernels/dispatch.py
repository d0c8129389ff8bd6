"""Chooses the implementation of a call.

An implementation is a module of this package with two functions of `(options, operands)`: `refusal`
gives the reason why it cannot serve the call here, or None, and `attend` gives the `Result`.
"""

import contextlib
import contextvars
import functools
import importlib
import logging
from collections.abc import Iterator
from types import ModuleType
from typing import NamedTuple

import jax

from pe_jax.errors import require, require_choice
from pe_jax.kernels import chips, manual, trees
from pe_jax.kernels.call import Operands, Options, Result

log = logging.getLogger(__name__)

IMPLEMENTATIONS = ("reference", "xla", "tpu", "gpu", "cudnn")
CHECKED = "checked"  # which stands for the fastest of those that passes its check on this chip

# Fastest first; `xla` serves whatever these refuse.
_PREFERRED = {"tpu": ("tpu",), "gpu": ("cudnn", "gpu")}


class Choice(NamedTuple):
    """The implementation that served a call, and the call's shapes on one device."""

    implementation: str
    options: Options
    operands: Operands
    refusals: dict[str, str]  # of the faster implementations, if none was named

    def __str__(self) -> str:
        line = f"{self.implementation} for {self.options.encoding}"
        if self.implementation != "xla" or not self.refusals:
            return line
        reasons = ". ".join(f"Not {name}: {reason}" for name, reason in self.refusals.items())
        return f"{line}, which is slow on this chip ({reasons})"


_recorded: contextvars.ContextVar[list[Choice] | None] = contextvars.ContextVar("record", default=None)


def load(name: str) -> ModuleType:
    """Imports an implementation on first use, since Pallas is slow to load."""
    if name != CHECKED:
        require_choice("implementation", name, IMPLEMENTATIONS)
    return importlib.import_module(f"pe_jax.kernels.{name}")


def has_kernels() -> bool:
    """Whether anything but plain XLA may be chosen on this chip."""
    return chips.current().platform in _PREFERRED


def choose(name: str | None, options: Options, operands: Operands) -> Choice:
    """The fastest implementation that can serve the call, or else the named one, which must be able to."""
    shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), operands)
    refusals: dict[str, str] = {}
    for candidate in _candidates(operands) if name is None else (name,):
        reason = load(candidate).refusal(options, operands)
        if reason is None and name is None and candidate == "cudnn":
            reason = load(candidate).extravagance(options, operands)
        if reason is None:
            return Choice(candidate, options, shapes, refusals)
        require(name is None, f"the {name!r} implementation cannot run this attention: {reason}")
        refusals[candidate] = reason
    return Choice("xla", options, shapes, refusals)


def attend(name: str | None, options: Options, operands: Operands) -> Result:
    """Runs the call on the implementation that `choose` gives. A slow choice is recorded, or else logged."""
    choice = choose(name, options, operands)
    if (choices := _recorded.get()) is not None:
        choices.append(choice)
    elif choice.implementation == "xla" and choice.refusals:
        warn_once(f"Attention runs on {choice}.")
    kernel = functools.partial(_compiled, choice.implementation, options)
    if axes := trees.varying_axes(operands):  # in the caller's `jax.shard_map`
        operands = trees.varying(operands, axes)
        if choice.implementation not in ("reference", "xla"):
            return manual.unchecked(kernel, axes, operands)
    return kernel(operands)


@contextlib.contextmanager
def recording() -> Iterator[list[Choice]]:
    """Collects the choice for each call that is traced meanwhile."""
    choices: list[Choice] = []
    token = _recorded.set(choices)
    try:
        yield choices
    finally:
        _recorded.reset(token)


def _candidates(operands: Operands) -> tuple[str, ...]:
    """On packed rows cuDNN fills a workspace many times the size of q, so there our own kernels come first."""
    candidates = _PREFERRED.get(chips.current().platform, ())
    return candidates if operands.rows.segments is None else candidates[::-1]


@jax.jit(static_argnums=(0, 1))
def _compiled(name: str, options: Options, operands: Operands) -> Result:
    with options.products():
        return load(name).attend(options, operands)


@functools.cache
def warn_once(message: str) -> None:
    log.warning("%s", message)
