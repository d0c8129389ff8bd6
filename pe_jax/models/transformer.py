"""A transformer, causal or not, from tokens to hidden states."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Int, PRNGKeyArray

from pe_jax.data import per_token
from pe_jax.encodings.base import apply_input
from pe_jax.encodings.limits import check_length
from pe_jax.errors import require
from pe_jax.kernels import chips
from pe_jax.models import cpu, embeddings, layers, remat, sharding, weights
from pe_jax.models.blocks import NO_CACHE, Block, BlockOutput, LayerCache
from pe_jax.models.config import ModelConfig
from pe_jax.models.layers import Hidden
from pe_jax.models.pattern import LayerKind
from pe_jax.models.token_info import TokenInfo

_TYPE_TABLE = 1  # folded into the embeddings' key


class Parts(NamedTuple):
    """What `assembly` chooses for a transformer."""

    pattern: tuple[LayerKind, ...]
    block: Callable[[LayerKind, PRNGKeyArray], Block]
    final_norm: Any


class Specials(NamedTuple):
    """An encoder's own tokens. They come after its tokenizer's, unless `model.special_tokens` names some of those."""

    mask: int
    first: int  # of every sequence, as BERT's CLS
    last: int  # and between two texts, as its SEP

    @classmethod
    def after(cls, vocab_size: int) -> "Specials":
        return cls(vocab_size, vocab_size + 1, vocab_size + 2)


class Transformer(nnx.Module):
    """Embeds the tokens, repeats a pattern of layers, and normalises the result.

    `stacks[i]` holds the weights of the pattern's ith layer for all repeats, along a leading axis. The encoding of
    the first layer may also act on the embeddings, and `encoding` holds its parameters for that.
    """

    def __init__(self, config: ModelConfig, parts: Parts, vocab_size: int, key: PRNGKeyArray) -> None:
        embed_key, encoding_key, layers_key = jax.random.split(key, 3)
        self.config, self.pattern = config, parts.pattern

        named = config.special_tokens
        require(
            all(0 <= token < vocab_size for token in named),
            f"model.special_tokens must be under {vocab_size}",
        )
        self.specials = Specials(*named) if named else Specials.after(vocab_size)
        added_tokens = 0 if config.causal or named else len(self.specials)
        self.embed = embeddings.token_table(config, vocab_size + added_tokens, embed_key)
        types_key = jax.random.fold_in(embed_key, _TYPE_TABLE)
        self.types = embeddings.table(config, config.token_types, types_key) if config.token_types else None
        self.embed_norm = layers.norm(config) if config.embedding == "normed" else None
        self.encoding = nnx.Param(self.pattern[0].encoding.init_input(encoding_key, model_dim=config.width))

        keys = jax.random.split(layers_key, config.layers).reshape(-1, len(self.pattern))
        self.stacks = nnx.List(
            jax.vmap(functools.partial(parts.block, kind))(keys[:, place])
            for place, kind in enumerate(self.pattern)
        )
        self.norm = parts.final_norm

    def __call__(
        self,
        tokens: Int[Array, "B T"],
        *,
        segment_ids: Int[Array, "B T"] | None = None,
        positions: Int[Array, "B T"] | None = None,
        types: Int[Array, "B T"] | None = None,
        key: PRNGKeyArray | None = None,
    ) -> Hidden:
        """The final, normalised states. By default positions restart in each segment. A key turns dropout on."""
        if positions is None:
            self.check_length(tokens.shape[1])
            info = TokenInfo.from_segments(tokens, segment_ids)
        else:
            info = TokenInfo(positions, segment_ids, consecutive=False)
        hidden, _ = self.run(tokens, info._replace(types=types), key=key)
        return hidden

    def run(
        self,
        tokens: Int[Array, "B T"],
        info: TokenInfo,
        caches: list[LayerCache] | None = None,
        key: PRNGKeyArray | None = None,
    ) -> tuple[Hidden, list[LayerCache]]:
        """The final states, and the caches with these tokens added."""
        x, info = self.input(tokens, info)
        x = layers.dropout(x, self.config.dropout, layers.fold(key, self.config.layers))
        x, caches = run_stacks(self.config, self.pattern, list(self.stacks), x, info, caches, key)
        return self.norm(x), caches

    def input(self, tokens: Int[Array, "B T"], info: TokenInfo) -> tuple[Hidden, TokenInfo]:
        """What the first layer reads, and `info` with what the encoding's `tag` hook leaves for the layers."""
        if info.segment_ids is not None:  # so that no hook of any layer reads what the padding held
            is_real = info.segment_ids != 0
            tokens = jnp.where(is_real, tokens, 0)
            info = info._replace(positions=jnp.where(is_real, info.positions, 0))
        x = self.embedded(tokens)
        params = jax.tree.map(_widened, self.encoding.get_value())
        x, tags = apply_input(self.pattern[0].encoding, params, x, info.positions, per_token.inputs(tokens))
        if self.types is not None:
            types = jnp.zeros_like(tokens) if info.types is None else info.types
            x = x + self.types.embedding[...][types].astype(x.dtype)
        if self.embed_norm is not None:
            x = self.embed_norm(x)
        return x, info._replace(tags=tags)

    def embedded(self, tokens: Int[Array, "B T"]) -> Hidden:
        table = self.embed.embedding[...].astype(self.config.dtype)
        x = sharding.constrain(embeddings.look_up(table, per_token.ids(tokens)), "residual")
        return x * self.config.width**0.5 if self.config.embedding == "scaled" else x

    def empty_caches(self, batch: int, capacity: int, stages: int = 1) -> list[LayerCache]:
        """A cache for each place in the pattern, stacked as its weights are in one of `stages` equal parts."""
        token = jnp.zeros((batch, 1), jnp.int32)
        _, info = self.input(token, TokenInfo.from_segments(token))
        repeats = self.config.layers // len(self.pattern) // stages
        caches = []
        for kind, stack in zip(self.pattern, self.stacks, strict=True):
            empty = functools.partial(type(stack).empty_cache, kind=kind, info=info, capacity=capacity)
            caches.append(jax.vmap(empty)(jax.tree.map(lambda x: x[:repeats], stack)))
        return caches

    @property
    def token_inputs(self) -> tuple[str, ...]:
        """The names of the per-token inputs that it reads."""
        return self.pattern[0].encoding.token_inputs

    @property
    def width(self) -> int:
        """The width of the final states."""
        return self.norm.num_features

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

    def project(self) -> None:
        """Moves constrained parameters back into their valid ranges."""
        for kind, stack in zip(self.pattern, self.stacks, strict=True):
            stack.attention.project(kind)

    def flops_per_token(self, length: int) -> float:
        """The FLOPs of one forward pass's matrix products."""
        _, named = weights.split(self.stacks)
        flops = 2.0 * sum(weight.size for name, weight in named.items() if weights.is_matrix(name))
        repeats = self.config.layers // len(self.pattern)
        for kind, stack in zip(self.pattern, self.stacks, strict=True):
            flops += repeats * stack.attention.mixing_flops(kind, length)
        return flops


def run_stacks(
    config: ModelConfig,
    pattern: tuple[LayerKind, ...],
    stacks: list[Block],
    x: Hidden,
    info: TokenInfo,
    caches: list[LayerCache] | None = None,
    key: PRNGKeyArray | None = None,
    first: Array | int = 0,
) -> tuple[Hidden, list[LayerCache]]:
    """Scans the repeats of the pattern that `stacks` hold, which start at the repeat numbered `first`."""
    is_gpu_training = key is not None and chips.current().platform == "gpu"

    def one_layer(
        place: int, repeat: Array, block: Block, x: Hidden, cache: LayerCache
    ) -> tuple[Hidden, LayerCache]:
        number = (first + repeat) * len(pattern) + place
        in_stack = info if caches is None else info._replace(repeat=repeat)
        output = run_layer(pattern[place], block, number, x, in_stack, cache, key)
        return output.x, output.cache

    def one_repeat(
        carry: tuple[Hidden, list[LayerCache]], scanned: tuple[Array, list[Block]]
    ) -> tuple[Any, None]:
        x, old_caches = carry
        repeat, blocks = scanned
        new_caches = []
        for place, block in enumerate(blocks):
            if is_gpu_training:  # XLA would put off this layer's gradients, and hold their inputs meanwhile
                block, x = jax.lax.optimization_barrier((block, x))
            layer = remat.checkpoint(functools.partial(one_layer, place), config.remat)
            x, cache = layer(repeat, block, x, old_caches[place])
            new_caches.append(cache)
        return (x, new_caches), None

    # A scan copies what each layer saves for the backward pass. Up to some depth, that costs more than compiling.
    unroll = config.layers <= 48 if is_gpu_training else cpu.is_target() and config.layers <= 8
    # The caches are carried, where they change in place. What is scanned would be copied in and out.
    carry = x, caches or [NO_CACHE] * len(pattern)
    repeats = jnp.arange(len(jax.tree.leaves(stacks)[0]))
    carry, _ = jax.lax.scan(one_repeat, carry, (repeats, stacks), unroll=unroll)
    return carry


def run_layer(
    kind: LayerKind,
    block: Block,
    number: Array | int,
    x: Hidden,
    info: TokenInfo,
    cache: LayerCache = NO_CACHE,
    key: PRNGKeyArray | None = None,
) -> BlockOutput:
    """Runs the layer of this number, from 0."""
    return block(x, kind, info._replace(layer=number + 1), cache, layers.fold(key, number))


def _widened(x: Array) -> Array:
    """Hooks get their parameters in float32, however the weights are held."""
    return x.astype(jnp.float32) if x.dtype == jnp.bfloat16 else x
