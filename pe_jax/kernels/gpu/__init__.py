"""Flash attention for Hopper cards (H100 and H200), in Mosaic GPU.

The `query` and `key` hooks run in XLA first. `score` and `lag_bias` run in the kernels: see `pairwise` and
`lags`. `pipeline` moves the data, `tiles` makes logits of it, and `forward` and `backward` hold the kernels.
"""

import functools
import os

import jax
import jax.numpy as jnp

from pe_jax.kernels import chips, compat, hooks
from pe_jax.kernels.call import Operands, Options, Result
from pe_jax.kernels.gpu import cards, lags, pairwise

MIN_JAX = (0, 12, 1)

_MAX_KEY_WIDTH, _MAX_VALUE_WIDTH = 256, 128
_MAX_GRID = 65_535
_INTERPRETER_THREADS = 7  # three warpgroups, their callers and their copies; each device takes one more


def refusal(options: Options, operands: Operands) -> str | None:
    """Why the kernels cannot serve the call, or None."""
    if jax.__version_info__ < MIN_JAX:
        return (
            f"it needs jax {'.'.join(map(str, MIN_JAX))} or later (and so Python 3.12), not {jax.__version__}"
        )
    if reason := _interpreter_refusal() if options.interpret else _card_refusal():
        return reason
    if operands.q.dtype == jnp.float32:
        return "it needs bfloat16 or float16, not float32"
    mapped = jax.eval_shape(functools.partial(hooks.map_queries_and_keys, options), operands)
    batch, _, heads, width = mapped.q.shape
    if width > _MAX_KEY_WIDTH or operands.v.shape[3] > _MAX_VALUE_WIDTH:
        return (
            f"keys may be {_MAX_KEY_WIDTH} wide once encoded, and values {_MAX_VALUE_WIDTH}, "
            f"not {width} and {operands.v.shape[3]}"
        )
    if max(batch, heads) > _MAX_GRID:
        return f"a launch holds at most {_MAX_GRID} sequences and as many heads"
    if (staged := pairwise.stage(options, operands)) and (obstacle := staged[0].obstacle()):
        reason = f"{options.encoding} needs {obstacle} for each pair of tokens"
        if options.encoding.lag_horizon is not None and lags.horizon(options) is None:
            return f"{reason}; that takes default positions and a lag_horizon of at most {lags.MAX_HORIZON}"
        return reason
    return None


def attend(options: Options, operands: Operands) -> Result:
    """Attention by the kernels."""
    from pe_jax.kernels.gpu import flash  # Pallas is slow to load, and an old one lacks what this needs

    return flash.attend(options, operands)


def _card_refusal() -> str | None:
    card = cards.current()
    if card is None or card.capability != cards.HOPPER:
        return f"it needs a Hopper GPU (H100 or H200) or interpret=True, not {chips.current().kind}"
    if card.present and 12_080 <= (compat.cuda_runtime_version() or 0) < 12_091:
        return "ptxas from CUDA 12.8.0 to 12.9.0 is known to miscompile masked attention: use 12.9.1 or later"
    return None


def _interpreter_refusal() -> str | None:
    """The interpreter blocks threads of XLA's pool, and with too few it would wait for ever."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    pool = max(int(os.environ.get("PJRT_NPROC") or os.environ.get("NPROC") or cores), len(jax.devices("cpu")))
    needed = _INTERPRETER_THREADS + max(jax.sharding.get_abstract_mesh().size, 1)
    if pool < needed:
        return f"its interpreter needs {needed} CPU threads and has {pool}: start Python with PJRT_NPROC={needed}"
    return None
