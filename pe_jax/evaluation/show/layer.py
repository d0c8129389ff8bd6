"""One untrained layer of attention around an encoding: its logits by distance, and what it costs."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from pe_jax.encodings.base import Layer, apply_input
from pe_jax.errors import require
from pe_jax.kernels import arguments, hooks, reference, regions
from pe_jax.kernels.checks import support
from pe_jax.models import capture
from pe_jax.models.config import ModelConfig
from pe_jax.models.mixers.attention import SelfAttention
from pe_jax.models.mixers.kv_cache import KVCache
from pe_jax.models.token_info import TokenInfo

_TOKENS = 4  # each is also used with its sign flipped, so that what is linear in a key averages to 0


class UntrainedLayer:
    """Its queries, keys and values are all the normalised embeddings, so a token's key matches its own query."""

    def __init__(self, config: ModelConfig, train_length: int, length: int) -> None:
        (kind,) = config.pattern(train_length)
        require(
            not kind.encoding.stream_width, f"{kind} has a block of its own, which hooks alone do not show"
        )
        require(not kind.conv, "conv(N) acts before attention, so hooks alone do not show it")
        require(
            not (kind.mixer or kind.canon), f"{kind} acts outside attention, so hooks alone do not show it"
        )
        self.config, self.train_length = config, train_length
        self.kind = kind._replace(encoding=kind.encoding.at_length(length))
        self.length = min(length, self.kind.encoding.max_length or length)
        self.attention = SelfAttention(config, kind, jax.random.key(0))
        self.params = self.attention.encoding.get_value()
        self.input_params = kind.encoding.init_input(jax.random.key(1), model_dim=config.width)

    def inputs(self, embeddings: Float[Array, "B T width"]) -> Layer:
        """What attention gets. The channels are shuffled, as an input's frequencies would else be sorted by head."""
        encoding, positions = self.kind.encoding, TokenInfo.from_segments(embeddings).positions
        x, tags = apply_input(encoding, self.input_params, embeddings, positions, {"tags": 0 * positions})
        x *= jax.lax.rsqrt(jnp.square(x).mean(axis=-1, keepdims=True))
        order = np.random.default_rng(0).permutation(self.config.width)
        heads = x[..., order].reshape(*x.shape[:2], self.config.heads, -1)
        return Layer(x, heads, heads, heads, positions, tags, encoding.least_layers)

    def logits(self, distances: Int[np.ndarray, "N"]) -> dict[str, Float[np.ndarray, "H N"]]:
        """The mean logit of the last query, for keys that repeat its own token and for those that repeat another."""

        def one(pair: Float[Array, "2 width"]) -> Array:
            is_query = jnp.arange(self.length)[None, :, None] == self.length - 1
            last = jnp.array([self.length - 1])
            layer = self.inputs(jnp.where(is_query, pair[0, None, None], pair[1, None, None]))
            logits = capture.row_logits(self.kind, self.attention, layer, last)
            return logits[0, :, 0, :][:, self.length - 1 - distances]

        # Random signs give every head the same norm, so heads differ only where the encoding makes them.
        signs = np.random.default_rng(1).choice(
            np.array([-1, 1], np.float32), (2, _TOKENS, self.config.width)
        )
        own, other = self.config.init_scale * signs
        queries, others = np.concatenate([own, -own] * 2), np.concatenate([other, other, -other, -other])
        pairs = np.stack([np.concatenate([queries, queries]), np.concatenate([queries, others])], axis=1)
        found = np.asarray(jax.jit(lambda pairs: jax.lax.map(one, pairs))(pairs))
        matching, random = found.reshape(2, -1, *found.shape[1:]).mean(axis=1)
        return {"matching": matching, "random": random}

    def costs(self) -> dict[str, Any]:
        """Parameters, XLA's count of a dense forward pass's FLOPs, the cache's bytes, and each kernel's refusal."""
        embeddings = jax.ShapeDtypeStruct((1, self.train_length, self.config.width), jnp.float32)
        layer, refusals = jax.eval_shape(self.inputs, embeddings), {}

        def attend(layer: Layer) -> Array:
            call = self.attention.bind(layer, self.kind, TokenInfo.from_segments(layer.x))[0].keywords
            narrow = {name: call[name].astype(jnp.bfloat16) for name in "qkv"}
            refusals.update(support.refusals(*arguments.resolve(**call | narrow)))
            options, operands = arguments.resolve(**call)
            out, _ = regions.attend(reference.attend, options, operands)
            return hooks.map_outputs(options, operands, out)

        with jax.default_device(jax.devices("cpu")[0]):
            counted: Any = jax.jit(attend).lower(layer).cost_analysis()
        return {
            "parameters": sum(x.size for x in jax.tree.leaves(self.params)),
            "input_parameters": sum(x.size for x in jax.tree.leaves(self.input_params)),
            "flops_per_token": counted["flops"] / self.train_length,
            "cache_bytes_per_token": self._cache_bytes(),
            "refusals": refusals,
        }

    def _cache_bytes(self) -> int:
        config, kind = dataclasses.replace(self.config, dtype="bfloat16"), self.kind._replace(window=None)
        tags = self.inputs(jnp.ones((1, 1, config.width))).tags
        keys = jax.eval_shape(lambda: KVCache.empty(config, kind, tags, self.params, 1, 1)).keys
        return sum(
            math.prod(x.shape) * x.dtype.itemsize for x in jax.tree.leaves((keys.k, keys.v, keys.kv_side))
        )
