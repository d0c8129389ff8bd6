"""The fastest implementation that passes its check on this chip. Trained models are evaluated through it.

Training checks its kernels before the first step. An evaluation cannot know its shapes ahead, so here each kind
of call is checked when it is first traced.
"""

import concurrent.futures
import logging

import jax

from pe_jax import hosts
from pe_jax.kernels import dispatch
from pe_jax.kernels.call import Operands, Options, Result
from pe_jax.kernels.checks import preflight

log = logging.getLogger(__name__)


def refusal(options: Options, operands: Operands) -> None:
    """It serves every call, since `xla` does."""


def attend(options: Options, operands: Operands) -> Result:
    """One query would be a tile of padding to the fused kernels, so `xla` serves it, as in a cache."""
    name = "xla" if operands.q.shape[1] == 1 else None
    choice = dispatch.choose(name, options, operands)
    for fallback in preflight.fallbacks([choice]):
        if _passes(choice):
            break
        log.error("Computing with %r instead.", fallback)
        name = fallback
        choice = dispatch.choose(name, options, operands)
    return dispatch.attend(name, options, operands)


def _passes(choice: dispatch.Choice) -> bool:
    """The check runs in a thread of its own, which is outside the trace and the mesh that this one is in."""
    with concurrent.futures.ThreadPoolExecutor(1) as thread:
        passed = thread.submit(preflight.passes_here, [choice]).result()
    spans_hosts = jax.sharding.get_abstract_mesh().size > jax.local_device_count()
    return bool(hosts.gather(passed).all()) if spans_hosts else passed
