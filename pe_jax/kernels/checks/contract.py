"""What every encoding must satisfy, whatever its formula. `pe-jax check` and training run this on a user's own."""

import functools
import logging
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from pe_jax.encodings.base import TOKEN_INPUTS, Context, Encoding, Layer, Prepared, apply_input
from pe_jax.encodings.compose import users_own
from pe_jax.encodings.nope import in_attention
from pe_jax.errors import require
from pe_jax.kernels import unoptimised
from pe_jax.kernels.attention import attention
from pe_jax.kernels.checks import frozen

log = logging.getLogger(__name__)

_BATCH, _LENGTH = 2, 23
_TOLERANCE = 1e-4

# Most are odd, or a dependence on position with a period of 2^n would pass.
_SHIFTS = (1, 10, 101, 1_009, 10_007, 100_003, 1_000_003, 2**24)
# A generous bound, for each unit of position, on what rounding to float32 moves an output.
_ROUNDING = 2.0**-21


class Sizes(NamedTuple):
    """The layer to try an encoding in. No two defaults are equal, so that an axis taken for another shows."""

    heads: int = 6
    kv_heads: int = 3
    head_dim: int = 16
    model_dim: int = 20
    length: int = 4 * _LENGTH  # of the model's sequences; the probe's own are short
    is_causal: bool = True


class Violation(AssertionError):
    """A clause of the contract does not hold."""


class Imprecision(Violation):
    """It holds but for rounding, which grows with the position."""


class _Probe:
    """One layer of a model, round the reference attention, with seeded weights and inputs."""

    def __init__(self, encoding: Encoding, sizes: Sizes) -> None:
        self.encoding = encoding = encoding.at_length(max(sizes.length, 4 * _LENGTH))
        sizes = sizes._replace(head_dim=encoding.required_head_dim or sizes.head_dim)
        self.sizes, self.limit = sizes, encoding.max_length or 2**31
        self.length = min(_LENGTH, self.limit)
        self.cut = -(-self.length * 3 // 8)
        normal = functools.partial(np.random.default_rng(0).standard_normal, dtype=np.float32)
        key, width = jax.random.key(0), sizes.model_dim
        layer_params = encoding.init(key, num_heads=sizes.heads, head_dim=sizes.head_dim, model_dim=width)
        self.initial = encoding.init_input(key, model_dim=width), layer_params
        of_input, of_layer = jax.tree.map(lambda p: np.asarray(p) + 0.3 * normal(np.shape(p)), self.initial)
        self.params = of_input, encoding.project(of_layer)
        self.x = normal((_BATCH, self.length, width)) / width**0.5
        self.matrices = [
            normal((width, heads, sizes.head_dim)) / 2
            for heads in (sizes.heads, sizes.kv_heads, sizes.kv_heads)
        ]
        self.positions = np.tile(np.arange(self.length, dtype=np.int32), (_BATCH, 1))
        self._compiled = unoptimised.jit(self.run)

    def layer(self, params: tuple, x: Array, positions: Array, carry: Any = None) -> tuple[Layer, Prepared]:
        # A token's inputs follow from its vector, so that they go where it goes.
        inputs = {name: jnp.argmax(x[..., :count], axis=-1) for name, (_, count) in TOKEN_INPUTS.items()}
        x, tags = apply_input(self.encoding, params[0], jnp.asarray(x), positions, inputs)
        q, k, v = (jnp.einsum("btw,whd->bthd", x, matrix) for matrix in self.matrices)
        layer = Layer(x, q, k, v, positions, tags, self.encoding.least_layers)
        v = self.encoding.value(params[1], layer)
        return layer._replace(v=v), self.encoding.prepare(params[1], layer, carry)

    def attend(self, params: tuple, q: Array, k: Array, v: Array, **options: Any) -> Array:
        within = in_attention(self.encoding)
        options |= {"encoding": within, "params": params[1] if within is self.encoding else None}
        return attention(q, k, v, is_causal=self.sizes.is_causal, implementation="reference", **options)

    def run(self, params: tuple, x: Array, positions: Array, segments: Array) -> Array:
        (_, q, k, v, *_), (side, kv_side, _) = self.layer(params, x, positions)
        return self.attend(
            params, q, k, v, positions=positions, segment_ids=segments, side=side, kv_side=kv_side
        )

    def frozen(self) -> tuple:
        """For each of `params`, whether the hooks read it only under `stop_gradient`."""
        inputs: tuple = self.x, self.positions, np.ones_like(self.positions)
        return frozen.mask(lambda params: self.run(params, *inputs), self.params)

    def output(self, x: Any = None, positions: Any = None, segments: Any = None) -> np.ndarray:
        x, positions = self.x if x is None else x, self.positions if positions is None else positions
        segments = np.ones_like(positions) if segments is None else segments
        return np.asarray(self._compiled(self.params, x, positions, segments))


def _error(actual: Any, expected: Any) -> float:
    pairs = zip(*map(jax.tree.leaves, (actual, expected)), strict=True)
    return float(np.max([np.abs(a - b).max(initial=0) for a, b in pairs], initial=0))


def _require_close(actual: Any, expected: Any, claim: str) -> None:
    if not (error := _error(actual, expected)) < _TOLERANCE:
        raise Violation(f"{claim} (off by {error:.2g})")


def _starts_in_range(probe: _Probe) -> None:
    hash(probe.encoding)
    _, params = probe.initial
    _require_close(probe.encoding.project(params), params, "project() moves the initial parameters")


def _learns(probe: _Probe) -> None:
    """Gradients are finite, with padding too, and reach every parameter that is not frozen."""
    segments = (probe.positions < max(probe.length - 2, 2)).astype(np.int32)
    stride = max(min(probe.sizes.length, probe.limit) // probe.length, 1)
    # A parameter may act only at a distance.
    positions = probe.positions * np.array([[1], [stride]], np.int32)
    places: tuple = positions, segments
    grad = unoptimised.jit(jax.grad(lambda params, x: jnp.sin(probe.run(params, x, *places)).sum(), (0, 1)))
    gradients, d_x = grad(probe.params, probe.x)
    if not all(np.isfinite(g).all() for g in jax.tree.leaves((gradients, d_x))):
        raise Violation("a gradient is not finite; `score` and `lag_bias` must be finite on masked pairs too")
    are_frozen = jax.tree.leaves(probe.frozen())
    for (path, gradient), is_frozen in zip(jax.tree.leaves_with_path(gradients), are_frozen, strict=True):
        if not (is_frozen or np.any(gradient)):
            raise Violation(f"the parameter {jax.tree_util.keystr(path[1:])} gets no gradient")


def _is_causal(probe: _Probe) -> None:
    changed = np.concatenate([probe.x[:, : probe.cut], -probe.x[:, probe.cut :]], axis=1)
    earlier = np.s_[:, : probe.cut]
    _require_close(
        probe.output(changed)[earlier], probe.output()[earlier], "later tokens change earlier outputs"
    )


def _shifts_as_declared(probe: _Probe) -> None:
    if not probe.encoding.shift_invariant:
        return
    shifts = sorted({min(shift, probe.limit - probe.length) for shift in _SHIFTS})
    unshifted = probe.output()
    errors = {shift: _error(probe.output(positions=probe.positions + shift), unshifted) for shift in shifts}
    for shift, error in errors.items():
        if not error < _TOLERANCE + _ROUNDING * shift:
            raise Violation(
                f"adding {shift:,} to every position changes the output (off by {error:.2g}); "
                "if absolute position is meant to matter, make shift_invariant false"
            )
    for shift, error in errors.items():
        if error >= _TOLERANCE:
            raise Imprecision(
                f"it is right near position 0, but loses precision far out: by {error:.2g} at {shift:,}, as float32 "
                "does. pe.rope and pe.pope rotate exactly at any position; elsewhere, subtract positions as integers"
            )


def _packs(probe: _Probe) -> None:
    """A document gives the same output after another as it does at the start."""
    second = probe.positions >= probe.cut
    alone = probe.output(segments=(probe.positions < probe.length - probe.cut).astype(np.int32))
    packed = probe.output(
        np.roll(probe.x, probe.cut, axis=1),
        probe.positions - probe.cut * second.astype(np.int32),
        1 + second.astype(np.int32),
    )
    _require_close(
        packed[:, probe.cut :], alone[:, : -probe.cut], "a document's output depends on the one before it"
    )


def _continues(probe: _Probe) -> None:
    """Tokens that arrive in two chunks, as with a cache, give what they give in one."""

    @unoptimised.jit
    def second_chunk(params: tuple, x: Array, positions: Array) -> Array:
        early, (_, early_side, carry) = probe.layer(params, x[:, : probe.cut], positions[:, : probe.cut])
        late, (side, late_side, _) = probe.layer(params, x[:, probe.cut :], positions[:, probe.cut :], carry)
        halves = (early.k, early.v, early_side), (late.k, late.v, late_side)
        k, v, kv_side = jax.tree.map(lambda *parts: jnp.concatenate(parts, axis=1), *halves)
        return probe.attend(params, late.q, k, v, side=side, kv_side=kv_side)

    chunked = second_chunk(probe.params, probe.x, probe.positions)
    in_one_pass = probe.output()[:, probe.cut :]
    _require_close(chunked, in_one_pass, "two chunks differ from one pass; does `prepare` use its carry?")


def _keeps_its_horizon(probe: _Probe) -> None:
    if (horizon := probe.encoding.lag_horizon) is not None:
        lags = jnp.array([[1], [-1]]) * (horizon + jnp.array([[0, 1, 7, 10**6]]))
        params = jax.tree.map(jnp.asarray, probe.params[1])
        heads = probe.sizes.heads
        context = Context(jnp.int32(heads // 2), heads, 1.0, probe.encoding.causal_only)
        bias = probe.encoding.lag_bias(params, lags, context)
        _require_close(bias, bias[:, :1], f"lag_bias still changes past its lag_horizon of {horizon}")


_CLAUSES: tuple[Callable[[_Probe], None], ...] = (
    _starts_in_range,
    _learns,
    _shifts_as_declared,
    _packs,
    _keeps_its_horizon,
)
_OF_DECODERS = (_is_causal, _continues)


def violations(encoding: Encoding, sizes: Sizes = Sizes()) -> list[Violation]:  # noqa: B008 (a tuple)
    """What is wrong with the encoding. An error in one of its hooks is raised as it is."""
    breaches = []
    with jax.default_matmul_precision("highest"), jax.set_mesh(None):
        probe = _Probe(encoding, sizes)
        for clause in _CLAUSES + _OF_DECODERS * sizes.is_causal:
            try:
                clause(probe)
            except Violation as violation:
                breaches.append(violation)
    return breaches


def frozen_parameters(encoding: Encoding, sizes: Sizes) -> tuple:
    """For each parameter of `init_input`, and for each of `init`, whether it is read only under `stop_gradient`."""
    with jax.set_mesh(None):
        return _Probe(encoding, sizes).frozen()


def enforce(encodings: Iterable[Encoding], sizes: Sizes) -> None:
    """Raises if a user's own part of one of the encodings breaks the contract. Lost precision is only logged."""
    for part in dict.fromkeys(part for encoding in encodings for part in users_own(encoding)):
        breaches = violations(part, sizes)
        faults = [str(breach) for breach in breaches if not isinstance(breach, Imprecision)]
        require(not faults, f"{part} breaks the contract of an encoding: {'; '.join(faults)}")
        for imprecision in breaches:
            log.warning("%s: %s.", part, imprecision)
