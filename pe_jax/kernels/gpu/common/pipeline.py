"""What a kernel asks of a card: one side of attention stays put, and the other streams past it.

A worker is one warpgroup, which owns 64 tokens of one head. `sm80` and `sm90` each give a `Pipeline`.

Arrays come in two forms: matrices of [B, T, heads, width], and vectors of [B, heads, T]. Either may have
fewer heads than the grid, and is then shared by consecutive ones.
"""

import dataclasses
import threading
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Int, PyTree

from pe_jax.kernels import compat, masks

plgpu = compat.mosaic_gpu()

OWN = 64  # a worker's tokens: 16 for each of its warps
PADDING = 128  # lengths are multiples of this, and so of every block
SWIZZLE = 128  # the bytes of a row in shared memory that are permuted among themselves

COMPILER_PARAMS = plgpu.CompilerParams(approx_math=True, lowering_semantics=plgpu.LoweringSemantics.Lane)
TILE = plgpu.Layout.WGMMA  # the layout of a product in registers, from wgmma and from mma.sync alike
SWIZZLED = plgpu.TilingTransform((8, 64)), plgpu.SwizzleTransform(SWIZZLE)  # a matrix in shared memory
Ref = Any

_INTERPRETER = threading.Lock()  # its simulated memory is global


class Arrays(NamedTuple):
    """A kernel's inputs, by the way that they reach the workers."""

    resident: dict[str, PyTree]  # the workers' own tokens: matrices in shared memory, vectors in registers
    channels: dict[str, PyTree]  # the other side's tokens; each channel is received and released on its own
    whole: dict[str, PyTree]  # left in global memory


class Step(Protocol):
    """One streamed block, as a worker sees it. It calls `multiply` once, and then `accumulate` once."""

    @property
    def number(self) -> Int[Array, ""]:
        """Of the block, from 0."""

    def receive(self, channel: str) -> PyTree:
        """Waits for a channel's part of the block, and gives its references."""

    def release(self, channel: str) -> None:
        """Allows what `receive` gave to be overwritten."""

    def multiply(self, *pairs: tuple[str, Ref]) -> list[Array]:
        """own @ streamed.T for each pair of a resident matrix, by name, and a received one."""

    def accumulate(self, *triples: tuple[Array, Array, Ref]) -> list[Array]:
        """total + tile @ streamed for each triple, with the first two in registers."""


class Span(NamedTuple):
    """The streamed blocks that a thread block visits, and those among them that need no mask."""

    start: Array
    stop: Array
    clear_start: Array
    clear_stop: Array


@dataclasses.dataclass(frozen=True)
class Worker:
    """What a kernel's body is given."""

    batch: Int[Array, ""]
    head: Int[Array, ""]
    first: Int[Array, ""]  # the index of its first token
    span: Span
    vectors: dict[str, PyTree]  # the resident ones
    whole: dict[str, PyTree]
    loop: Callable[[Callable[[Step, Any], Any], Any], Any]  # folds a function over the streamed blocks


@dataclasses.dataclass(frozen=True)
class Launch:
    """One kernel, ready to run."""

    name: str  # in profiles and compiler dumps
    body: Callable[[Worker], dict[str, PyTree]]  # gives its tokens' part of `results`, in registers
    arrays: Arrays
    spans: Int[Array, "B own 4"]  # from `schedule`
    results: dict[str, PyTree]  # their shapes
    extras: dict[str, PyTree]  # the shapes of outputs that `body` writes itself, through `Worker.whole`
    heads: int  # of the queries
    streamed: int  # the tokens in a streamed block
    last_first: bool  # starts with the last tokens, so that under a causal mask the shortest jobs come last


class Tiling(NamedTuple):
    """The tokens in a streamed block of each kernel: as many as its registers allow."""

    forward: int
    by_rows: int
    by_cols: int
    apart: bool  # whether the gradients of the keys and of the values take a kernel each


class Pipeline(Protocol):
    """One kind of card's way to move blocks and to multiply them."""

    @property
    def block(self) -> int:
        """The tokens that a thread block owns."""

    def tiling(self, key_width: int, value_width: int, is_bare: bool, is_capped: bool) -> Tiling:
        """`is_bare`: nothing acts on the tiles but a mask. `is_capped`: a soft cap does."""

    def run(self, launch: Launch) -> dict[str, PyTree]:
        """The results and the extras."""


class Place(NamedTuple):
    """Where a thread block stands in the grid, with the references of a `Launch`'s arrays."""

    batch: Array
    head: Array
    block: Array
    span: Span
    arrays: Arrays
    results: dict[str, PyTree]
    extras: dict[str, PyTree]


def schedule(
    some: Bool[Array, "B own streamed"], every: Bool[Array, "B own streamed"]
) -> Int[Array, "B own 4"]:
    """Each thread block's `Span`."""
    clear_start = jnp.argmax(every, axis=-1)
    begun = lax.broadcasted_iota(jnp.int32, every.shape, 2) >= clear_start[..., None]
    ends = jnp.pad(begun & ~every, [(0, 0), (0, 0), (0, 1)], constant_values=True)
    return jnp.stack([*masks.spans(some), clear_start, jnp.argmax(ends, axis=-1)], axis=-1, dtype=jnp.int32)


def on_grid(
    thread_block: Callable[[Place, Any], None],
    launch: Launch,
    shared: Any,
    interpret: bool,
    auto_barriers: bool = True,
    **threads: Any,
) -> dict[str, PyTree]:
    """Runs `thread_block` everywhere, with the shared memory that `shared` describes.

    The interpreter runs it on the CPU, and raises on a data race. With `auto_barriers`, Mosaic makes the warps
    wait for each other before every copy, and before and after every store.
    """
    batch_size, blocks, _ = launch.spans.shape
    inputs, in_tree = jax.tree.flatten((launch.spans, launch.arrays))
    outputs, out_tree = jax.tree.flatten((launch.results, launch.extras))

    def kernel(*refs: Ref) -> None:
        spans, arrays = jax.tree.unflatten(in_tree, refs[: len(inputs)])
        results, extras = jax.tree.unflatten(out_tree, refs[len(inputs) : -1])
        batch, head, block = map(lax.axis_index, ("batch", "head", "block"))
        block = blocks - 1 - block if launch.last_first else block
        span = Span(*(spans[batch, block, i] for i in range(4)))
        thread_block(Place(batch, head, block, span, arrays, results, extras), refs[-1])

    call = plgpu.kernel(
        kernel,
        out_type=outputs,
        scratch_types=[shared],
        # The last varies fastest, so one head's blocks share the L2 cache.
        grid=(batch_size, launch.heads, blocks),
        grid_names=("batch", "head", "block"),
        kernel_name=launch.name,
        compiler_params=dataclasses.replace(COMPILER_PARAMS, unsafe_no_auto_barriers=not auto_barriers),
        interpret=plgpu.InterpretGPUParams(detect_races=True) if interpret else None,
        **threads,
    )
    results, extras = jax.tree.unflatten(
        out_tree, _isolated(call, outputs, inputs) if interpret else call(*inputs)
    )
    return results | extras


def swizzled(*shape: int, dtype: Any) -> Any:
    """Shared memory for matrices, laid out so that the tensor cores' reads do not collide."""
    return plgpu.SMEM(shape, dtype, transforms=SWIZZLED)


def own_vector(ref: Ref) -> Array:
    """One value for each of a worker's tokens, from global memory."""
    return plgpu.load(ref, layout=TILE.reduce(1), optimized=False)


def matrices(named: dict[str, PyTree]) -> dict[str, Any]:
    return {name: x for name, x in named.items() if getattr(x, "ndim", None) == 4}


def map_refs(function: Callable[..., Any], refs: PyTree, *rest: PyTree) -> PyTree:
    """`jax.tree.map` that keeps a tiled or sliced reference, which is a pytree, in one piece."""
    return jax.tree.map(function, refs, *rest, is_leaf=is_ref)


def is_ref(x: Any) -> bool:
    return hasattr(x, "at")


def _isolated(call: Callable[..., Any], outputs: list, inputs: list[Array]) -> Any:
    """Runs the interpreter as a program of its own: `jax.checkpoint` and meshes reject its ordered effects."""
    program = jax.jit(call)

    def run(*inputs: Array) -> list[np.ndarray]:
        with _INTERPRETER:
            return [np.asarray(x) for x in program(*inputs)]

    return jax.pure_callback(run, outputs, *inputs, vmap_method="sequential")
