"""A transformer, by default causal, from tokens to hidden states."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Int, PRNGKeyArray

from pe_jax.encodings.base import Encoding, check_length
from pe_jax.encodings.compose import Compose
from pe_jax.errors import require
from pe_jax.models import blocks, cpu, sharding
from pe_jax.models.blocks import Block, Hidden, Placement
from pe_jax.models.cache import LayerCache
from pe_jax.models.config import ModelConfig
from pe_jax.models.pattern import LayerKind


class Decoder(nnx.Module):
    """Repeats a pattern of layers, each with its own encoding and window.

    `stacks[i]` holds the weights of the pattern's ith layer for all repeats, along a leading axis. The repeats
    are scanned, so the program does not grow with depth. The first layer's encoding supplies the `input` hook.
    """

    def __init__(self, config: ModelConfig, vocab_size: int, length: int, key: PRNGKeyArray) -> None:
        embed_key, encoding_key, layers_key = jax.random.split(key, 3)
        self.config, self.pattern = config, config.pattern(length)
        first = self.pattern[0].encoding
        for encoding, *_ in self.pattern:
            require(
                encoding == first or not encoding.has("input"),
                f"{encoding} acts on the model's input, so it belongs in the first layer's encoding",
            )
        self.embed = embedding(config, vocab_size, embed_key)
        self.encoding = nnx.Param(first.init_input(encoding_key, model_dim=config.width))
        keys = jax.random.split(layers_key, config.layers).reshape(-1, len(self.pattern))
        self.stacks = nnx.List(
            jax.vmap(functools.partial(Block, config, kind))(keys[:, place])
            for place, kind in enumerate(self.pattern)
        )
        self.norm = blocks.norm(config)

    def __call__(
        self,
        tokens: Int[Array, "B T"],
        *,
        segment_ids: Int[Array, "B T"] | None = None,
        positions: Int[Array, "B T"] | None = None,
        key: PRNGKeyArray | None = None,
    ) -> Hidden:
        """The final, normalised states. By default positions restart in each segment. A key turns dropout on."""
        if positions is None:
            self.check_length(tokens.shape[1])
            placement = Placement(_count_within_segments(tokens, segment_ids), segment_ids, consecutive=True)
        else:
            placement = Placement(positions, segment_ids, consecutive=False)
        return self.run(tokens, placement, key=key)[0]

    def run(
        self,
        tokens: Int[Array, "B T"],
        placement: Placement,
        caches: list[LayerCache] | None = None,
        key: PRNGKeyArray | None = None,
    ) -> tuple[Hidden, list[LayerCache]]:
        """The final states, and the caches, stacked as the weights are, with these tokens added."""
        x = self.input(tokens, placement)
        x = blocks.dropout(x, self.config.dropout, blocks.fold(key, self.config.layers))

        def layer(kind: LayerKind, block: Block, number: Array, cache: Any, x: Hidden) -> tuple[Hidden, Any]:
            return block(x, kind, placement, cache, blocks.fold(key, number))

        def repeat(x: Hidden, layers: tuple[list[Block], Array, list[Any]]) -> tuple[Hidden, list[Any]]:
            after = []
            for kind, block, number, cache in zip(self.pattern, *layers, strict=True):
                run = functools.partial(layer, kind)
                x, cache = (jax.checkpoint(run) if self.config.remat else run)(block, number, cache, x)
                after.append(cache)
            return x, after

        numbers = jnp.arange(self.config.layers).reshape(-1, len(self.pattern))
        before: list[Any] = [None] * len(self.pattern) if caches is None else caches
        layers = list(self.stacks), numbers, before
        x, after = jax.lax.scan(repeat, x, layers, unroll=cpu.unrolls(self.config.layers))
        return self.norm(x), after

    def input(self, tokens: Int[Array, "B T"], placement: Placement) -> Hidden:
        """What the first layer reads."""
        table = sharding.constrain(self.embed.embedding[...].astype(self.config.dtype), "vocabulary")
        x = sharding.constrain(table.at[tokens].get(mode="fill"), "residual")
        return self.pattern[0].encoding.input(self.encoding.get_value(), x, placement.positions)

    @property
    def max_length(self) -> int | None:
        """The longest sequence that the encodings can represent, or None for any."""
        return min(filter(None, (kind.encoding.max_length for kind in self.pattern)), default=None)

    def check_length(self, length: int) -> None:
        for kind in self.pattern:
            check_length(kind.encoding, length)

    def set_length(self, length: int) -> None:
        """Fixes whatever in the encodings depends on the total length."""
        self.pattern = tuple(kind._replace(encoding=kind.encoding.at_length(length)) for kind in self.pattern)

    def add_to_global_layers(self, encoding: Encoding) -> None:
        """Composes an encoding that has no parameters after that of each layer that sees the whole sequence."""
        pattern = list(self.pattern)
        for place, (stack, kind) in enumerate(zip(self.stacks, self.pattern, strict=True)):
            if kind.window is None:
                pattern[place] = kind._replace(encoding=Compose(kind.encoding, encoding))
                for owner in [stack.attention, self][: 2 if place == 0 else 1]:  # this holds `input`'s
                    owner.encoding = nnx.Param({"0": owner.encoding.get_value(), "1": {}})
        self.pattern = tuple(pattern)

    def project(self) -> None:
        """Moves the encodings' parameters back into their valid ranges."""
        for stack, kind in zip(self.stacks, self.pattern, strict=True):
            params = stack.attention.encoding
            if jax.tree.leaves(params):
                params.set_value(jax.vmap(kind.encoding.project)(params.get_value()))

    def flops_per_token(self, length: int) -> float:
        """The matrix products of one forward pass. Masked pairs, and what an encoding adds, do not count."""
        config, total = self.config, 0.0
        weights = 2 * config.width * config.head_width * (config.heads + config.num_kv_heads)
        weights += config.width * config.hidden_width * (3 if config.mlp == "swiglu" else 2)
        for kind in self.pattern:
            reach, span = (min(size or length, length) for size in (kind.window, kind.chunk))
            behind = reach - reach * (reach - 1) / (2 * span)  # the mean over queries, with their own keys
            mean_keys = behind if config.causal else 2 * behind - 1
            total += 2 * weights + 4 * config.heads * config.head_width * mean_keys
        return total * config.layers / len(self.pattern)


def embedding(config: ModelConfig, vocab_size: int, key: PRNGKeyArray) -> nnx.Embed:
    """A table with a row for each token, and spare rows up to a multiple of 128 so that it shards evenly."""
    init = nnx.initializers.normal(config.init_scale)
    return nnx.Embed(-(-vocab_size // 128) * 128, config.width, embedding_init=init, rngs=nnx.Rngs(key))


def _count_within_segments(tokens: Array, segment_ids: Array | None) -> Array:
    index = jax.lax.broadcasted_iota(jnp.int32, tokens.shape, 1)
    if segment_ids is None:
        return index
    starts = jnp.where(segment_ids != jnp.roll(segment_ids, 1, axis=1), index, 0)
    return index - jax.lax.cummax(starts, axis=1)
