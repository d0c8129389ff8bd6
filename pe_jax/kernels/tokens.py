"""Where the queries and keys of a call stand: their offsets, positions and segments, checked and filled in."""

import numbers
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

from pe_jax.encodings.checks import INT32, Checks, integers
from pe_jax.errors import require

# Queries and keys stand fewer places apart than this, so that kernels can add a window or a block in int32.
FARTHEST = 2**30


class Places(NamedTuple):
    """Where the tokens of one side stand."""

    positions: Int[Array, "B T"]
    segments: Int[Array, "B T"] | None


class Layout:
    """How `length` queries lie among `kv_length` keys. Pairs are of the queries' and then the keys'.

    Attributes:
        shift: How many places after the first key the first query stands, if that is one known number.
        shifts: The same, for each example.
        kv_indices: Where each key stands, if they are not in order. Places then count from 0.
        has_known_lengths: Whether neither length is symbolic.
    """

    def __init__(
        self,
        batch: int,
        lengths: tuple[int, int],
        offset: Any,
        kv_offset: Any,
        checks: Checks,
        kv_indices: Any = None,
    ) -> None:
        self._length, self._kv_length = length, kv_length = lengths
        self._shapes = (batch, length), (batch, kv_length)
        self._checks = checks
        self._has_offset = offset is not None
        self.has_known_lengths = not any(map(jax.export.is_symbolic_dim, lengths))
        extra_keys = jax.core.max_dim(
            kv_length - length, 0
        )  # by default the queries are the last of the keys

        self.kv_indices: Array | None = None
        if kv_indices is not None:
            require(
                kv_offset is None, "kv_indices says where every key stands, so pass no kv_offset beside it"
            )
            self.kv_indices = self._integers("kv_indices", kv_indices, self._shapes[1])
            checks.require(integers("kv_indices", kv_indices) < FARTHEST, "kv_indices must be under 2^30")
            offset = self.kv_indices.max(axis=1) + 1 - length if offset is None else offset

        kv_offset = 0 if kv_offset is None else kv_offset
        self._kv_start = self._integers("kv_offset", kv_offset, (batch,))
        self._kv_offset = integers("kv_offset", kv_offset)
        self.shift: int | None = None
        if offset is None:
            self._start = self._kv_start + jnp.asarray(extra_keys, jnp.int32)
            self.shift = None if jax.export.is_symbolic_dim(extra_keys) else extra_keys
        else:
            self._start = self._integers("offset", offset, (batch,))
            if isinstance(offset, numbers.Integral) and isinstance(kv_offset, numbers.Integral):
                self.shift = int(offset) - int(kv_offset)
        self.shifts = self._start - self._kv_start

        self._known_shifts: Any = self.shifts if self.shift is None else np.array([self.shift])
        kv_first = known(kv_offset)
        if kv_first is None or not self.has_known_lengths:
            return
        first = kv_first + extra_keys if offset is None else known(offset)
        if first is not None:
            self._known_shifts = np.atleast_1d(first - kv_first)
            last = max(first.max() + length, kv_first.max() + kv_length) - 1
            require(last <= INT32.max, f"offset plus index must fit in int32, and reaches {last}")
            apart = np.abs(self._known_shifts).max() + max(lengths)
            require(apart <= FARTHEST, f"queries and keys must stand under 2^30 places apart, not {apart}")

    def places(self, positions: tuple, segments: tuple, is_causal: bool) -> tuple[Places, Places]:
        """Given each side's positions and segments, any of which may be None. Padding gets position 0."""
        segments = self.pair("segment_ids", map(_same_bits, segments), (None, None), is_causal)
        require(
            (segments[0] is None) == (segments[1] is None),
            "pass kv_segment_ids too: they default to segment_ids only with as many queries as keys",
        )
        positions = self.pair("positions", positions, segments, is_causal)
        rows = _places(positions[0], segments[0], self._start, self._length)
        kv_positions = positions[1]
        if self.kv_indices is not None:
            kv_positions = jnp.where(
                self.kv_indices < 0, 0, self.kv_indices if kv_positions is None else kv_positions
            )
        cols = _places(kv_positions, segments[1], self._kv_start, self._kv_length)
        return rows, cols

    def real_keys(self, segments: Array | None) -> Array | None:
        """The keys' segments, with 0 for an empty slot too. None if every key is known to be real."""
        if self.kv_indices is None:
            return segments
        return jnp.where(self.kv_indices < 0, 0, jnp.int32(1) if segments is None else segments)

    def within_documents(self, rows: Places, cols: Places) -> tuple[Places, Places]:
        """The same places, with positions that count from the first key of each token's segment."""
        if rows.segments is None or cols.segments is None:
            return rows, cols
        require(
            self.kv_indices is None,
            "this encoding counts positions from each document's start, which kv_indices do not show: "
            "pass positions and kv_positions beside segment_ids",
        )
        self._checks.require(
            self._kv_offset == 0,
            "this encoding counts positions from each document's start, which may lie before kv_offset: "
            "pass positions and kv_positions beside segment_ids",
        )
        kv_positions = document_positions(cols.segments)
        if self.shift == 0 and rows.segments.shape == cols.segments.shape:
            positions = document_positions(rows.segments)
        else:
            positions = document_positions(rows.segments, cols.segments, self.shifts)
        return Places(positions, rows.segments), Places(kv_positions, cols.segments)

    def columns(self, name: str, places: Any, segments: Array | None) -> Int[Array, "B T"] | None:
        """For each query, how many keys stand before its entry in `places`, which may be one number for all."""
        if places is None:
            return None
        places = integers(name, places)
        shape = self._shapes[0]
        require(
            places.ndim <= 2
            and all(n in (1, m) for n, m in zip(places.shape[::-1], shape[::-1], strict=False)),
            f"{name} must broadcast to {shape}, a place for each query; got {places.shape}",
        )
        places = (np if isinstance(places, np.ndarray) else jnp).broadcast_to(places, shape)
        places = self._integers(name, places, shape, segments)
        if self.kv_indices is not None:
            return places.clip(0, FARTHEST)
        first = self._kv_start[:, None]
        keys_before = (jnp.maximum(places, first) - first).astype(jnp.uint32)  # which may be past int32
        return jnp.minimum(keys_before, self._kv_length).astype(jnp.int32)

    def _integers(self, name: str, x: Any, shape: tuple[int, ...], segments: Array | None = None) -> Array:
        x = integers(name, x)
        require(
            x.shape in (shape, shape[1:], (1, *shape[1:])), f"{name} must have shape {shape}, not {x.shape}"
        )
        x = x.reshape(-1, *shape[1:])
        return jnp.broadcast_to(self._checks.int32(name, x, segments is not None and segments == 0), shape)

    def pair(self, name: str, given: Any, segments: Any, is_causal: bool) -> tuple[Any, Any]:
        """Checks a per-token argument of each side. One that is missing is the other's at the same places."""
        rows, cols = (
            None if x is None else self._integers(prefix + name, x, shape, ids)
            for prefix, x, shape, ids in zip(("", "kv_"), given, self._shapes, segments, strict=True)
        )
        require(
            self.kv_indices is None or (rows is None) == (cols is None),
            f"beside kv_indices, pass both {name} and kv_{name}, or neither",
        )
        length, kv_length = self._length, self._kv_length
        if rows is None and cols is not None:
            advice = f"pass {name} beside kv_{name}"
            require(length == kv_length or (length < kv_length and (is_causal or self._has_offset)), advice)
            rows = self._slice(cols, 1, length, f"{advice}: at this offset not every query is among the keys")
        elif cols is None and rows is not None and length == kv_length:
            advice = f"pass kv_{name} beside {name}: at this offset the keys are not the queries"
            cols = self._slice(rows, -1, length, advice)
        return rows, cols

    def _slice(self, x: Array, sign: int, length: int, message: str) -> Array:
        """The `length` columns of `x` that start at the shift, or at its negative."""
        firsts = sign * self._known_shifts
        room = x.shape[1] - length
        self._checks.require(
            (firsts >= 0) & (firsts <= (jnp.int32(room) if jax.export.is_symbolic_dim(room) else room)),
            message,
        )
        if length == x.shape[1]:
            return x
        if self.shift is not None:
            return x[:, self.shift : self.shift + length]
        indices = self.shifts[:, None] + jnp.arange(length, dtype=jnp.int32)[None]
        return jnp.take_along_axis(x, indices, axis=1)


def _places(positions: Array | None, segments: Array | None, start: Array, length: int) -> Places:
    if positions is None:
        return Places(start[:, None] + jnp.arange(length, dtype=jnp.int32)[None], segments)
    return Places(positions if segments is None else jnp.where(segments != 0, positions, 0), segments)


def document_positions(
    segments: Int[Array, "B T"],
    kv_segments: Int[Array, "B S"] | None = None,
    offset: Int[Array, "B"] | None = None,
) -> Int[Array, "B T"]:
    """How many places each token stands after the first key of its segment. Padding gets 0.

    The first token stands at `offset` among the keys. By default the tokens are the keys.

    >>> document_positions(jnp.array([[0, 7, 7, 7, 2, 2, 0]])).tolist()
    [[0, 0, 1, 2, 0, 1, 0]]
    """
    kv_segments = segments if kv_segments is None else kv_segments
    places = jax.lax.broadcasted_iota(jnp.int32, segments.shape, 1)
    if offset is not None:
        places += offset[:, None]
    if segments.shape[1] == 1:  # a step of decoding, which a sort would slow down
        starts = jnp.argmax(kv_segments == segments, axis=1, keepdims=True)
    else:
        search = _first_places
        if explicit_axes := jax.sharding.get_abstract_mesh().explicit_axes:  # over which JAX will not sort
            search = jax.sharding.auto_axes(
                search, axes=explicit_axes, out_sharding=jax.typeof(segments).sharding.spec
            )
        starts = search(segments, kv_segments)
    return jnp.where(segments != 0, jnp.maximum(places - starts.astype(jnp.int32), 0), 0)


def _first_places(values: Int[Array, "B T"], among: Int[Array, "B S"]) -> Int[Array, "B T"]:
    """Where each value first stands in its row of `among`. One that is not there gets any place."""
    order = jnp.argsort(among, axis=1, stable=True)
    ranks = ranks_among(jnp.take_along_axis(among, order, axis=1), values)
    return jnp.take_along_axis(order, ranks, axis=1, mode="clip")


def ranks_among(ascending: Int[Array, "B S"], values: Int[Array, "B T"]) -> Int[Array, "B T"]:
    """How many entries of its row of `ascending` are below each value."""
    if jax.export.is_symbolic_dim(ascending.shape[1]):  # which `jnp.searchsorted` does not take
        return (ascending[:, None] < values[:, :, None]).sum(axis=2, dtype=jnp.int32)
    return jax.vmap(jnp.searchsorted)(ascending, values)


def known(x: Any) -> np.ndarray | None:
    """The values in 64 bits, if this process can see them now."""
    for leaf in jax.tree.leaves(x):
        if isinstance(leaf, jax.core.Tracer) or not getattr(leaf, "is_fully_addressable", True):
            return None
    return np.asarray(x).astype(np.int64)


def _same_bits(segments: Any) -> Any:
    """Segments are only told apart, so all 32 bits of an unsigned one can be used."""
    return segments.astype(np.int32) if getattr(segments, "dtype", None) == np.uint32 else segments
