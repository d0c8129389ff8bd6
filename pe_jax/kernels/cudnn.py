"""The `query` and `key` hooks in XLA, and then cuDNN's flash attention, for Ampere and later cards.

Whatever cuDNN could only do with a dense mask or bias is refused.
"""

import functools

import jax
import jax.numpy as jnp

from pe_jax.kernels import chips, hooks
from pe_jax.kernels.call import Operands, Options, Result
from pe_jax.kernels.gpu import cards


def refusal(options: Options, operands: Operands) -> str | None:
    """Why cuDNN cannot serve the call, or None."""
    card = cards.current()
    if card is None or card.capability < cards.AMPERE:
        return f"it needs an NVIDIA GPU of compute capability 8.0 or later, not {chips.current().kind}"
    if not card.present:
        return "cuDNN compiles only on a machine that has the card"
    if operands.q.dtype == jnp.float32:
        return "it needs bfloat16 or float16, not float32"
    if options.encoding.has("lag_bias") or options.encoding.has("score"):
        return f"{options.encoding} changes the logits, which would take a dense bias"
    if operands.rows.segments is not None:
        return "segments would take a dense mask"
    if options.window is not None and not options.is_causal:
        return "its window is causal only"
    if options.is_causal and (options.shift != 0 or operands.q.shape[1] != operands.k.shape[1]):
        return "its causal mask needs as many queries as keys, at offsets that are known to be equal"
    if options.return_lse:
        return "its log-sum-exp has no gradient"
    # Past 128, jax accepts every card after Ampere, but cuDNN's backward pass is sure only on Hopper.
    limit = 256 if card.capability == cards.HOPPER else 128
    width = _width(jax.eval_shape(functools.partial(hooks.map_queries_and_keys, options), operands))
    if width > limit:
        return f"on {card.kind} its heads are at most {limit} wide, and these are {width} once encoded"
    return None


def attend(options: Options, operands: Operands) -> Result:
    """Attention by `jax.nn.dot_product_attention`."""
    mapped = hooks.map_queries_and_keys(options, operands)
    width = _width(mapped)
    out = jax.nn.dot_product_attention(
        *(jnp.pad(x, [(0, 0)] * 3 + [(0, width - x.shape[-1])]) for x in (mapped.q, mapped.k, mapped.v)),
        scale=options.scale,
        is_causal=options.is_causal,
        local_window_size=None if options.window is None else (options.window - 1, 0),
        implementation="cudnn",
    )
    return out[..., : operands.v.shape[-1]], None


def _width(mapped: Operands) -> int:
    """cuDNN takes one width for queries, keys and values, which is a multiple of 8."""
    return -(-max(mapped.q.shape[-1], mapped.v.shape[-1]) // 8) * 8
