"""The gated short convolution of LFM2, which takes the place of attention."""

from flax import nnx
from jaxtyping import Array, PRNGKeyArray

from pe_jax.models import layers, sharding
from pe_jax.models.config import ModelConfig
from pe_jax.models.layers import Hidden
from pe_jax.models.mixers import options
from pe_jax.models.mixers.base import Mixed, Mixer
from pe_jax.models.mixers.convolution import random_convolution
from pe_jax.models.pattern import LayerKind
from pe_jax.models.token_info import TokenInfo


class GatedConvolution(Mixer):
    """out(query * conv(key * value)). LFM2 calls these three projections C, B and x."""

    def __init__(self, config: ModelConfig, sizes: options.GatedConv, key: PRNGKeyArray) -> None:
        rngs, width = nnx.Rngs(key), config.width
        self.query = layers.linear(config, width, width, rngs)
        self.key = layers.linear(config, width, width, rngs)
        self.value = layers.linear(config, width, width, rngs)
        self.out = layers.linear(config, width, width, rngs, ends_branch=True)
        self.conv = random_convolution(config, sizes.size, width, rngs())

    def __call__(
        self, x: Hidden, kind: LayerKind, info: TokenInfo, cache: Array | None, key: PRNGKeyArray | None
    ) -> Mixed:
        convolved = self.conv(sharding.constrain(self.key(x) * self.value(x), "features"), kind, info, cache)
        gated = sharding.constrain(self.query(x) * convolved.output, "features")
        return Mixed(self.out(gated), convolved.cache)

    def empty_cache(self, kind: LayerKind, info: TokenInfo, capacity: int) -> Array:
        return self.conv.empty_cache(kind, info, capacity)
