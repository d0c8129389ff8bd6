"""The short causal convolution that several mixers use, and the mixer of `conv(N)`."""

import jax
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


class ShortConvolution(Mixer):
    """Mixes each channel over a token and those just before it in its segment. Its cache is those tokens."""

    def __init__(self, config: ModelConfig, taps: Float[Array, "size channels"]) -> None:
        self.dtype = jnp.dtype(config.dtype)
        self.taps = nnx.Param(taps)  # by lag

    def __call__(
        self,
        x: Hidden,
        kind: LayerKind,
        info: TokenInfo,
        cache: Array | None,
        key: PRNGKeyArray | None = None,
    ) -> Mixed:
        x = jnp.where(info.documents[..., None] == 0, 0, x)
        history = self.empty_cache(kind, info, 0) if cache is None else read_cache(cache, info)
        with_history = jnp.hstack([history, x])
        segments = jnp.pad(info.documents, [(0, 0), (history.shape[1], 0)], "edge")
        output = convolve(with_history, self.taps[...], segments)
        if cache is None:
            return Mixed(output, None)
        return Mixed(output, write_cache(cache, info, with_history[:, x.shape[1] :]))

    def empty_cache(self, kind: LayerKind, info: TokenInfo, capacity: int) -> Float[Array, "B size-1 width"]:
        size, channels = self.taps.shape
        return jnp.zeros((len(info.positions), size - 1, channels), self.dtype)


def random_convolution(config: ModelConfig, size: int, channels: int, key: PRNGKeyArray) -> ShortConvolution:
    """One whose taps start as torch's do: uniform within 1 / sqrt(size) of zero."""
    return ShortConvolution(config, jax.random.uniform(key, (size, channels), minval=-1) / size**0.5)


class Convolution(ShortConvolution):
    """A convolution of the normalised stream, which starts as a small multiple of the mean."""

    def __init__(self, config: ModelConfig, size: int) -> None:
        require(config.causal, "conv(N) looks only behind, so it needs model.causal=true")
        super().__init__(config, jnp.full((size, config.width), config.init_scale / size))
        self.norm = layers.norm(config)

    def __call__(
        self,
        x: Hidden,
        kind: LayerKind,
        info: TokenInfo,
        cache: Array | None,
        key: PRNGKeyArray | None = None,
    ) -> Mixed:
        return super().__call__(self.norm(x), kind, info, cache)
