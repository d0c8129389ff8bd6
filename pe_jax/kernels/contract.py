"""What every encoding must satisfy, whatever its formula. `pe-jax check` runs this on a user's own."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from pe_jax.encodings.base import TAGS, Context, Encoding, Layer, Prepared
from pe_jax.kernels.attention import attention

# No two sizes are equal, so that an axis taken for another shows.
_BATCH, _LENGTH, _HEADS, _KV_HEADS, _HEAD_DIM, _MODEL_DIM = 2, 23, 6, 3, 16, 20
_CUT = 9


class Violation(AssertionError):
    """A clause of the contract does not hold."""


class _Probe:
    """One layer of a model, round the reference attention, with seeded weights and inputs."""

    def __init__(self, encoding: Encoding) -> None:
        self.encoding = encoding = encoding.at_length(4 * _LENGTH)
        normal = functools.partial(np.random.default_rng(0).standard_normal, dtype=np.float32)
        key = jax.random.key(0)
        own = encoding.init(key, num_heads=_HEADS, head_dim=_HEAD_DIM, model_dim=_MODEL_DIM)
        self.initial = encoding.init_input(key, model_dim=_MODEL_DIM), own
        of_input, of_layer = jax.tree.map(lambda p: np.asarray(p) + 0.3 * normal(np.shape(p)), self.initial)
        self.params = of_input, encoding.project(of_layer)
        self.x = normal((_BATCH, _LENGTH, _MODEL_DIM)) / _MODEL_DIM**0.5
        self.matrices = [
            normal((_MODEL_DIM, heads, _HEAD_DIM)) / 2 for heads in (_HEADS, _KV_HEADS, _KV_HEADS)
        ]
        self.positions = np.tile(np.arange(_LENGTH, dtype=np.int32), (_BATCH, 1))
        self.run = jax.jit(self._run)

    def layer(self, params: tuple, x: Array, positions: Array, carry: Any = None) -> tuple[Layer, Prepared]:
        chosen = jnp.argmax(x[..., :TAGS], axis=-1)  # so that a token's tag goes where it goes
        x, tags = self.encoding.tag(
            params[0], self.encoding.input(params[0], jnp.asarray(x), positions), chosen
        )
        q, k, v = (jnp.einsum("btw,whd->bthd", x, matrix) for matrix in self.matrices)
        layer = Layer(x, q, k, v, positions, tags, self.encoding.least_layers)
        return layer._replace(v=self.encoding.value(params[1], layer)), self.encoding.prepare(
            params[1], layer, carry
        )

    def attend(self, params: tuple, q: Array, k: Array, v: Array, **options: Any) -> Array:
        fixed: dict[str, Any] = {"encoding": self.encoding, "is_causal": True, "implementation": "reference"}
        return attention(q, k, v, params=params[1], **fixed, **options)

    def _run(self, params: tuple, x: Array, positions: Array, segments: Array) -> Array:
        (_, q, k, v, *_), (side, kv_side, _) = self.layer(params, x, positions)
        return self.attend(
            params, q, k, v, positions=positions, segment_ids=segments, side=side, kv_side=kv_side
        )

    def output(self, x: Any = None, positions: Any = None, segments: Any = None) -> np.ndarray:
        x, positions = self.x if x is None else x, self.positions if positions is None else positions
        segments = np.ones_like(positions) if segments is None else segments
        return np.asarray(self.run(self.params, x, positions, segments))


def _same(actual: Any, expected: Any, claim: str) -> None:
    error = max(
        (np.abs(a - b).max() for a, b in zip(*map(jax.tree.leaves, (actual, expected)), strict=True)),
        default=0,
    )
    if not error < 1e-4:
        raise Violation(f"{claim} (off by {error:.2g})")


def _starts_in_range(probe: _Probe) -> None:
    hash(probe.encoding)
    _same(
        probe.encoding.project(probe.initial[1]), probe.initial[1], "project() moves the initial parameters"
    )


def _learns(probe: _Probe) -> None:
    """Gradients are finite, with padding too, and reach every parameter."""
    segments = (probe.positions < _LENGTH - 2).astype(np.int32)
    loss = jax.jit(
        jax.grad(lambda *inputs: jnp.sin(probe.run(*inputs, probe.positions, segments)).sum(), (0, 1))
    )
    gradients, d_x = loss(probe.params, probe.x)
    if not all(np.isfinite(g).all() for g in jax.tree.leaves((gradients, d_x))):
        raise Violation("a gradient is not finite; `score` and `lag_bias` must be finite on masked pairs too")
    for path, gradient in jax.tree.leaves_with_path(gradients):
        if not np.any(gradient):
            raise Violation(f"the parameter {jax.tree_util.keystr(path[1:])} gets no gradient")


def _is_causal(probe: _Probe) -> None:
    changed = np.concatenate([probe.x[:, :_CUT], -probe.x[:, _CUT:]], axis=1)
    _same(probe.output(changed)[:, :_CUT], probe.output()[:, :_CUT], "later tokens change earlier outputs")


def _shifts_as_declared(probe: _Probe) -> None:
    if probe.encoding.shift_invariant:
        shift = min(2**24, (probe.encoding.max_length or 2**31) - _LENGTH)
        claim = f"it declares shift_invariant, but adding {shift} to every position changes the output"
        _same(probe.output(positions=probe.positions + shift), probe.output(), claim)


def _packs(probe: _Probe) -> None:
    """A document gives the same output after another as it does at the start."""
    second = probe.positions >= _CUT
    packed = probe.output(
        np.roll(probe.x, _CUT, axis=1),
        probe.positions - _CUT * second.astype(np.int32),
        1 + second.astype(np.int32),
    )
    _same(packed[:, _CUT:], probe.output()[:, :-_CUT], "a document's output depends on the one before it")


def _continues(probe: _Probe) -> None:
    """Tokens that arrive in two chunks, as with a cache, give what they give in one."""

    @jax.jit
    def second_chunk(params: tuple, x: Array, positions: Array) -> Array:
        early, (_, early_side, carry) = probe.layer(params, x[:, :_CUT], positions[:, :_CUT])
        late, (side, late_side, _) = probe.layer(params, x[:, _CUT:], positions[:, _CUT:], carry)
        halves = (early.k, early.v, early_side), (late.k, late.v, late_side)
        k, v, kv_side = jax.tree.map(lambda *parts: jnp.concatenate(parts, axis=1), *halves)
        return probe.attend(params, late.q, k, v, side=side, kv_side=kv_side)

    chunked = second_chunk(probe.params, probe.x, probe.positions)
    _same(chunked, probe.output()[:, _CUT:], "two chunks differ from one pass; does `prepare` use its carry?")


def _keeps_its_horizon(probe: _Probe) -> None:
    if (horizon := probe.encoding.lag_horizon) is not None:
        lags = jnp.array([[1], [-1]]) * (horizon + jnp.array([[0, 1, 7, 10**6]]))
        params = jax.tree.map(jnp.asarray, probe.params[1])
        bias = probe.encoding.lag_bias(
            params, lags, Context(jnp.int32(1), _HEADS, 1.0, probe.encoding.causal_only)
        )
        _same(bias, bias[:, :1], f"lag_bias still changes past its lag_horizon of {horizon}")


_CLAUSES: tuple[Callable[[_Probe], None], ...] = (
    _starts_in_range,
    _learns,
    _is_causal,
    _shifts_as_declared,
    _packs,
    _continues,
    _keeps_its_horizon,
)


def violations(encoding: Encoding) -> list[str]:
    """What is wrong with the encoding, in words. An error in one of its hooks is raised as it is."""
    found = []
    with jax.default_matmul_precision("highest"):
        probe = _Probe(encoding)
        for clause in _CLAUSES:
            try:
                clause(probe)
            except Violation as violation:
                found.append(str(violation))
    return found
