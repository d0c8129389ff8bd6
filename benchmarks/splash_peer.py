"""What a TPU user has without this library: the encoding applied in XLA, then JAX's splash attention."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental.pallas.ops.tpu import splash_attention as splash
from jaxtyping import Array

import pe_jax as pe
from pe_jax.encodings.base import Encoding, Params


class Blocks(NamedTuple):
    """The block sizes of one splash kernel."""

    q: int
    kv: int
    kv_compute: int

    def __str__(self) -> str:
        return "/".join(map(str, self))


def causal_attention(
    encoding: Encoding,
    forward: Blocks = Blocks(1024, 1024, 1024),  # noqa: B008 (immutable)
    backward: Blocks = Blocks(1024, 1024, 1024),  # noqa: B008
    *,
    scale: float | None = None,
    interpret: bool = False,
) -> Callable[[Array, Array, Array, Params], Array]:
    """A function of (q, k, v, params), laid out as for `pe.attention`, whose lengths the blocks divide.

    It applies RoPE or PoPE. Splash takes no bias, so any other encoding is left out.
    """
    sizes = splash.BlockSizes(*forward, *backward, use_fused_bwd_kernel=True)

    def attention(q: Array, k: Array, v: Array, params: Params) -> Array:
        _, length, heads, width = q.shape
        positions = jnp.arange(length)
        if isinstance(encoding, pe.RoPE):
            options = {"base": encoding.base, "layout": encoding.layout, "fraction": encoding.fraction}
            q, k = (pe.rope(x, positions, **options) for x in (q, k))
        elif isinstance(encoding, pe.PoPE):
            q = pe.pope(q, positions, phase=-params["phase"], base=encoding.base)
            k = pe.pope(k, positions, base=encoding.base)
        mask = splash.MultiHeadMask([splash.CausalMask((length, length))] * heads)
        kernel = splash.make_splash_mha_single_device(mask, block_sizes=sizes, interpret=interpret)
        q = q * (width**-0.5 if scale is None else scale)
        return jax.vmap(kernel)(*(x.swapaxes(1, 2) for x in (q, k, v))).swapaxes(1, 2)

    return attention
