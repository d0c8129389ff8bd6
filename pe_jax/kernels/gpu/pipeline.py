"""What the kernels share: one side of attention stays put, and the other streams past it.

A thread block has three warpgroups. Two are workers, and each owns 64 tokens of one head. The third is the
loader, which keeps their shared memory filled with blocks of the other side's tokens by TMA.

Arrays come in two forms: matrices of [B, T, heads, width], and vectors of [B, heads, T]. Either may have
fewer heads than the grid, and is then shared by consecutive ones.
"""

import dataclasses
import functools
import math
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jaxtyping import Array, Bool, Int, PyTree

from pe_jax.kernels import compat, masks
from pe_jax.kernels.gpu import cards

plgpu = compat.mosaic_gpu()

OWN = 64  # a worker's tokens: the height of one wgmma
WORKERS = 2
BLOCK = OWN * WORKERS

# Registers for each thread. The three warpgroups have 504 between them.
_WORKER_REGISTERS, _LOADER_REGISTERS = 240, 24
_MAX_STAGES = 4
_RESERVED_BYTES = 4096  # of shared memory, for barriers, alignment and Mosaic's own use

_INTERPRETER = threading.Lock()  # its simulated memory is global

COMPILER_PARAMS = plgpu.CompilerParams(approx_math=True, lowering_semantics=plgpu.LoweringSemantics.Lane)
TILE = plgpu.Layout.WGMMA
Ref = Any


class Arrays(NamedTuple):
    """A kernel's inputs, by the way that they reach the workers."""

    resident: dict[str, PyTree]  # the workers' own tokens: matrices in shared memory, vectors in registers
    channels: dict[str, PyTree]  # the other side's tokens; each channel is received and released on its own
    whole: dict[str, PyTree]  # left in global memory


class Queue(NamedTuple):
    """A channel's ring of buffers, with a barrier that says that each is full and one that it is free."""

    buffers: PyTree
    full: Ref
    free: Ref


@dataclasses.dataclass(frozen=True)
class Step:
    """One streamed block, as a worker sees it.

    A worker calls `multiply` once, works on the products, and then calls `accumulate` once. Between that and
    its next `multiply` it has the tensor cores, so one worker multiplies while the other exponentiates.
    """

    first: Int[Array, ""]  # the index of the block's first token
    needs_mask: Bool[Array, ""]
    slot: Int[Array, ""]
    queues: dict[str, Queue]
    own: dict[str, Ref]  # the resident matrices
    own_turn: Ref
    other_turn: Ref

    def receive(self, channel: str) -> PyTree:
        """Waits for a channel's part of the block, and gives its references in shared memory."""
        queue = self.queues[channel]
        plgpu.barrier_wait(queue.full.at[self.slot])
        return map_refs(lambda ref: ref.at[self.slot], queue.buffers)

    def release(self, channel: str) -> None:
        """Lets the loader overwrite what `receive` gave."""
        queue = self.queues[channel]
        if any(buffer.ndim == 2 for buffer in jax.tree.leaves(queue.buffers, is_leaf=_is_ref)):
            plgpu.commit_smem()  # vectors are read by plain loads, which a barrier does not order with TMA
        plgpu.barrier_arrive(queue.free.at[self.slot])

    def multiply(self, *pairs: tuple[str, Ref]) -> list[Array]:
        """own @ streamed.T for each pair of a resident matrix, by name, and a received one."""

        def issue(*accumulators: Ref) -> list[Array]:
            for accumulator, (name, streamed) in zip(accumulators, pairs, strict=True):
                plgpu.wgmma(accumulator, self.own[name], streamed.transpose((1, 0)))
            plgpu.barrier_arrive(self.other_turn)
            return [accumulator[...] for accumulator in accumulators]

        return pl.run_scoped(
            issue, *(plgpu.ACC((OWN, streamed.shape[0]), jnp.float32) for _, streamed in pairs)
        )

    def accumulate(self, *triples: tuple[Array, Array, Ref]) -> list[Array]:
        """total + tile @ streamed for each triple, with the first two in registers."""
        totals = [total for total, _, _ in triples]
        tiles = [tile.astype(streamed.dtype) for _, tile, streamed in triples]
        totals, tiles = lax.optimization_barrier((totals, tiles))  # or their arithmetic sinks into the turn
        plgpu.barrier_wait(self.own_turn)

        def issue(accumulators: list[Ref]) -> None:
            for accumulator, tile, (_, _, streamed) in zip(accumulators, tiles, triples, strict=True):
                plgpu.wgmma(accumulator, tile, streamed)

        return pl.run_state(issue)([plgpu.ACC.init(total) for total in totals])


@dataclasses.dataclass(frozen=True)
class Worker:
    """What a kernel's body is given."""

    batch: Int[Array, ""]
    head: Int[Array, ""]
    first: Int[Array, ""]  # the index of its first token
    vectors: dict[str, PyTree]  # the resident ones
    whole: dict[str, PyTree]
    loop: Callable[[Callable[[Step, Any], Any], Any], Any]  # folds a function over the streamed blocks


def schedule(
    some: Bool[Array, "B own streamed"], every: Bool[Array, "B own streamed"]
) -> Int[Array, "B own 4"]:
    """For each thread block, the range of blocks to stream, and a range within it that needs no mask."""
    clear_start = jnp.argmax(every, axis=-1)
    begun = lax.broadcasted_iota(jnp.int32, every.shape, 2) >= clear_start[..., None]
    ends = jnp.pad(begun & ~every, [(0, 0), (0, 0), (0, 1)], constant_values=True)
    return jnp.stack([*masks.spans(some), clear_start, jnp.argmax(ends, axis=-1)], axis=-1, dtype=jnp.int32)


def launch(
    body: Callable[[Worker], dict[str, PyTree]],
    arrays: Arrays,
    ranges: Int[Array, "B own 4"],
    *,
    name: str,
    results: dict[str, PyTree],
    extras: dict[str, PyTree],
    heads: int,
    streamed: int,
    last_first: bool,
    interpret: bool,
) -> dict[str, PyTree]:
    """Runs `body` in every worker.

    Args:
        body: Gives its tokens' part of `results`, in registers.
        arrays: The inputs.
        ranges: From `schedule`.
        name: The kernel's name in profiles and compiler dumps.
        results: The shapes of what `body` returns. A matrix leaves through the shared memory of the resident
            one of the same name, if there is one.
        extras: The shapes of outputs that `body` writes itself. It finds them in `Worker.whole`.
        heads: The number of query heads.
        streamed: The tokens in a streamed block.
        last_first: Starts with the last tokens, so that under a causal mask the shortest jobs come last.
        interpret: Runs on the CPU, and raises on a data race.

    Returns:
        The results and the extras.
    """
    batch_size, blocks, _ = ranges.shape
    stages = _stages(arrays, results, streamed)
    inputs, in_tree = jax.tree.flatten((ranges, arrays))
    outputs, out_tree = jax.tree.flatten((results, extras))

    def kernel(*refs: Ref) -> None:
        ranges, arrays = jax.tree.unflatten(in_tree, refs[: len(inputs)])
        results, extras = jax.tree.unflatten(out_tree, refs[len(inputs) : -1])
        batch, head, block, index = map(lax.axis_index, ("batch", "head", "block", "warpgroup"))
        block = blocks - 1 - block if last_first else block
        limits = [ranges[batch, block, i] for i in range(4)]
        group = _Warpgroup(arrays, refs[-1], heads, streamed, stages, batch, head, index, *limits)
        pl.when(index == WORKERS)(group.load)
        pl.when(index < WORKERS)(lambda: group.work(body, block * BLOCK + index * OWN, results, extras))

    shared = _Shared(
        buffers={name: _buffer(x, WORKERS, OWN) for name, x in _matrices(arrays.resident | results).items()},
        loaded=plgpu.Barrier(num_arrivals=len(_matrices(arrays.resident)), num_barriers=WORKERS),
        turns=plgpu.Barrier(num_barriers=WORKERS),
        queues={name: _queue(channel, stages, streamed) for name, channel in arrays.channels.items()},
    )
    call = plgpu.kernel(
        kernel,
        out_type=outputs,
        scratch_types=[shared],
        grid=(batch_size, heads, blocks),  # the last varies fastest, so one head's blocks share the L2 cache
        grid_names=("batch", "head", "block"),
        num_threads=WORKERS + 1,
        thread_name="warpgroup",
        kernel_name=name,
        compiler_params=COMPILER_PARAMS,
        interpret=plgpu.InterpretGPUParams(detect_races=True) if interpret else None,
    )
    values = _isolated(call, outputs, inputs) if interpret else call(*inputs)
    results, extras = jax.tree.unflatten(out_tree, values)
    return results | extras


class _Shared(NamedTuple):
    """A thread block's shared memory. All but the queues have one part for each worker."""

    buffers: dict[str, Ref]  # the resident matrices, and then the results
    loaded: Ref
    turns: Ref
    queues: dict[str, Queue]


@dataclasses.dataclass(frozen=True)
class _Warpgroup:
    arrays: Arrays
    shared: _Shared
    heads: int
    streamed: int
    stages: int
    batch: Array
    head: Array
    index: Array
    start: Array  # this and the next three are from `schedule`
    stop: Array
    clear_start: Array
    clear_stop: Array

    def load(self) -> None:
        """The loader's whole job."""
        plgpu.set_max_registers(_LOADER_REGISTERS, action="decrease")

        def fill(queue: Queue, sources: PyTree, number: Array) -> None:
            slot = self._slot(number)
            pl.when(number - self.start >= self.stages)(lambda: plgpu.barrier_wait(queue.free.at[slot]))

            def copy(source: Ref, buffer: Ref) -> None:
                source = self._tokens(source, number * self.streamed, self.streamed)
                plgpu.copy_gmem_to_smem(source, buffer.at[slot], queue.full.at[slot])

            map_refs(copy, sources, queue.buffers)

        @pl.loop(self.start, self.stop)
        def load_block(number: Array) -> None:
            for channel, queue in self.shared.queues.items():
                fill(queue, self.arrays.channels[channel], number)

    def work(self, body: Callable[[Worker], dict], first: Array, results: dict, extras: dict) -> None:
        """A worker's whole job."""
        plgpu.set_max_registers(_WORKER_REGISTERS, action="increase")
        resident, loaded = self.arrays.resident, self.shared.loaded.at[self.index]
        buffers = {name: buffer.at[self.index] for name, buffer in self.shared.buffers.items()}
        own = functools.partial(self._tokens, first=first, count=OWN)

        def fetch(ref: Ref) -> Array:
            return plgpu.load(own(ref), layout=TILE.reduce(1), optimized=False)

        def store(name: str, ref: Ref, value: Array) -> None:
            if name in buffers:
                buffers[name][...] = value.astype(ref.dtype)
                plgpu.commit_smem()
                plgpu.copy_smem_to_gmem(buffers[name], own(ref))
            else:
                own(ref)[...] = value

        for name, ref in _matrices(resident).items():
            plgpu.copy_gmem_to_smem(own(ref), buffers[name], loaded)
        vectors = {name: map_refs(fetch, refs) for name, refs in resident.items() if name not in buffers}
        plgpu.barrier_wait(loaded)

        values = body(Worker(self.batch, self.head, first, vectors, self.arrays.whole | extras, self._loop))
        for name, refs in results.items():
            map_refs(functools.partial(store, name), refs, values[name])
        plgpu.wait_smem_to_gmem(0)

    def _loop(self, visit: Callable[[Step, Any], Any], carry: Any) -> Any:
        buffers, _, turns, queues = self.shared
        own_turn, other_turn = turns.at[self.index], turns.at[1 - self.index]

        def advance(number: Array, carry: Any) -> Any:
            needs_mask = (number < self.clear_start) | (number >= self.clear_stop)
            # The sign bit is 0, but the compiler cannot tell. Otherwise it would compute every wgmma's
            # address before the loop, and run out of registers to keep them in.
            own = {name: buffer.at[self.index + (number >> 31)] for name, buffer in buffers.items()}
            step = Step(
                number * self.streamed, needs_mask, self._slot(number), queues, own, own_turn, other_turn
            )
            return visit(step, carry)

        pl.when(self.index == 1)(lambda: plgpu.barrier_wait(own_turn))
        carry = lax.fori_loop(self.start, self.stop, advance, carry)
        pl.when(self.index == 0)(lambda: plgpu.barrier_arrive(other_turn))
        return carry

    def _slot(self, number: Array) -> Array:
        return lax.rem(number, jnp.int32(self.stages))

    def _tokens(self, ref: Ref, first: Array, count: int) -> Ref:
        """Some of this head's tokens in global memory."""
        is_matrix, tokens = ref.ndim == 4, pl.ds(first, count)
        head = lax.div(self.head, jnp.int32(self.heads // ref.shape[2 if is_matrix else 1]))
        return ref.at[self.batch, tokens, head] if is_matrix else ref.at[self.batch, head, tokens]


def map_refs(function: Callable[..., Any], refs: PyTree, *rest: PyTree) -> PyTree:
    """`jax.tree.map` that keeps a tiled or sliced reference, which is a pytree, in one piece."""
    return jax.tree.map(function, refs, *rest, is_leaf=_is_ref)


def _is_ref(x: Any) -> bool:
    return hasattr(x, "at")


def _isolated(call: Callable[..., Any], outputs: list, inputs: list[Array]) -> Any:
    """Runs the interpreter as a program of its own: `jax.checkpoint` and meshes reject its ordered effects."""
    program = jax.jit(call)

    def run(*inputs: Array) -> list[np.ndarray]:
        with _INTERPRETER:
            return [np.asarray(x) for x in program(*inputs)]

    return jax.pure_callback(run, outputs, *inputs, vmap_method="sequential")


def _stages(arrays: Arrays, results: dict[str, PyTree], streamed: int) -> int:
    """How many streamed blocks to hold in shared memory at once."""

    def token_bytes(tree: PyTree) -> int:
        return sum(x.dtype.itemsize * math.prod(x.shape[3:]) for x in jax.tree.leaves(tree))

    room = cards.SHARED_MEMORY - _RESERVED_BYTES - BLOCK * token_bytes(_matrices(arrays.resident | results))
    fit = room // (streamed * token_bytes(arrays.channels))
    assert fit >= 2, "the workers are a block apart, so with one stage they would wait for each other"
    return min(fit, _MAX_STAGES)


def _buffer(x: Array, count: int, tokens: int) -> Any:
    if x.ndim == 3:
        return plgpu.SMEM((count, tokens), x.dtype)
    for_wgmma = (plgpu.TilingTransform((8, 64)), plgpu.SwizzleTransform(128))
    return plgpu.SMEM((count, tokens, x.shape[3]), x.dtype, transforms=for_wgmma)


def _queue(channel: PyTree, stages: int, tokens: int) -> Queue:
    return Queue(
        buffers=jax.tree.map(lambda x: _buffer(x, stages, tokens), channel),
        full=plgpu.Barrier(num_arrivals=len(jax.tree.leaves(channel)), num_barriers=stages),
        free=plgpu.Barrier(num_arrivals=WORKERS, num_barriers=stages),
    )


def _matrices(named: dict[str, PyTree]) -> dict[str, Any]:
    return {name: x for name, x in named.items() if getattr(x, "ndim", None) == 4}
