"""The pipeline for Hopper, on wgmma and TMA.

A thread block has three warpgroups. Two are workers. The third is the loader, which keeps their shared memory
filled with blocks of the other side's tokens.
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
from pe_jax.kernels.gpu.common.pipeline import OWN, Launch, Place, Ref, Tiling, Worker, map_refs, matrices

plgpu = compat.mosaic_gpu()

WORKERS = 2

# Registers for each thread. The three warpgroups have 504 between them.
_WORKER_REGISTERS, _LOADER_REGISTERS = 240, 24
_MAX_STAGES = 4
_RESERVED_BYTES = 4096  # of shared memory, for barriers, alignment and Mosaic's own use


@dataclasses.dataclass(frozen=True)
class Pipeline:
    interpret: bool
    block: int = OWN * WORKERS

    def tiling(self, key_width: int, value_width: int, is_bare: bool, is_capped: bool) -> Tiling:
        def backward(summed_width: int) -> int:  # two tiles, beside the gradients that are being summed
            return 128 if is_bare and summed_width <= 128 else 64

        both = key_width + value_width
        apart = both > (192 if is_capped else 256)
        return Tiling(128 if key_width <= 128 else 64, backward(key_width), backward(both), apart)

    def run(self, launch: Launch) -> dict[str, PyTree]:
        # A matrix leaves through the shared memory of the resident one of the same name, if there is one.
        own = matrices(launch.arrays.resident | launch.results)
        room = cards.shared_memory(cards.HOPPER) - _RESERVED_BYTES - self.block * _token_bytes(own)
        stages = min(room // (launch.streamed * _token_bytes(launch.arrays.channels)), _MAX_STAGES)
        assert stages >= 2, "the workers are a block apart, so with one stage they would wait for each other"
        is_limited = self.interpret and not compat.INTERPRETS_ALL_OF_WGMMA

        def thread_block(place: Place, shared: _Shared) -> None:
            index = lax.axis_index("warpgroup")
            group = _Warpgroup(launch, place, shared, stages, index, is_limited)
            pl.when(index == WORKERS)(group.load)
            pl.when(index < WORKERS)(lambda: group.work(place.block * self.block + index * OWN))

        shared = _Shared(
            buffers={name: _buffer(x, WORKERS, OWN) for name, x in own.items()},
            loaded=plgpu.Barrier(num_arrivals=len(matrices(launch.arrays.resident)), num_barriers=WORKERS),
            turns=plgpu.Barrier(num_barriers=WORKERS),
            queues={name: _queue(x, stages, launch.streamed) for name, x in launch.arrays.channels.items()},
        )
        threads: dict[str, Any] = {"num_threads": WORKERS + 1, "thread_name": "warpgroup"}
        return pipeline.on_grid(thread_block, launch, shared, self.interpret, **threads)


class _Queue(NamedTuple):
    """A channel's ring of buffers, with a barrier that says that each is full and one that it is free."""

    buffers: PyTree
    full: Ref
    free: Ref


class _Shared(NamedTuple):
    """A thread block's shared memory. All but the queues have one part for each worker."""

    buffers: dict[str, Ref]  # the resident matrices, and then the results
    loaded: Ref
    turns: Ref
    queues: dict[str, _Queue]


@dataclasses.dataclass(frozen=True)
class _Step:
    """From `accumulate` to its next `multiply` a worker has the tensor cores, while the other exponentiates."""

    number: Int[Array, ""]
    slot: Int[Array, ""]
    queues: dict[str, _Queue]
    own: dict[str, Ref]  # the resident matrices
    own_turn: Ref
    other_turn: Ref
    is_limited: bool

    def receive(self, channel: str) -> PyTree:
        queue = self.queues[channel]
        plgpu.barrier_wait(queue.full.at[self.slot])
        return map_refs(lambda ref: ref.at[self.slot], queue.buffers)

    def release(self, channel: str) -> None:
        queue = self.queues[channel]
        buffers = jax.tree.leaves(queue.buffers, is_leaf=pipeline.is_ref)
        if self.is_limited or any(buffer.ndim == 2 for buffer in buffers):
            plgpu.commit_smem()  # vectors are read by plain loads, which a barrier does not order with TMA
        plgpu.barrier_arrive(queue.free.at[self.slot])

    def multiply(self, *pairs: tuple[str, Ref]) -> list[Array]:
        def issue(*accumulators: Ref) -> list[Array]:
            for accumulator, (name, streamed) in zip(accumulators, pairs, strict=True):
                plgpu.wgmma(accumulator, self.own[name], streamed.transpose((1, 0)))
            plgpu.barrier_arrive(self.other_turn)
            return [accumulator[...] for accumulator in accumulators]

        return pl.run_scoped(
            issue, *(plgpu.ACC((OWN, streamed.shape[0]), jnp.float32) for _, streamed in pairs)
        )

    def accumulate(self, *triples: tuple[Array, Array, Ref]) -> list[Array]:
        totals, refs = [total for total, _, _ in triples], [streamed for _, _, streamed in triples]
        tiles = [tile.astype(streamed.dtype) for _, tile, streamed in triples]
        totals, tiles = lax.optimization_barrier((totals, tiles))  # or their arithmetic sinks into the turn
        plgpu.barrier_wait(self.own_turn)
        if self.is_limited:
            dot = functools.partial(jnp.dot, preferred_element_type=jnp.float32)
            return [total + dot(tile, ref[...]) for total, tile, ref in zip(totals, tiles, refs, strict=True)]

        def issue(accumulators: list[Ref]) -> None:
            for operands in zip(accumulators, tiles, refs, strict=True):
                plgpu.wgmma(*operands)

        return pl.run_state(issue)([plgpu.ACC.init(total) for total in totals])


@dataclasses.dataclass(frozen=True)
class _Warpgroup:
    launch: Launch
    place: Place
    shared: _Shared
    stages: int
    index: Array
    is_limited: bool  # in an interpreter that lacks wgmma from registers, and wants every barrier waited for

    def load(self) -> None:
        """The loader's whole job."""
        plgpu.set_max_registers(_LOADER_REGISTERS, action="decrease")
        (start, stop, *_), streamed = self.place.span, self.launch.streamed

        def fill(queue: _Queue, sources: PyTree, number: Array) -> None:
            slot = self._slot(number)
            pl.when(number - start >= self.stages)(lambda: plgpu.barrier_wait(queue.free.at[slot]))

            def copy(source: Ref, buffer: Ref) -> None:
                source = self._tokens(source, number * streamed, streamed)
                plgpu.copy_gmem_to_smem(source, buffer.at[slot], queue.full.at[slot])

            map_refs(copy, sources, queue.buffers)

        @pl.loop(start, stop)
        def load_block(number: Array) -> None:
            for channel, queue in self.shared.queues.items():
                fill(queue, self.place.arrays.channels[channel], number)

        def drain(number: Array) -> None:
            for queue in self.shared.queues.values():
                plgpu.barrier_wait(queue.free.at[self._slot(number)])

        if self.is_limited:
            pl.loop(jnp.maximum(start, stop - self.stages), stop)(drain)

    def work(self, first: Array) -> None:
        """A worker's whole job."""
        plgpu.set_max_registers(_WORKER_REGISTERS, action="increase")
        place, loaded = self.place, self.shared.loaded.at[self.index]
        buffers = {name: buffer.at[self.index] for name, buffer in self.shared.buffers.items()}
        own = functools.partial(self._tokens, first=first, count=OWN)

        def store(name: str, ref: Ref, value: Array) -> None:
            if name in buffers:
                buffers[name][...] = value.astype(ref.dtype)
                plgpu.commit_smem()
                plgpu.copy_smem_to_gmem(buffers[name], own(ref))
            else:
                own(ref)[...] = value

        for name, ref in matrices(place.arrays.resident).items():
            plgpu.copy_gmem_to_smem(own(ref), buffers[name], loaded)
        vectors = {name: refs for name, refs in place.arrays.resident.items() if name not in buffers}
        vectors = map_refs(lambda ref: pipeline.own_vector(own(ref)), vectors)
        plgpu.barrier_wait(loaded)

        whole = place.arrays.whole | place.extras
        values = self.launch.body(
            Worker(place.batch, place.head, first, place.span, vectors, whole, self._loop)
        )
        for name, refs in place.results.items():
            map_refs(functools.partial(store, name), refs, values[name])
        plgpu.wait_smem_to_gmem(0)

    def _loop(self, visit: Callable[[pipeline.Step, Any], Any], carry: Any) -> Any:
        buffers, _, turns, queues = self.shared
        own_turn, other_turn = turns.at[self.index], turns.at[1 - self.index]

        def advance(number: Array, carry: Any) -> Any:
            # The sign bit is 0, but the compiler cannot tell. Otherwise it would compute every wgmma's
            # address before the loop, and run out of registers to keep them in.
            own = {name: buffer.at[self.index + (number >> 31)] for name, buffer in buffers.items()}
            step = _Step(number, self._slot(number), queues, own, own_turn, other_turn, self.is_limited)
            return visit(step, carry)

        pl.when(self.index == 1)(lambda: plgpu.barrier_wait(own_turn))
        carry = lax.fori_loop(self.place.span.start, self.place.span.stop, advance, carry)
        pl.when(self.index == 0)(lambda: plgpu.barrier_arrive(other_turn))
        return carry

    def _slot(self, number: Array) -> Array:
        return lax.rem(number, jnp.int32(self.stages))

    def _tokens(self, ref: Ref, first: Array, count: int) -> Ref:
        """Some of this head's tokens in global memory."""
        is_matrix, batch, tokens = ref.ndim == 4, self.place.batch, pl.ds(first, count)
        head = lax.div(self.place.head, jnp.int32(self.launch.heads // ref.shape[2 if is_matrix else 1]))
        return ref.at[batch, tokens, head] if is_matrix else ref.at[batch, head, tokens]


def _token_bytes(tree: PyTree) -> int:
    return sum(x.dtype.itemsize * math.prod(x.shape[3:]) for x in jax.tree.leaves(tree))


def _buffer(x: Array, count: int, tokens: int) -> Any:
    if x.ndim == 3:
        return plgpu.SMEM((count, tokens), x.dtype)
    return pipeline.swizzled(count, tokens, x.shape[3], dtype=x.dtype)


def _queue(channel: PyTree, stages: int, tokens: int) -> _Queue:
    return _Queue(
        buffers=jax.tree.map(lambda x: _buffer(x, stages, tokens), channel),
        full=plgpu.Barrier(num_arrivals=len(jax.tree.leaves(channel)), num_barriers=stages),
        free=plgpu.Barrier(num_arrivals=WORKERS, num_barriers=stages),
    )
