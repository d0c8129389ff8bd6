"""The `query` and `key` hooks in XLA, and then cuDNN's flash attention, for Ampere and later cards.

Whatever cuDNN could only do with a dense mask or bias is refused.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_batching import sequential_vmap
from jaxtyping import Array, Bool, Int

from pe_jax.kernels import chips, compat, gpu, hooks, residuals, xla
from pe_jax.kernels.call import NOT_DENSE, Operands, Options, Result, unserved
from pe_jax.kernels.gpu import cards

MOST_WORKSPACE = 2**30  # bytes

NOT_TAKEN = {
    **dict.fromkeys(("key_start", "key_stop"), "cuDNN would need a dense mask for it"),
    **dict.fromkeys(("mask", "bias"), NOT_DENSE),
    "soft_cap": "jax cannot ask cuDNN for one in every supported version",
    "sink_logits": "they act through the log-sum-exp, and cuDNN's has no gradient",
    "dropout_rate": "cuDNN's seed is a constant of the program, not a key",
    "return_lse": "its log-sum-exp has no gradient",
}


def refusal(options: Options, operands: Operands) -> str | None:
    """Why cuDNN cannot serve the call, or None."""
    card = cards.current()
    if card is None or card.capability < cards.AMPERE:
        return f"it needs an NVIDIA GPU of compute capability 8.0 or later, not {chips.current().kind}"
    if not card.present:
        return "it compiles only on a machine that has the card"
    if reason := obstacle(card, options, operands):
        return reason
    vectors = jax.eval_shape(functools.partial(_vectors, options), operands)
    try:
        jax.eval_shape(functools.partial(jax.vjp, functools.partial(_call, options)), *vectors)
    except (RuntimeError, ValueError) as error:
        return f"jax refuses the call ({str(error).rstrip('.')}); pip install '.[cuda]' brings a recent cuDNN"
    return None


def obstacle(card: cards.Card, options: Options, operands: Operands) -> str | None:
    """What in the call cuDNN cannot serve on this card, or None."""
    if operands.q.dtype == jnp.float32:
        return cards.NOT_FLOAT32
    if options.encoding.has("lag_bias") or options.encoding.has("score"):
        return f"{options.encoding} changes the logits, which would take a dense bias"
    is_packed = operands.rows.segments is not None
    if is_packed and card.capability < cards.HOPPER:
        return "it takes packed documents only from compute capability 9.0 on"
    if options.window is not None and not options.is_causal:
        return "its window is causal only"
    if (options.is_causal or is_packed) and (
        options.shift != 0 or operands.q.shape[1] != operands.k.shape[1]
    ):
        return "its masks need as many queries as keys, at offsets that are known to be equal"
    if reason := unserved(NOT_TAKEN, options, operands):
        return reason
    # Past 128, jax accepts every card after Ampere, but cuDNN's backward pass is sure only on Hopper.
    limit = 256 if card.capability == cards.HOPPER else 128
    q, _, _ = jax.eval_shape(functools.partial(_vectors, options), operands)
    if q.shape[3] > limit:
        return f"on {card.kind} its heads are at most {limit} wide, and these are {q.shape[3]} once encoded"
    if is_packed and q.size >= 2**31:
        return "its offsets of packed documents are 32-bit; use a smaller batch"
    return None


def extravagance(options: Options, operands: Operands) -> str | None:
    """Why cuDNN should serve the call only if it is named, or None.

    XLA sizes the gradient's workspace as if each document of a packed row were as long as the row.
    """
    if operands.rows.segments is None:
        return None
    q, _, _ = jax.eval_shape(functools.partial(_vectors, options), operands)
    workspace = 4 * q.size * most_documents(q.shape[1])
    if workspace <= MOST_WORKSPACE:
        return None
    return f"for these packed rows its gradient takes {workspace / 2**30:.1f} GiB of workspace; name it to allow that"


def attend(options: Options, operands: Operands) -> Result:
    """Attention by cuDNN."""
    (batch, length, *_), (_, kv_length, _, value_width) = operands.q.shape, operands.v.shape

    def by_cudnn(operands: Operands, masking: dict[str, Array]) -> Array:
        out = _unbatched(functools.partial(_call, options), _vectors(options, operands), masking)
        return out[:, :length, :, :value_width]

    if operands.rows.segments is None or operands.cols.segments is None:
        if kv_length % 2 == 0 or options.is_causal:  # which hides the added key already
            return by_cudnn(operands, {}), None
        lengths = {"q_seqlen": length + length % 2, "kv_seqlen": kv_length}
        return by_cudnn(operands, {name: jnp.full(batch, n, jnp.int32) for name, n in lengths.items()}), None

    def otherwise(operands: Operands, _: object) -> Array:
        fallback = xla if gpu.refusal(options, operands) else gpu
        return fallback.attend(options, operands)[0]

    documents, is_exact = _documents(jnp.pad(operands.rows.segments, [(0, 0), (0, length % 2)]))
    is_exact &= jnp.array_equal(operands.rows.segments, operands.cols.segments)
    # Without the checkpoint, every call would write out what the rare branch keeps for its gradient.
    return lax.cond(is_exact, by_cudnn, jax.checkpoint(otherwise), operands, documents), None


def most_documents(length: int) -> int:
    """How many documents and stretches of padding cuDNN takes in a row. Its memory grows with this."""
    return min(max(length // 64, 8), 32)


def _documents(segments: Int[Array, "B T"]) -> tuple[dict[str, Array], Bool[Array, ""]]:
    """The stretches of equal segment as cuDNN's arguments, and whether those give the segments' mask.

    Padding is a document too, since cuDNN leaves what is outside of all documents unwritten. Its values are zero.
    """
    length, most = segments.shape[1], most_documents(segments.shape[1])
    index = lax.broadcasted_iota(jnp.int32, segments.shape, 1)
    is_first = (index == 0) | (segments != jnp.roll(segments, 1, axis=1))
    first = jax.vmap(lambda row: jnp.flatnonzero(row, size=most, fill_value=length))(is_first).astype(
        jnp.int32
    )
    sizes = jnp.diff(first, axis=1, append=jnp.full_like(first[:, :1], length))

    ids = jnp.sort(jnp.take_along_axis(segments, first, axis=1, mode="fill", fill_value=0), axis=1)
    comes_back = (ids[:, 1:] == ids[:, :-1]) & (ids[:, 1:] != 0)
    is_exact = (is_first.sum(axis=1) <= most).all() & ~comes_back.any()

    offsets = jnp.pad(jnp.where(sizes > 0, first, -1), [(0, 0), (0, 1)], constant_values=-1)
    sizes = jnp.where(sizes > 0, sizes, -1)
    return {"q_seqlen": sizes, "kv_seqlen": sizes, "q_offsets": offsets, "kv_offsets": offsets}, is_exact


def _vectors(options: Options, operands: Operands) -> tuple[Array, ...]:
    """q, k and v, encoded. cuDNN takes one width for all, a multiple of 8, and its gradient even lengths."""
    vectors: tuple[Array, ...] = gpu.pre_pass(options, operands)[:3]
    if operands.rows.segments is not None and not compat.PACKS_GROUPED_HEADS:
        vectors = tuple(hooks.repeat_heads(x, operands.q.shape[2]) for x in vectors)
    width = -(-max(x.shape[3] for x in vectors) // 8) * 8
    return tuple(jnp.pad(x, [(0, 0), (0, x.shape[1] % 2), (0, 0), (0, width - x.shape[3])]) for x in vectors)


def _call(options: Options, *vectors: Array, **masking: Array) -> Array:
    cudnn = compat.cudnn()
    mask = (
        "CAUSAL"
        if options.is_causal
        else "PADDING"
        if masking.keys() == {"q_seqlen", "kv_seqlen"}
        else "NO_MASK"
    )
    settings = {
        "scale": options.scale,
        "mask_type": cudnn.MaskType[mask],
        "sliding_window_length": options.window,
    }
    return cudnn.dot_product_attention(*vectors, **masking, **settings)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _unbatched(call: Callable[..., Array], vectors: tuple[Array, ...], masking: dict[str, Array]) -> Array:
    """`call`, with a `vmap` of either pass turned into a loop: jax's own rule for cuDNN serves few cases."""
    return sequential_vmap(lambda vectors, masking: call(*vectors, **masking))(vectors, masking)


def _forward(call: Callable[..., Array], vectors: tuple[Array, ...], masking: dict[str, Array]) -> Any:
    """Only what cuDNN computes leaves the loop. Its inputs would tie the gradient to a second run of the kernel."""
    layouts = []  # each trace makes its own, and they do not compare equal

    @sequential_vmap
    def run(vectors: tuple[Array, ...], masking: dict[str, Array]) -> tuple[Array, list[Array | None]]:
        out, pull_back = jax.vjp(functools.partial(call, **masking), *vectors)
        leaves, structure = jax.tree.flatten(pull_back)
        known = {id(x): place for place, x in enumerate((*vectors, out))}
        layouts.append((structure, [known.get(id(leaf)) for leaf in leaves]))
        return out, [None if id(leaf) in known else leaf for leaf in leaves]

    out, statistics = residuals.named(*run(vectors, masking))
    (structure, places), known = layouts[0], (*vectors, out)
    leaves = [leaf if place is None else known[place] for leaf, place in zip(statistics, places, strict=True)]
    return out, jax.tree.unflatten(structure, leaves)


def _backward(_: Callable[..., Array], pull_back: Any, cotangent: Array) -> tuple[tuple[Array, ...], None]:
    return sequential_vmap(lambda pull_back, cotangent: pull_back(cotangent))(pull_back, cotangent), None


_unbatched.defvjp(_forward, _backward)
