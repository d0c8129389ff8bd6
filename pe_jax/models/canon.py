"""Canon layers (Allen-Zhu, arXiv 2512.17351): a block that replaces u by u + conv(u) at up to four sites."""

import dataclasses
from typing import Any

import jax
from flax import nnx
from jaxtyping import Array, PRNGKeyArray

from pe_jax.models import sharding
from pe_jax.models.blocks import Block, LayerCache
from pe_jax.models.config import ModelConfig
from pe_jax.models.layers import Hidden
from pe_jax.models.mixers import options
from pe_jax.models.mixers.base import Mixed
from pe_jax.models.mixers.convolution import random_convolution
from pe_jax.models.pattern import LayerKind
from pe_jax.models.token_info import TokenInfo


def convolutions(config: ModelConfig, canon: options.Canon, block: Any, key: PRNGKeyArray) -> nnx.Dict:
    """One for each array at each of the sites, under the array's name."""
    query_width, key_width = config.heads * config.head_width, config.num_kv_heads * config.head_width
    hidden = ("up",) if block.mlp.gate is None else ("up", "gate")
    widths = {
        "A": {"mixer_input": config.width},
        "B": {"q": query_width, "k": key_width, "v": key_width},
        "C": {"mlp_input": config.width},
        "D": dict.fromkeys(hidden, config.hidden_width),
    }
    rngs = nnx.Rngs(key)
    return nnx.Dict(
        {
            name: random_convolution(config, canon.size, width, rngs())
            for site in canon.sites
            for name, width in widths[site].items()
        }
    )


@dataclasses.dataclass(eq=False, repr=False)
class CanonBlock(Block):
    """The convolutions act inside the branches, so with taps of zero it is the plain block."""

    canon: Any = None

    @classmethod
    def around(cls, block: Block, canon: nnx.Dict) -> "CanonBlock":
        return cls(
            **{field.name: getattr(block, field.name) for field in dataclasses.fields(block)}, canon=canon
        )

    def mix(
        self, x: Hidden, kind: LayerKind, info: TokenInfo, cache: LayerCache, key: PRNGKeyArray | None
    ) -> tuple[Mixed, LayerCache]:
        x, cache = self._convolve("mixer_input", x, kind, info, cache)
        if "q" not in self.canon:
            return super().mix(x, kind, info, cache, key)
        attention: Any = self.attention
        layer = attention.inputs(x, info)
        q, cache = self._convolve("q", layer.q, kind, info, cache)
        k, cache = self._convolve("k", layer.k, kind, info, cache)
        v, cache = self._convolve("v", layer.v, kind, info, cache)
        mixed = attention.attend(layer._replace(q=q, k=k, v=v), kind, info, cache.mixer, key)
        return mixed, cache._replace(mixer=mixed.cache)

    def feed_forward(
        self, x: Hidden, kind: LayerKind, info: TokenInfo, cache: LayerCache
    ) -> tuple[Hidden, LayerCache]:
        x, cache = self._convolve("mlp_input", x, kind, info, cache)
        if "up" not in self.canon:
            return super().feed_forward(x, kind, info, cache)
        mlp = self.mlp
        up, cache = self._convolve("up", sharding.constrain(mlp.up(x), "features"), kind, info, cache)
        if mlp.gate is None:
            return mlp.down(mlp.activation(up)), cache
        gate, cache = self._convolve("gate", sharding.constrain(mlp.gate(x), "features"), kind, info, cache)
        return mlp.down(mlp.activation(gate) * up), cache

    def empty_cache(self, kind: LayerKind, info: TokenInfo, capacity: int) -> LayerCache:
        histories = {name: conv.empty_cache(kind, info, capacity) for name, conv in self.canon.items()}
        return super().empty_cache(kind, info, capacity)._replace(branches=histories)

    def _convolve(
        self, name: str, x: Array, kind: LayerKind, info: TokenInfo, cache: LayerCache
    ) -> tuple[Array, LayerCache]:
        """`x` plus its convolution, if the block has one of this name."""
        if name not in self.canon:
            return x, cache
        history = None if cache.branches is None else cache.branches[name]
        convolved = self.canon[name](jax.lax.collapse(x, 2), kind, info, history)
        if history is not None:
            cache = cache._replace(branches=cache.branches | {name: convolved.cache})
        return x + convolved.output.reshape(x.shape), cache
