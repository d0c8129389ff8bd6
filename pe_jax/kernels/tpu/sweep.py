"""Walks a kernel over the tiles of a call: what the forward and backward passes share.

A chunk of one KV head's keys stays in VMEM while that head's queries pass by, a block a grid step. Each
step loops over just the tiles that its rows can see. Longer sequences take one launch a chunk, and each
launch updates the results of the one before in place.
"""

import dataclasses
import functools
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jaxtyping import Array, Bool, Float, PyTree

from pe_jax.kernels import masks, softmax
from pe_jax.kernels.call import MASKED
from pe_jax.kernels.tpu import fusion, lags, tables
from pe_jax.kernels.tpu.plan import Inputs, Plan, Schedule
from pe_jax.kernels.tpu.tables import LANES, Table


class Tile(NamedTuple):
    number: Array  # within the chunk
    plain: bool  # known to need no mask, and to lie past the horizon if the plan has one


class Span(NamedTuple):
    """The tiles of one chunk that a block of rows may see."""

    start: Array
    stop: Array
    clear_start: Array  # of those that need no mask
    clear_stop: Array
    corner: Array  # the distance from the chunk's first key to the block's first row

    def starts_run(self, plan: Plan, tile: Array) -> Array:
        """Whether the `plan.run` tiles from this one on are all plain."""
        clear = (self.clear_start <= tile) & (tile + plan.run <= self.clear_stop)
        if plan.horizon is None:
            return clear
        nearest = self.corner - (tile + plan.run) * plan.block_k + 1
        farthest = self.corner - tile * plan.block_k + plan.block_q - 1
        return clear & ((nearest >= plan.horizon) | (farthest <= -plan.horizon))


@dataclasses.dataclass(frozen=True)
class Step:
    """One grid step: a block of one head's rows. Tiles are [keys, queries], and numbered within the chunk."""

    plan: Plan
    inputs: Inputs
    span: Span
    first_lag: Array
    starts_head: Array  # whether this is the query head's first block
    starts_chunk: Array  # whether it is also the first query head of these keys
    ends_chunk: Array

    def columns(self, tile: Array) -> Any:
        return pl.ds(pl.multiple_of(tile * self.plan.block_k, self.plan.block_k), self.plan.block_k)

    def part(self, table: Table, tile: Array | None) -> Any:
        """The reference to what a tile sees of a table."""
        return (
            table.value.at[:, self.columns(tile)]
            if table.along == "cols" and tile is not None
            else table.value
        )

    def read(self, some: list[Table], tile: Array | None = None) -> list[Array]:
        return [self.part(table, tile)[...] for table in some]

    def each_key_block(self, body: Callable[[Array], None]) -> None:
        pl.loop(0, self.plan.chunk // self.plan.block_k)(body)

    def each_visible_tile(
        self, weigh: Callable[[Tile], Any], accumulate: Callable[[Tile, Any], None]
    ) -> None:
        """Calls `accumulate(tile, weigh(tile))` on the tiles that the rows may see.

        The matrix unit works in program order. So plain tiles go in runs, where each is weighed before the
        one ahead is accumulated: one's products then overlap the other's vector work.
        """
        plan, span = self.plan, self.span

        def visit(first: Array, count: int, plain: bool) -> Array:
            tiles = [Tile(first + n, plain) for n in range(count)]
            weighed = weigh(tiles[0])
            for tile, following in itertools.zip_longest(tiles, tiles[1:]):
                current, weighed = weighed, following and weigh(following)
                accumulate(tile, current)
            return first + count

        run = functools.partial(visit, count=plan.run, plain=True)
        single = functools.partial(visit, count=1, plain=False)

        def advance(number: Array) -> Array:
            return (
                lax.cond(span.starts_run(plan, number), run, single, number) if plan.run else single(number)
            )

        lax.while_loop(lambda number: number < span.stop, advance, span.start)

    def queries(self) -> Float[Array, "width queries"]:
        """The block's queries, mapped and scaled."""
        q = self._mapped(self.plan.query, self.inputs.query, self.inputs.q, None)
        return (q.astype(jnp.float32) * self.plan.options.scale).astype(self.inputs.q.value.dtype)

    def keys(self, tile: Array) -> Float[Array, "width keys"]:
        return self._mapped(self.plan.key, self.inputs.key, self.inputs.k, tile).astype(
            self.inputs.k.value.dtype
        )

    def dot(self, a: Array, b: Array, contract: tuple[int, int] = (1, 0)) -> Array:
        numbers = ((contract[0],), (contract[1],)), ((), ())
        return lax.dot_general(a, b, numbers, self.plan.precision, jnp.float32)

    def lag_window(self, table: Table, tile: Array) -> Any:
        """The reference to a tile's lags in `Inputs.lag_bias` or its gradient."""
        width = self.plan.block_q + self.plan.block_k
        start = self.span.corner - (tile + 1) * self.plan.block_k - self.first_lag
        start = jnp.clip(start, 0, table.value.shape[1] - width)
        return table.value.at[:, pl.ds(pl.multiple_of(start, LANES), width)]

    def add_lag_bias(self, logits: Array, tile: Tile) -> Array:
        if self.inputs.lag_bias is None:
            return logits
        window = self.lag_window(self.inputs.lag_bias, tile.number)
        if self.is_level(tile):
            return logits + window[:, : self.plan.block_q]
        return logits + lags.spread(window[...], self.plan.block_k, self.plan.limits.skews)

    def is_level(self, tile: Tile) -> bool:
        """Whether all of the tile's lags have one bias, so that any of them can stand for any other."""
        return tile.plain and self.plan.horizon is not None

    def score(self, logits: Array, tile: Tile) -> Array:
        """Applies the score hook, then the mask."""
        if self.plan.score is not None:
            logits = self.plan.score.apply(self.read(self.inputs.score, tile.number), logits)
        if tile.plain or masks.hides_nothing(self.plan.options, self.inputs.reach, self.inputs.segments):
            return logits
        corner = self.span.corner - tile.number * self.plan.block_k
        row, col = (lax.broadcasted_iota(jnp.int32, logits.shape, axis) for axis in (1, 0))
        distance = corner + row - col
        row_segments = col_segments = None
        if self.inputs.segments is not None:
            row_segments, col_segments = self.read(list(self.inputs.segments), tile.number)
            col_segments = jnp.broadcast_to(col_segments.T, logits.shape)
        reach = tables.each(lambda table: table.value[...], self.inputs.reach)
        # Far below even an empty row's maximum, so that a masked pair's weight is zero in every row.
        return jnp.where(
            masks.visible(self.plan.options, distance, reach, row_segments, col_segments),
            logits,
            2 * MASKED,
        )

    def kept(self, tile: Tile) -> Bool[Array, "keys queries"] | None:
        """The pairs that dropout leaves, or None if there is no dropout."""
        if self.inputs.dropout_seeds is None:
            return None
        rows, cols = self.read(list(self.inputs.dropout_seeds), tile.number)
        shape = self.plan.block_k, self.plan.block_q
        return softmax.kept(self.plan.options, rows, jnp.broadcast_to(cols.T, shape))

    def _mapped(
        self, hook: fusion.Hook | None, own: list[Table], vectors: Table, tile: Array | None
    ) -> Array:
        x = self.part(vectors, tile)[...]
        return x if hook is None else hook.apply(self.read(own, tile), x.astype(jnp.float32))


def sweep(
    kernel: Callable[..., None],
    name: str,
    plan: Plan,
    schedule: Schedule,
    inputs: Inputs,
    extras: PyTree,
    initial: PyTree,
    scratch: PyTree,
) -> PyTree:
    """Runs `kernel(step, extras, earlier, results, scratch)` over the call, and gives the results.

    `initial` holds the results of attending to no keys. `earlier` holds those of the chunks so far, or is
    None if there is one chunk. Results along the columns belong to one chunk, so theirs cannot be read.
    """
    launch = functools.partial(_launch, kernel, name, plan, schedule, (inputs, extras), scratch)
    blocks, chunks = inputs.q.value.shape[3] // plan.block_q, plan.chunks
    if chunks == 1:
        return launch(jnp.zeros(2, jnp.int32), blocks, initial, resume=False)

    spans = schedule.spans.reshape(-1, blocks, 4) * plan.block_k
    edges = jnp.arange(chunks, dtype=jnp.int32)[:, None, None] * plan.chunk
    first, stop = masks.spans(
        ((spans[None, ..., 0] < edges + plan.chunk) & (edges < spans[None, ..., 1])).any(1)
    )

    def one_chunk(chunk: Array, results: PyTree) -> PyTree:
        count = jnp.maximum(stop[chunk] - first[chunk], 1)
        return launch(jnp.stack([chunk, first[chunk]]), count, results, resume=True)

    def carried(table: Table) -> Table:
        x = table.value
        return table.holding(lax.empty(x.shape, x.dtype) if table.along == "cols" else x.astype(jnp.float32))

    results = lax.fori_loop(jnp.int32(0), jnp.int32(chunks), one_chunk, tables.each(carried, initial))
    return jax.tree.map(lambda x, like: x.astype(like.dtype), results, initial)


def _launch(
    kernel: Callable[..., None],
    name: str,
    plan: Plan,
    schedule: Schedule,
    operands: tuple[Inputs, PyTree],
    scratch: PyTree,
    origin: Array,  # the chunk, and the first block of rows
    count: Array | int,  # of blocks of rows
    results: PyTree,
    resume: bool,
) -> PyTree:
    batch, heads, _, length = operands[0].q.value.shape
    kv_heads = operands[0].k.value.shape[1]
    group, earlier = heads // kv_heads, results if resume else None

    def spec(table: Table) -> pl.BlockSpec:
        own_batch, own_heads, features, tokens = table.value.shape

        def index(b: Array, kv_head: Array, member: Array, block: Array, origin: Any, *_: Any) -> tuple:
            head = {heads: kv_head * group + member, kv_heads: kv_head, 1: 0}[own_heads]
            place = {"rows": origin[1] + block, "cols": origin[0], None: 0}[table.along]
            return b if own_batch > 1 else 0, head, 0, place

        size = {"rows": plan.block_q, "cols": plan.chunk, None: tokens}[table.along]
        return pl.BlockSpec((None, None, features, size), index)

    def body(origin: Any, spans: Any, shift: Any, first_lag: Any, *refs: Any) -> None:
        structure = jax.tree.structure((operands, earlier, results))
        (inputs, extras), *rest = jax.tree.unflatten(structure, refs[:-1])
        b, _, member, block = map(pl.program_id, range(4))
        row, tiles = origin[1] + block, plan.chunk // plan.block_k
        entry = 4 * (b * (length // plan.block_q) + row)
        edges = [lax.clamp(0, spans[entry + n] - origin[0] * tiles, tiles) for n in range(4)]
        step = Step(
            plan,
            inputs,
            span=Span._make([*edges, shift[b] + row * plan.block_q - origin[0] * plan.chunk]),
            first_lag=first_lag[b],
            starts_head=block == 0,
            starts_chunk=(block == 0) & (member == 0),
            ends_chunk=(block == pl.num_programs(3) - 1) & (member == group - 1),
        )
        kernel(step, extras, *rest, refs[-1])

    arrays = [origin, *schedule, *jax.tree.leaves(operands)]
    in_specs = [spec(table) for table in tables.listed(operands)]
    unread = pl.BlockSpec(memory_space=pl.ANY)
    in_specs += [unread if table.along == "cols" else spec(table) for table in tables.listed(earlier)]
    outputs = pl.pallas_call(
        body,
        [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in jax.tree.leaves(results)],
        grid_spec=pltpu.PrefetchScalarGridSpec(
            num_scalar_prefetch=1 + len(schedule),
            grid=(batch, kv_heads, group, count),
            in_specs=in_specs,
            out_specs=[spec(table) for table in tables.listed(results)],
            scratch_shapes=[scratch],
        ),
        input_output_aliases={len(arrays) + n: n for n in range(len(tables.listed(earlier)))},
        compiler_params=pltpu.CompilerParams(
            dimension_semantics=("parallel", "parallel", "arbitrary", "arbitrary"),
            vmem_limit_bytes=plan.limits.vmem,
        ),
        interpret=plan.options.interpret,
        name=name,
    )(*arrays, *jax.tree.leaves(earlier))
    return jax.tree.unflatten(jax.tree.structure(results), outputs)
