"""Flash attention in Mosaic GPU, for NVIDIA cards from Ampere on.

`common` holds the kernels. `sm90` moves and multiplies their blocks on Hopper, and `sm80` on the other cards. The
`query` and `key` hooks run in XLA first, and `score` and `lag_bias` run in the kernels.
"""

import functools
import os

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name

from pe_jax.kernels import chips, compat, hooks, residuals
from pe_jax.kernels.call import NOT_DENSE, Operands, Options, Result, unserved
from pe_jax.kernels.gpu import cards
from pe_jax.kernels.gpu.common import lags, pairwise

MIN_JAX = (0, 11, 2)
NOT_TAKEN = dict.fromkeys(("mask", "bias"), NOT_DENSE)

_MAX_KEY_WIDTH, _MAX_VALUE_WIDTH = 256, 128
_MAX_GRID = 65_535
_MAX_SOFT_CAP = 1024  # a capped logit is off by about 2^-21 of the cap
_INTERPRETER_THREADS = 7  # three warpgroups, their callers and their copies; each device takes one more


def refusal(options: Options, operands: Operands) -> str | None:
    """Why the kernels cannot serve the call, or None."""
    if jax.__version_info__ < MIN_JAX:
        wanted = ".".join(map(str, MIN_JAX))
        return f"it needs jax {wanted} or later, not {jax.__version__}; install pe_jax on Python 3.12"
    of_machine = _interpreter_refusal() if _interprets(options) else _card_refusal()
    return of_machine or obstacle(options, operands)


def obstacle(options: Options, operands: Operands) -> str | None:
    """What in the call the kernels cannot serve on any card, or None."""
    if operands.q.dtype == jnp.float32:
        return cards.NOT_FLOAT32
    if reason := unserved(NOT_TAKEN, options, operands):
        return reason
    if (options.soft_cap or 0) > _MAX_SOFT_CAP:
        return f"its tanh is too coarse for a soft_cap above {_MAX_SOFT_CAP}"
    mapped = jax.eval_shape(functools.partial(hooks.map_queries_and_keys, options), operands)
    batch, _, heads, width = mapped.q.shape
    if width > _MAX_KEY_WIDTH or operands.v.shape[3] > _MAX_VALUE_WIDTH:
        return (
            f"keys may be {_MAX_KEY_WIDTH} wide once encoded, and values {_MAX_VALUE_WIDTH}, "
            f"not {width} and {operands.v.shape[3]}; use more and narrower heads"
        )
    if max(batch, heads) > _MAX_GRID:
        return f"a launch holds at most {_MAX_GRID} sequences and as many heads; use a smaller batch"
    if (staged := pairwise.stage(options, operands)) and (needed := staged[0].obstacle()):
        reason = f"{options.encoding} needs {needed} for each pair of tokens"
        if options.encoding.lag_horizon is not None and lags.horizon(options) is None:
            return f"{reason}; that takes default positions and a lag_horizon of at most {lags.MAX_HORIZON}"
        return f"{reason}; docs/reference/gpu.md lists what a hook may use"
    return None


def attend(options: Options, operands: Operands) -> Result:
    """Attention by the kernels."""
    from pe_jax.kernels.gpu import sm80, sm90  # Pallas is slow to load, and an old one lacks what these need
    from pe_jax.kernels.gpu.common import flash

    operands = pre_pass(options, operands)
    card, interpret = cards.current(), _interprets(options)
    capability = cards.imitated() or (card.capability if card else cards.HOPPER)
    if capability == cards.HOPPER:
        return flash.attend(sm90.Pipeline(interpret), options, operands)
    has_tma = interpret or capability > cards.HOPPER  # the interpreter has no cp.async
    return flash.attend(sm80.Pipeline(interpret, has_tma), options, operands)


def pre_pass(options: Options, operands: Operands) -> Operands:
    """The `query` and `key` hooks. The gradient redoes them: their float32 steps cost more to keep than to compute."""

    @functools.partial(jax.checkpoint, prevent_cse=False)
    def mapped(operands: Operands) -> tuple[jax.Array, ...]:
        return hooks.map_queries_and_keys(options, operands)[:2]

    q, k = mapped(operands)
    q, k, v = (checkpoint_name(x, residuals.INPUTS) for x in (q, k, operands.v))
    return operands._replace(q=q, k=k, v=v)


def _interprets(options: Options) -> bool:
    return options.interpret or (cards.imitated() is not None and chips.current().platform == "cpu")


def _card_refusal() -> str | None:
    card = cards.current()
    if card is None or card.capability < cards.AMPERE:
        kind = chips.current().kind
        return f"it needs an NVIDIA GPU of compute capability 8.0 or later, or interpret=True, not {kind}"
    if card.present and 12_080 <= (compat.cuda_runtime_version() or 0) < 12_091:
        return "ptxas from CUDA 12.8.0 to 12.9.0 is known to miscompile masked attention; use 12.9.1 or later"
    return None


def _interpreter_refusal() -> str | None:
    """The interpreter blocks threads of XLA's pool, and with too few it would wait for ever."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    pool = max(int(os.environ.get("PJRT_NPROC") or os.environ.get("NPROC") or cores), len(jax.devices("cpu")))
    needed = _INTERPRETER_THREADS + max(jax.sharding.get_abstract_mesh().size, 1)
    if pool < needed:
        return f"its interpreter needs {needed} CPU threads and has {pool}: start Python with PJRT_NPROC={needed}"
    return None
