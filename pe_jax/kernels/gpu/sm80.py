"""The pipeline on `mma.sync`, for every card from Ampere on that is not Hopper.

A thread block is one worker, which copies the next streamed block while it works on this one. It takes no more
shared memory than the smallest card allows, so a larger card runs two thread blocks on each core.

With cp.async, every barrier is placed here, and the tests' PTX simulator checks that they are enough. It has no
TMA, so with TMA Mosaic also adds its own barriers around each copy and store.
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jaxtyping import Array, Int, PyTree

from pe_jax.kernels import compat
from pe_jax.kernels.gpu import cards
from pe_jax.kernels.gpu.common import pipeline
from pe_jax.kernels.gpu.common.pipeline import (
    OWN,
    PADDING,
    TILE,
    Launch,
    Place,
    Ref,
    Tiling,
    Worker,
    map_refs,
    matrices,
)

plgpu = compat.mosaic_gpu()

_STAGES = 2
_ROOM = cards.shared_memory(cards.ADA) - 1024  # the rest is for barriers and alignment
_HELD_WIDTH = 64  # a lone resident matrix that is no wider stays in registers; others are reloaded


@dataclasses.dataclass(frozen=True)
class Pipeline:
    interpret: bool
    has_tma: bool  # Mosaic copies only by cp.async before Hopper, and only by TMA from Hopper on
    block: int = OWN

    def tiling(self, key_width: int, value_width: int, is_bare: bool, is_capped: bool) -> Tiling:
        both = key_width + value_width
        by_rows = 64 if is_bare and both <= 128 else 32 if both <= 320 else 16
        by_cols, apart = min(by_rows, 32), both > 256
        if both == 256 and not is_bare:  # 16 tokens can be copied only at widths that are multiples of 128
            by_cols, apart = (16, False) if key_width == 128 else (32, True)
        return Tiling(64 if both <= 256 else 32, by_rows, by_cols, apart)

    def run(self, launch: Launch) -> dict[str, PyTree]:
        # cp.async cannot pick a head from between the tokens and the width, so those two become one axis.
        (resident, channels, whole), results = launch.arrays, launch.results
        resident, channels, results = jax.tree.map(_merge_heads, (resident, channels, results))
        merged = dataclasses.replace(
            launch, arrays=pipeline.Arrays(resident, channels, whole), results=results
        )

        def thread_block(place: Place, shared: _Shared) -> None:
            _ThreadBlock(self.interpret, self.has_tma, launch, place, shared).work()

        shared = self._shared(launch)
        found = pipeline.on_grid(thread_block, merged, shared, self.interpret, auto_barriers=self.has_tma)
        return found | {name: found[name].reshape(x.shape) for name, x in matrices(launch.results).items()}

    def _shared(self, launch: Launch) -> "_Shared":
        def buffer(x: Array) -> Any:
            if x.ndim == 3:  # a copy moves at least one number for each thread
                return plgpu.SMEM((_STAGES, PADDING), x.dtype)
            return pipeline.swizzled(_STAGES, launch.streamed, x.shape[3], dtype=x.dtype)

        own = {
            name: pipeline.swizzled(OWN, x.shape[3], dtype=x.dtype)
            for name, x in matrices(launch.arrays.resident).items()
        }
        ring = [buffer(x) for x in jax.tree.leaves(launch.arrays.channels)]
        if sum(math.prod(x.shape) * x.dtype.itemsize for x in [*own.values(), *ring]) > _ROOM:
            ring = [x if len(x.shape) == 3 else None for x in ring]
        if not self.has_tma:
            return _Shared(own, ring, None, None)
        copies = sum(x is not None for x in ring)
        arrived = plgpu.Barrier(num_arrivals=copies, num_barriers=_STAGES)
        return _Shared(own, ring, plgpu.Barrier(num_arrivals=len(own)), arrived)


class _Shared(NamedTuple):
    own: dict[str, Ref]  # the resident matrices
    ring: list[Ref | None]  # for each streamed array. A vector for which there is no room is read in place.
    loaded: Ref | None  # TMA's barriers, for those two
    arrived: Ref | None


@dataclasses.dataclass(frozen=True)
class _Step:
    """The whole block has arrived before the step begins, and is kept until it ends."""

    number: Int[Array, ""]
    channels: dict[str, PyTree]
    own: Callable[[str, slice], Array]  # some columns of a resident matrix, as a left operand
    interpret: bool

    def receive(self, channel: str) -> PyTree:
        return self.channels[channel]

    def release(self, channel: str) -> None:
        pass

    def multiply(self, *pairs: tuple[str, Ref]) -> list[Array]:
        def product(name: str, streamed: Ref) -> Array:
            total = plgpu.layout_cast(jnp.zeros((OWN, streamed.shape[0]), jnp.float32), TILE)
            for part in _parts(streamed):
                total = self._mma(total, self.own(name, part), streamed.at[:, part].transpose((1, 0)))
            return total

        return [product(*pair) for pair in pairs]

    def accumulate(self, *triples: tuple[Array, Array, Ref]) -> list[Array]:
        def add(total: Array, tile: Array, streamed: Ref) -> Array:
            left = tile.astype(streamed.dtype)
            left = left if self.interpret else compat.as_left_operand(left)
            return jnp.concatenate(
                [self._mma(total[:, x], left, streamed.at[:, x]) for x in _parts(streamed)], axis=1
            )

        return [add(*triple) for triple in triples]

    def _mma(self, total: Array, left: Array, ref: Ref) -> Array:
        right = plgpu.load(ref, layout=plgpu.Layout.MMA_RHS(ref.dtype))
        if self.interpret:  # which has no rule for `mma`
            return total + jnp.dot(left, right, preferred_element_type=jnp.float32)
        return plgpu.mma(total, left, right)


@dataclasses.dataclass(frozen=True)
class _ThreadBlock:
    interpret: bool
    has_tma: bool
    launch: Launch  # with the arrays' own shapes; in `place`, their heads are merged
    place: Place
    shared: _Shared

    def work(self) -> None:
        launch, place, first = self.launch, self.place, self.place.block * OWN
        own = functools.partial(self._tokens, first=first, count=OWN)
        resident = map_refs(own, place.arrays.resident, launch.arrays.resident)
        for name, buffer in self.shared.own.items():
            _copy(resident.pop(name), buffer, self.shared.loaded)
        vectors = map_refs(pipeline.own_vector, resident)

        whole = place.arrays.whole | place.extras
        values = launch.body(Worker(place.batch, place.head, first, place.span, vectors, whole, self._loop))
        targets = map_refs(own, place.results, launch.results)
        if not self.has_tma:
            self._store_matrices([(targets.pop(name), values.pop(name)) for name in matrices(launch.results)])
        map_refs(compat.store, targets, values)

    def _store_matrices(self, results: list[tuple[Ref, Array]]) -> None:
        """Writes each value to its place in global memory, through the resident matrices' buffers.

        Straight from a product's registers, a store would fill only half of each 32-byte sector. That is left to
        the columns that find no buffer, which happens only where values are wider than keys.
        """
        buffers = [buffer.at[:, part] for buffer in self.shared.own.values() for part in _parts(buffer)]
        pieces = [(ref.at[:, part], value[:, part]) for ref, value in results for part in _parts(value)]
        for buffer, (_, value) in zip(buffers, pieces, strict=False):
            _overwrite(buffer, value.astype(buffer.dtype))
        _wait(None)
        for buffer, (target, _) in zip(buffers, pieces, strict=False):
            by_rows = plgpu.Layout.SMEM_GMEM_COPY(buffer.shape, buffer.dtype, swizzle=pipeline.SWIZZLE)
            compat.store(target, plgpu.load(buffer, layout=by_rows))
        for target, value in pieces[len(buffers) :]:
            compat.store(target, value)

    def _loop(self, visit: Callable[[pipeline.Step, Any], Any], carry: Any) -> Any:
        (own, _, loaded, _), (start, stop, *_) = self.shared, self.place.span
        pl.when(start < stop)(lambda: self._fetch(start))
        _wait(loaded)

        def left(name: str, part: slice) -> Array:
            return plgpu.load(own[name].at[:, part], layout=plgpu.Layout.MMA_LHS(own[name].dtype))

        is_light = len(own) == 1 and all(x.shape[1] <= _HELD_WIDTH for x in own.values())
        held = {(name, x.start): left(name, x) for name in own for x in _parts(own[name])} if is_light else {}
        # With no step to wait in, those reads could overlap the results' writes.
        if held and not self.has_tma:
            pl.when(start >= stop)(lambda: _wait(None))

        def advance(number: Array, carry: Any) -> Any:
            if self.has_tma:
                _wait(self._barrier(number))
            pl.when(number + 1 < stop)(lambda: self._fetch(number + 1))
            operand = (lambda name, part: held[name, part.start]) if held else left
            carry = visit(_Step(number, self._block(number), operand, self.interpret), carry)
            if not self.has_tma:  # the wait before the loop covered the first block, and this covers the next
                _wait(None)
            return carry

        return lax.fori_loop(start, stop, advance, carry)

    def _fetch(self, number: Array) -> None:
        first = number * self.launch.streamed
        for ref, x, buffer in self._streams():
            if buffer is not None:
                source = self._tokens(ref, x, first if x.ndim == 4 else first & -PADDING, buffer.shape[1])
                _copy(source, buffer.at[number & 1], self._barrier(number))

    def _block(self, number: Array) -> dict[str, PyTree]:
        first, count = number * self.launch.streamed, self.launch.streamed

        def view(ref: Ref, x: Array, buffer: Ref | None) -> Ref:
            if buffer is None:
                return self._tokens(ref, x, first, count)
            return (
                buffer.at[number & 1]
                if x.ndim == 4
                else buffer.at[number & 1, pl.ds(first & PADDING - 1, count)]
            )

        views = [view(*stream) for stream in self._streams()]
        return jax.tree.unflatten(jax.tree.structure(self.launch.arrays.channels), views)

    def _streams(self) -> list[tuple[Ref, Array, Ref | None]]:
        refs = jax.tree.leaves(self.place.arrays.channels, is_leaf=pipeline.is_ref)
        return list(zip(refs, jax.tree.leaves(self.launch.arrays.channels), self.shared.ring, strict=True))

    def _barrier(self, number: Array) -> Ref | None:
        return None if self.shared.arrived is None else self.shared.arrived.at[number & 1]

    def _tokens(self, ref: Ref, x: Array, first: Array, count: int) -> Ref:
        """Some of this head's tokens in global memory, from the reference of an array like `x`."""
        is_matrix, batch, tokens = x.ndim == 4, self.place.batch, pl.ds(first, count)
        head = lax.div(self.place.head, jnp.int32(self.launch.heads // x.shape[2 if is_matrix else 1]))
        if is_matrix:
            return ref.at[batch, tokens, pl.ds(head * x.shape[3], x.shape[3])]
        return ref.at[batch, head, tokens]


def _parts(matrix: Ref) -> list[slice]:
    """Its columns, 64 at a time. With a whole operand loaded at once, the widest kernels spill."""
    return [slice(first, first + 64) for first in range(0, matrix.shape[1], 64)]


def _merge_heads(x: Any) -> Any:
    if x.ndim != 4:
        return x
    shape = (*x.shape[:2], x.shape[2] * x.shape[3])
    return jax.ShapeDtypeStruct(shape, x.dtype) if isinstance(x, jax.ShapeDtypeStruct) else x.reshape(shape)


def _copy(source: Ref, buffer: Ref, barrier: Ref | None) -> None:
    plgpu.copy_gmem_to_smem(source, buffer, barrier, oob_mode=plgpu.OOBFillMode.PROMISE_IN_BOUNDS)


def _overwrite(buffer: Ref, tile: Array) -> None:
    """`buffer[...] = tile`, without the read of the old contents that Pallas leaves in the PTX."""

    @plgpu.inline_mgpu(arg_types=(plgpu.RefType(pipeline.SWIZZLED), TILE))
    def store(_: Any, buffer: Ref, tile: Any) -> None:
        tile.store_tiled(buffer, swizzle=pipeline.SWIZZLE)

    store(buffer, tile)


def _wait(barrier: Ref | None) -> None:
    """Waits for the copies, and for the other warps, so that none still reads the buffer that is filled next."""
    if barrier is None:
        plgpu.wait_gmem_to_smem(0)
    else:
        plgpu.barrier_wait(barrier)
        plgpu.commit_smem()
