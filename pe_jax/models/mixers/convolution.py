"""The short causal convolution of `conv(N)`."""

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, PRNGKeyArray

from pe_jax.encodings.convolution import convolve
from pe_jax.errors import require
from pe_jax.models import layers
from pe_jax.models.config import ModelConfig
from pe_jax.models.layers import Hidden
from pe_jax.models.mixers.base import Mixed, Mixer, read_cache, write_cache
from pe_jax.models.pattern import LayerKind
from pe_jax.models.token_info import TokenInfo


class Convolution(Mixer):
    """Mixes each channel over a token and those just before it in its segment. It starts as their mean."""

    def __init__(self, config: ModelConfig, size: int) -> None:
        require(config.causal, "conv(N) looks only behind, so it needs model.causal=true")
        self.norm = layers.norm(config)
        self.taps = nnx.Param(jnp.full((size, config.width), config.init_scale / size))  # by lag

    def __call__(
        self, x: Hidden, kind: LayerKind, info: TokenInfo, cache: Array | None, key: PRNGKeyArray | None
    ) -> Mixed:
        x = jnp.where(info.documents[..., None] == 0, 0, self.norm(x))
        history = self.empty_cache(kind, info, 0) if cache is None else read_cache(cache, info)
        with_history = jnp.hstack([history, x])
        segments = jnp.pad(info.documents, [(0, 0), (history.shape[1], 0)], "edge")
        output = convolve(with_history, self.taps[...], segments)
        if cache is None:
            return Mixed(output, None)
        return Mixed(output, write_cache(cache, info, with_history[:, x.shape[1] :]))

    def empty_cache(self, kind: LayerKind, info: TokenInfo, capacity: int) -> Float[Array, "B size-1 width"]:
        """The last tokens that it read."""
        size, width = self.taps.shape
        return jnp.zeros((len(info.positions), size - 1, width), self.norm.dtype)
