"""Gated DeltaNet (Yang et al., arXiv 2412.06464) and Kimi's delta attention (arXiv 2510.26692)."""

import dataclasses
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, PRNGKeyArray

from pe_jax.kernels import chips
from pe_jax.models import layers, sharding
from pe_jax.models.config import ModelConfig
from pe_jax.models.layers import Hidden
from pe_jax.models.mixers import delta_rule, options
from pe_jax.models.mixers.base import Mixed, Mixer, read_cache, write_cache
from pe_jax.models.mixers.convolution import random_convolution
from pe_jax.models.pattern import LayerKind
from pe_jax.models.token_info import TokenInfo


class DeltaCache(NamedTuple):
    """Its size does not depend on the length. Outside decoding, all are None."""

    state: Any = None
    query: Any = None  # the last inputs of each convolution
    key: Any = None
    value: Any = None


class DeltaRule(Mixer):
    """What both layers share. A subclass adds the projections that give the decay and the output's gate."""

    def __init__(
        self, config: ModelConfig, sizes: Any, rngs: nnx.Rngs, *, decays_per_head: int, epsilon: float
    ) -> None:
        self.sizes = sizes
        keys, values = sizes.key_heads * sizes.key_dim, sizes.heads * sizes.value_dim
        self.query = _linear(config, config.width, keys, rngs)
        self.key = _linear(config, config.width, keys, rngs)
        self.value = _linear(config, config.width, values, rngs)
        self.query_conv = random_convolution(config, sizes.conv, keys, rngs())
        self.key_conv = random_convolution(config, sizes.conv, keys, rngs())
        self.value_conv = random_convolution(config, sizes.conv, values, rngs())
        self.beta = _linear(config, config.width, sizes.heads, rngs)
        self.out_norm = nnx.RMSNorm(
            sizes.value_dim, epsilon=epsilon, dtype=jnp.dtype(config.dtype), rngs=rngs
        )
        self.out = _linear(config, values, config.width, rngs, ends_branch=True)

        # As in Mamba 2, a token's log decay is -rate * softplus(step). It starts between -1.6 and -0.001.
        self.log_rate = nnx.Param(jnp.log(jax.random.uniform(rngs(), (sizes.heads,), minval=1, maxval=16)))
        shares = jax.random.uniform(rngs(), (sizes.heads * decays_per_head,))
        steps = 0.001 * jnp.exp(shares * math.log(100))
        self.step_bias = nnx.Param(jnp.log(jnp.expm1(steps)))

    def steps(self, x: Hidden) -> Float[Array, "B T decays"]:
        """What sets each decay, before its bias and softplus."""
        raise NotImplementedError

    def gates(self, x: Hidden) -> Float[Array, "B T values"]:
        """What multiplies the normalised output."""
        raise NotImplementedError

    def __call__(
        self, x: Hidden, kind: LayerKind, info: TokenInfo, cache: DeltaCache | None, key: PRNGKeyArray | None
    ) -> Mixed:
        stored = cache or DeltaCache()
        q = self.query_conv(sharding.constrain(self.query(x), "features"), kind, info, stored.query)
        k = self.key_conv(sharding.constrain(self.key(x), "features"), kind, info, stored.key)
        v = self.value_conv(sharding.constrain(self.value(x), "features"), kind, info, stored.value)
        inputs = self._inputs(x, q.output, k.output, v.output, info)

        state = self._empty_state(len(x)) if cache is None else read_cache(cache.state, info)
        if x.shape[1] == 1:
            heads, state = delta_rule.recurrent(inputs, state)
        else:
            heads, state = delta_rule.chunked(inputs, state, chunk_size())
        if cache is not None:
            state = sharding.constrain(write_cache(cache.state, info, state), "cache")
            cache = DeltaCache(state, q.cache, k.cache, v.cache)

        normed = self.out_norm(sharding.constrain(heads, "whole_heads")).reshape(*x.shape[:2], -1)
        return Mixed(self.out(sharding.constrain(normed * self.gates(x), "features")), cache)

    def empty_cache(self, kind: LayerKind, info: TokenInfo, capacity: int) -> DeltaCache:
        return DeltaCache(
            sharding.constrain(self._empty_state(len(info.positions)), "cache"),
            self.query_conv.empty_cache(kind, info, capacity),
            self.key_conv.empty_cache(kind, info, capacity),
            self.value_conv.empty_cache(kind, info, capacity),
        )

    def mixing_flops(self, kind: LayerKind, length: int) -> float:
        """Those of the recurrence, which reads the state twice and writes it once. What chunks add does not count."""
        return 6.0 * self.sizes.heads * self.sizes.key_dim * self.sizes.value_dim

    def _empty_state(self, batch: int) -> delta_rule.State:
        return jnp.zeros((batch, self.sizes.heads, self.sizes.key_dim, self.sizes.value_dim), jnp.float32)

    def _inputs(self, x: Hidden, q: Array, k: Array, v: Array, info: TokenInfo) -> delta_rule.Inputs:
        """In float32, whatever the model computes in. Padding neither decays the state nor writes to it."""
        sizes = self.sizes

        def split(features: Array, heads: int) -> Array:
            return features.astype(jnp.float32).reshape(*x.shape[:2], heads, -1)

        def unit_heads(features: Array) -> Array:
            vectors = jax.nn.silu(split(features, sizes.key_heads))
            vectors *= jax.lax.rsqrt(jnp.square(vectors).sum(axis=-1, keepdims=True) + 1e-6)
            return jnp.repeat(vectors, sizes.heads // sizes.key_heads, axis=2)

        rate = jnp.exp(self.log_rate[...].astype(jnp.float32)).reshape(1, 1, sizes.heads, 1)
        bias = self.step_bias[...].astype(jnp.float32).reshape(1, 1, sizes.heads, -1)
        log_decay = -rate * jax.nn.softplus(split(self.steps(x), sizes.heads) + bias)
        beta = sizes.max_beta * jax.nn.sigmoid(split(self.beta(x), sizes.heads))

        documents = info.documents[:, :, None, None]
        is_real = documents != 0
        previous = jnp.concatenate([documents[:, :1], documents[:, :-1]], axis=1)
        inputs = delta_rule.Inputs(
            q=unit_heads(q) * sizes.key_dim**-0.5,
            k=unit_heads(k),
            v=jax.nn.silu(split(v, sizes.heads)),
            log_decay=jnp.where(is_real, log_decay, 0),
            beta=jnp.where(is_real, beta, 0),
            is_start=is_real & (documents != previous),
        )
        return jax.tree.map(lambda array: sharding.constrain(array, "whole_heads"), inputs)


class GatedDeltaNet(DeltaRule):
    """One decay for each head, and a SiLU gate. Its norm's epsilon is that of the authors' code and of OLMo Hybrid."""

    def __init__(self, config: ModelConfig, sizes: options.Delta, key: PRNGKeyArray) -> None:
        rngs = nnx.Rngs(key)
        super().__init__(config, sizes, rngs, decays_per_head=1, epsilon=1e-5)
        self.step = _linear(config, config.width, self.sizes.heads, rngs)
        self.gate = _linear(config, config.width, self.out.in_features, rngs)

    def steps(self, x: Hidden) -> Array:
        return self.step(x)

    def gates(self, x: Hidden) -> Array:
        return jax.nn.silu(self.gate(x))


class KimiDeltaAttention(DeltaRule):
    """One decay for each channel of a key, and a sigmoid gate. Both come from projections of low rank."""

    def __init__(self, config: ModelConfig, sizes: Any, key: PRNGKeyArray) -> None:
        rngs, rank = nnx.Rngs(key), sizes.key_dim
        super().__init__(config, sizes, rngs, decays_per_head=rank, epsilon=config.norm_epsilon)
        self.step_input = _linear(config, config.width, rank, rngs)
        self.step = _linear(config, rank, sizes.heads * rank, rngs)
        self.gate_input = _linear(config, config.width, rank, rngs)
        self.gate = _linear(config, rank, self.out.in_features, rngs)

    def steps(self, x: Hidden) -> Array:
        return self.step(self.step_input(x))

    def gates(self, x: Hidden) -> Array:
        return jax.nn.sigmoid(self.gate(self.gate_input(x)))


def chunk_size() -> int:
    """Longer chunks take more arithmetic, which a CPU pays for, and fewer steps, which an accelerator pays for."""
    return 32 if chips.current().platform == "cpu" else 64


def _linear(
    config: ModelConfig, inputs: int, outputs: int, rngs: nnx.Rngs, *, ends_branch: bool = False
) -> layers.Linear:
    """These layers have no biases, even where attention and the MLP do."""
    return layers.linear(
        dataclasses.replace(config, bias=False), inputs, outputs, rngs, ends_branch=ends_branch
    )
