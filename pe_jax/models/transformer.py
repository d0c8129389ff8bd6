"""A transformer, causal or not, from tokens to hidden states."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Int, PRNGKeyArray

from pe_jax.data import per_token
from pe_jax.encodings.base import Encoding, apply_input
from pe_jax.encodings.compose import Compose, walk
from pe_jax.encodings.extensions.base import Extension
from pe_jax.encodings.limits import check_length
from pe_jax.encodings.nope import NoPE
from pe_jax.errors import require
from pe_jax.kernels import chips
from pe_jax.models import blocks, cpu, embeddings, remat, sharding, streams, weights
from pe_jax.models.blocks import Block, BlockOutput, Hidden
from pe_jax.models.cache import Keys, LayerCache
from pe_jax.models.config import ModelConfig
from pe_jax.models.pattern import LayerKind
from pe_jax.models.token_info import TokenInfo
from pe_jax.models.variants import NoNorm


class Specials(NamedTuple):
    """An encoder's own tokens. They come after its tokenizer's, unless `model.special_tokens` names some of those."""

    mask: int
    first: int  # of every sequence, as BERT's CLS
    last: int  # and between two texts, as its SEP

    @classmethod
    def after(cls, vocab_size: int) -> "Specials":
        return cls(vocab_size, vocab_size + 1, vocab_size + 2)


class Transformer(nnx.Module):
    """Repeats a pattern of layers, each with its own encoding and window.

    `stacks[i]` holds the weights of the pattern's ith layer for all repeats, along a leading axis. The repeats
    are scanned, and `_unrolls` says where the scan is unrolled. The first layer's encoding supplies `input` and `tag`.
    """

    def __init__(
        self,
        config: ModelConfig,
        vocab_size: int,
        length: int,
        key: PRNGKeyArray,
        has_source: bool = False,
    ) -> None:
        embed_key, encoding_key, layers_key = jax.random.split(key, 3)
        self.config, self.pattern = config, config.pattern(length)
        first = self.pattern[0].encoding
        for place, (encoding, *_) in enumerate(self.pattern, 1):
            require(
                encoding == first or not (encoding.has("input") or encoding.token_inputs),
                f"{encoding} acts on the model's input, so it belongs in the first layer's encoding",
            )
            require(
                encoding.least_layers <= config.layers - len(self.pattern) + place,
                f"{encoding} needs more than {config.layers} layers",
            )
            require(config.causal or not encoding.causal_only, f"{encoding} needs model.causal=true")
            require(
                not any(part.stream_width for part, _ in walk(encoding))
                or (first.stream_width and {kind.encoding for kind in self.pattern} == {first}),
                "an encoding with a stream of its own, such as streams, must be alone and in every layer",
            )
        block = (
            streams.block if first.stream_width else functools.partial(blocks.block, has_source=has_source)
        )
        named = config.special_tokens
        require(all(0 <= x < vocab_size for x in named), f"model.special_tokens must be under {vocab_size}")
        self.specials = Specials(*named) if named else Specials.after(vocab_size)
        self.embed = embeddings.token_table(
            config, vocab_size + 3 * (not config.causal and not named), embed_key
        )
        self.types = (
            embeddings.table(config, config.token_types, jax.random.fold_in(embed_key, 1))
            if config.token_types
            else None
        )
        self.embed_norm = blocks.norm(config) if config.embedding == "normed" else None
        self.encoding = nnx.Param(first.init_input(encoding_key, model_dim=config.width))
        keys = jax.random.split(layers_key, config.layers).reshape(-1, len(self.pattern))
        self.stacks = nnx.List(
            jax.vmap(functools.partial(block, config, kind))(keys[:, place])
            for place, kind in enumerate(self.pattern)
        )
        self.norm = streams.final_norm(config, self.pattern[0]) if first.stream_width else _final_norm(config)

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
        return self.run(tokens, info._replace(types=types), key=key)[0]

    def run(
        self,
        tokens: Int[Array, "B T"],
        info: TokenInfo,
        caches: list[LayerCache] | None = None,
        key: PRNGKeyArray | None = None,
    ) -> tuple[Hidden, list[LayerCache]]:
        """The final states, and the caches, stacked as the weights are, with these tokens added."""
        x, info = self.input(tokens, info)
        x = blocks.dropout(x, self.config.dropout, blocks.fold(key, self.config.layers))
        x, after = run_stacks(self.config, self.pattern, list(self.stacks), x, info, caches, key)
        return self.norm(x), after

    def input(self, tokens: Int[Array, "B T"], info: TokenInfo) -> tuple[Hidden, TokenInfo]:
        """What the first layer reads, and `info` with what the layers are to know of the tags."""
        encoding = self.pattern[0].encoding
        params = jax.tree.map(_widened, self.encoding.get_value())
        if info.segment_ids is not None:  # so that no hook of any layer reads what the padding held
            tokens, positions = (jnp.where(info.segment_ids != 0, x, 0) for x in (tokens, info.positions))
            info = info._replace(positions=positions)
        x, tags = apply_input(
            encoding, params, self.embedded(tokens), info.positions, per_token.inputs(tokens)
        )
        if self.types is not None:
            types = jnp.zeros_like(tokens) if info.types is None else info.types
            x += self.types.embedding[...][types].astype(x.dtype)
        return x if self.embed_norm is None else self.embed_norm(x), info._replace(tags=tags)

    def embedded(self, tokens: Int[Array, "B T"]) -> Hidden:
        x = embeddings.look_up(self.embed.embedding[...].astype(self.config.dtype), per_token.ids(tokens))
        x = sharding.constrain(x, "residual")
        return x * self.config.width**0.5 if self.config.embedding == "scaled" else x

    @property
    def token_inputs(self) -> tuple[str, ...]:
        """The names of the per-token inputs that it reads."""
        return self.pattern[0].encoding.token_inputs

    @property
    def stream_width(self) -> int:
        """Of the position stream, which is 0 but in the three-stream encoder."""
        return self.pattern[0].encoding.stream_width

    @property
    def width(self) -> int:
        """Of the final states."""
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

    def add_to_global_layers(self, added: Encoding) -> None:
        """Gives each layer that sees the whole sequence one more encoding, which has no parameters.

        It is composed after the layer's own or, if it is an extension, wraps any but NoPE.
        """
        pattern = list(self.pattern)
        require(not self.stream_width, f"{pattern[0]} cannot be joined with {added}")
        for place, (stack, kind) in enumerate(zip(self.stacks, self.pattern, strict=True)):
            if kind.window is not None or (isinstance(added, Extension) and kind.encoding == NoPE()):
                continue
            own = kind.encoding
            joined = (
                dataclasses.replace(added, of=own) if isinstance(added, Extension) else Compose(own, added)
            )
            pattern[place] = kind._replace(encoding=joined)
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
        config, named = self.config, weights.split(self.stacks)[1]
        total = 2.0 * sum(x.size for name, x in named.items() if weights.is_matrix(name))
        for kind, stack in zip(self.pattern, self.stacks, strict=True):
            reach, span = (min(size or length, length) for size in (kind.window, kind.chunk))
            behind = reach - reach * (reach - 1) / (2 * span)  # the mean over queries, with their own keys
            mean_keys = behind if config.causal else 2 * behind - 1
            total += 2 * stack.attention.pair_width * mean_keys * config.layers / len(self.pattern)
        return total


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

    def layer(kind: LayerKind, block: Block, number: Array, cache: Any, x: Hidden) -> tuple[Hidden, Any]:
        return run_layer(kind, block, number, x, info, cache, key)[:2]

    def repeat(carry: tuple[Hidden, Any], scanned: tuple[Array, list[Block], Any]) -> Any:
        (x, keys), (index, own, rest) = carry, scanned
        after = _joined(keys, rest, index) or [None] * len(pattern)
        for place, (kind, block) in enumerate(zip(pattern, own, strict=True)):
            run, number = functools.partial(layer, kind), (first + index) * len(pattern) + place
            block, x = _in_turn(block, x) if key is not None else (block, x)
            x, after[place] = remat.checkpoint(run, config.remat)(block, number, after[place], x)
        keys, rest = _apart(after)
        return (x, keys), rest

    # The keys are carried, where they change in place. What is scanned is copied in and out.
    (keys, rest), indices = _apart(caches or []), jnp.arange(len(jax.tree.leaves(stacks)[0]))
    unroll = _unrolls(config.layers, is_training=key is not None)
    (x, keys), rest = jax.lax.scan(repeat, (x, keys), (indices, stacks, rest), unroll=unroll)
    return x, _joined(keys, rest)


def _unrolls(layers: int, is_training: bool) -> bool:
    """A scan copies what each layer saves for the backward pass. Up to some depth, that costs more than compiling."""
    if chips.current().platform == "gpu":
        return is_training and layers <= 48
    return cpu.is_target() and layers <= 8


def _in_turn(block: Block, x: Hidden) -> tuple[Block, Hidden]:
    """Has a GPU finish a layer's gradients before the next. It would put some off, and hold their inputs meanwhile."""
    return jax.lax.optimization_barrier((block, x)) if chips.current().platform == "gpu" else (block, x)


def _apart(caches: list[Any]) -> tuple[list[Keys], list[LayerCache]]:
    given = [cache for cache in caches if cache is not None]
    return [cache.keys for cache in given], [cache._replace(keys=None, repeat=None) for cache in given]


def _joined(keys: list[Keys], rest: list[LayerCache], repeat: Array | None = None) -> list[Any]:
    return [cache._replace(keys=own, repeat=repeat) for own, cache in zip(keys, rest, strict=True)]


def run_layer(
    kind: LayerKind,
    block: Block,
    number: Array | int,
    x: Hidden,
    info: TokenInfo,
    cache: LayerCache | None = None,
    key: PRNGKeyArray | None = None,
) -> BlockOutput:
    """The layer of this number, from 0. `run_stacks` scans it, and `capture.layers` calls it layer by layer."""
    return block(x, kind, info._replace(layer=number + 1), cache, blocks.fold(key, number))


def _final_norm(config: ModelConfig) -> Any:
    """A post-norm block ends with one already."""
    return NoNorm(config.width) if config.block == "post_norm" else blocks.norm(config)


def _widened(x: Array) -> Array:
    """Hooks get their parameters in float32, however the weights are held."""
    return x.astype(jnp.float32) if x.dtype == jnp.bfloat16 else x
