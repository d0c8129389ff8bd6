"""The transformer block."""

import dataclasses
from typing import Any, NamedTuple

import jax.numpy as jnp
from flax import nnx
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import PRNGKeyArray

from pe_jax.models import remat, sharding
from pe_jax.models.layers import Hidden, dropout, fold
from pe_jax.models.mixers.attention import CrossAttention
from pe_jax.models.mixers.base import Mixed, Mixer
from pe_jax.models.pattern import LayerKind
from pe_jax.models.token_info import TokenInfo
from pe_jax.models.variants import PreNorm

# What each of a layer's random keys is for.
_MIXER_DROPOUT, _MLP_DROPOUT, _SOURCE_DROPOUT, _INSIDE_MIXER, _INSIDE_SOURCE = range(5)


class LayerCache(NamedTuple):
    """What each part of a block keeps of the tokens that it has read. Outside decoding, all are None."""

    mixer: Any = None
    convolution: Any = None
    source: Any = None
    branches: Any = None  # of whatever a subclass adds inside the branches


NO_CACHE = LayerCache()


class BlockOutput(NamedTuple):
    x: Hidden
    cache: LayerCache
    mixed: Mixed  # for analyses


@dataclasses.dataclass(eq=False, repr=False)
class Block(nnx.Module):
    """A token mixer and then an MLP, each of which adds to the residual stream.

    A convolution may come first, and in a translator's decoder, attention to the source comes between the two. The
    `layout` says where the norms go. Checkpoints store the mixer under the name `attention`, whatever its kind.
    """

    attention_norm: Any
    attention: Mixer
    mlp_norm: Any
    mlp: Any
    dropout: float
    layout: type[PreNorm]
    convolution: Mixer | None = None
    source_norm: Any = None
    source: CrossAttention | None = None

    def __call__(
        self, x: Hidden, kind: LayerKind, info: TokenInfo, cache: LayerCache, key: PRNGKeyArray | None
    ) -> BlockOutput:
        if self.convolution is not None:
            convolved = self.convolution(x, kind, info, cache.convolution, None)
            cache = cache._replace(convolution=convolved.cache)
            x = x + convolved.output
        start = x

        normed = self.layout.branch_input(self.attention_norm, x, start)
        if not self.layout.norms_first_mixer:
            normed = jnp.where(info.layer == 1, x, normed)
        mixed, cache = self.mix(normed, kind, info, cache, fold(key, _INSIDE_MIXER))
        x = self._add(self.attention_norm, x, mixed.output, fold(key, _MIXER_DROPOUT))

        if self.source is not None:
            normed = self.layout.branch_input(self.source_norm, x, start)
            attended = self.source(normed, info, cache.source, fold(key, _INSIDE_SOURCE))
            x = self._add(self.source_norm, x, attended, fold(key, _SOURCE_DROPOUT))

        normed = self.layout.branch_input(self.mlp_norm, x, start)
        transformed, cache = self.feed_forward(normed, kind, info, cache)
        x = self._add(self.mlp_norm, x, transformed, fold(key, _MLP_DROPOUT))
        return BlockOutput(x, cache, mixed)

    def mix(
        self, x: Hidden, kind: LayerKind, info: TokenInfo, cache: LayerCache, key: PRNGKeyArray | None
    ) -> tuple[Mixed, LayerCache]:
        """The mixer's branch, between its norms."""
        mixed = self.attention(x, kind, info, cache.mixer, key)
        return mixed, cache._replace(mixer=mixed.cache)

    def feed_forward(
        self, x: Hidden, kind: LayerKind, info: TokenInfo, cache: LayerCache
    ) -> tuple[Hidden, LayerCache]:
        """The MLP's branch, between its norms."""
        return self.mlp(x), cache

    def empty_cache(self, kind: LayerKind, info: TokenInfo, capacity: int) -> LayerCache:
        cache = LayerCache(mixer=self.attention.empty_cache(kind, info, capacity))
        if self.convolution is None:
            return cache
        return cache._replace(convolution=self.convolution.empty_cache(kind, info, capacity))

    def _add(self, norm: Any, x: Hidden, branch: Hidden, key: PRNGKeyArray | None) -> Hidden:
        """The residual stream, with a branch's output added to it."""
        branch = self.layout.branch_output(norm, branch)
        branch = dropout(branch, self.dropout, key)
        x = self.layout.add(norm, x, branch)
        return checkpoint_name(sharding.constrain(x, "residual"), remat.STREAM)
