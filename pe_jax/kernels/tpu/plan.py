"""Decides how a call is cut up on a chip, and lays its operands out for the kernels."""

import contextlib
import dataclasses
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Int

from pe_jax.kernels import chips, hooks, masks
from pe_jax.kernels.call import Operands, Options, Reach
from pe_jax.kernels.tpu import fusion, lags, tables
from pe_jax.kernels.tpu.tables import LANES, Table
from pe_jax.kernels.tpu.transposed import Unsupported

MIB = 2**20


class Limits(NamedTuple):
    """What a core of one chip allows, and what suits it."""

    vmem: int  # the bytes that a kernel may use
    block: int = 512  # the side of the best tile
    long_rows: int = 512  # its rows where they see so many keys that little is lost on the diagonal
    run: int = 2  # how many tiles are worth overlapping
    chunk: int = 16384  # the most keys that are worth holding at once
    skews: bool = False  # whether a roll that moves each row further than the last exists, and is cheap


LIMITS = {
    "v4": Limits(15 * MIB),
    "v5e": Limits(112 * MIB),
    "v5p": Limits(56 * MIB),
    "v6e": Limits(112 * MIB, long_rows=1024, skews=True),
    "tpu7x": Limits(56 * MIB),  # v5p's, which has as much VMEM. Lowered, but neither compiled nor tuned.
    # The interpreter's are the smallest, so that short sequences take every path.
    "cpu": Limits(112 * MIB, block=LANES, long_rows=LANES, chunk=2 * LANES),
}
_SMEM = MIB // 2


class Inputs(NamedTuple):
    """What both kernels read."""

    q: Table
    k: Table
    v: Table
    query: list[Table]  # of the hook of this name
    key: list[Table]
    score: list[Table]
    lag_bias: Table | None
    segments: tuple[Table, Table] | None
    reach: Reach  # of tables
    dropout_seeds: tuple[Table, Table] | None


class Schedule(NamedTuple):
    """The integers that steer the kernels, from scalar memory."""

    # For each block of rows: the start and stop of the tiles to visit, then of those that need no mask.
    spans: Int[Array, "B*blocks*4"]
    shift: Int[Array, "B"]
    first_lag: Int[Array, "B"]  # of `Inputs.lag_bias`


@dataclasses.dataclass(frozen=True, eq=False)
class Plan:
    """What the kernels know when they are traced. A hook is None if they do not have to apply it."""

    options: Options
    block_q: int
    block_k: int
    run: int  # the plain tiles that are visited at once; 0 if a chunk is too short for that
    chunk: int  # the keys that stay in VMEM while the queries pass
    chunks: int
    width: int  # of the queries and keys, after their hooks
    query: fusion.Hook | None
    key: fusion.Hook | None
    score: fusion.Hook | None
    precision: lax.Precision
    limits: Limits

    @property
    def horizon(self) -> int | None:
        """The distance from which `Inputs.lag_bias` is constant, if there is one."""
        return self.options.encoding.lag_horizon if self.options.consecutive else None


def lay_out(options: Options, operands: Operands, chip: str | None = None) -> tuple[Plan, Inputs, Schedule]:
    """The call as the kernels take it, by default on the current chip. Raises `Unsupported` if they cannot."""
    plan, fused = _choose(options, operands, LIMITS.get(chip or chips.current().name, LIMITS["cpu"]))
    if not fused:
        operands = hooks.map_queries_and_keys(options, operands)
    operands = hooks.pad(operands, plan.block_q, plan.chunk)
    inputs, first_lag, _ = _tabulate(options, operands, (plan.block_q, plan.block_k), fused)

    spans = _spans(*masks.blocks(options, operands, plan.block_q, plan.block_k))
    if spans.nbytes + 2 * first_lag.nbytes > _SMEM:
        raise Unsupported(f"the schedule of {spans.size // 4} blocks of rows does not fit in scalar memory")
    return plan, inputs, Schedule(spans.ravel(), operands.shift, first_lag)


def _spans(some: Bool[Array, "B rows cols"], every: Bool[Array, "B rows cols"]) -> Int[Array, "B rows 4"]:
    """For each block of rows, the range that holds its visible tiles, and its first stretch of clear ones."""
    tile = lax.broadcasted_iota(jnp.int32, some.shape, 2)

    def first(found: Array) -> Array:
        return jnp.where(found, tile, some.shape[2]).min(axis=2, keepdims=True)

    stop, clear_start = jnp.where(some, tile + 1, 0).max(axis=2, keepdims=True), first(every)
    return jnp.concatenate([first(some), stop, clear_start, first(~every & (tile > clear_start))], axis=2)


def _choose(options: Options, operands: Operands, limits: Limits) -> tuple[Plan, bool]:
    """The plan with the largest tiles that fit, and whether it applies the query and key hooks itself."""
    has = options.encoding.has
    mapped = jax.eval_shape(lambda operands: hooks.map_queries_and_keys(options, operands), operands)
    sizes = [(side, side) for side in range(limits.block, 0, -LANES)]
    unbroken = options.window is None and operands.rows.segments is None
    if unbroken and operands.k.shape[1] >= 16 * limits.long_rows:
        sizes.insert(0, (limits.long_rows, limits.block))
    try:
        apart = next(filter(None, (_fit(options, mapped, limits, size, fused=False) for size in sizes)), None)
    except Unsupported as error:
        where = " at explicit positions" if has("lag_bias") and not options.consecutive else ""
        raise Unsupported(
            f"the bias of {options.encoding}{where} {error}, which a TPU kernel cannot"
        ) from None
    if apart is None:
        raise Unsupported("not even the smallest tile fits in vector memory")

    if has("query") or has("key"):
        with contextlib.suppress(Unsupported):
            fused = _fit(options, operands, limits, (apart.block_q, apart.block_k), fused=True)
            # Fusing saves memory and a few passes over HBM, and each further chunk costs a few.
            if fused is not None and fused.chunks <= math.ceil(1.5 * apart.chunks):
                return fused, True
    return apart, False


def _fit(
    options: Options, operands: Operands, limits: Limits, size: tuple[int, int], fused: bool
) -> Plan | None:
    """The plan with tiles of at most this size and the longest chunks that fit beside them, if any do."""
    blocks = _even(operands.q.shape[1], size[0], LANES), _even(operands.k.shape[1], size[1], LANES)
    found: list[fusion.Hook | None] = []

    def trace(operands: Operands) -> Inputs:
        inputs, _, functions = _tabulate(options, hooks.pad(operands, *blocks), blocks, fused)
        found.extend(functions)
        return inputs

    inputs = jax.eval_shape(trace, operands)
    query, key, score = found
    width = operands.q.shape[3] if query is None else query.result.shape[1]
    fixed, per_key = _vmem(options, inputs, found, blocks, width)
    room = (limits.vmem - fixed) // per_key
    if room < min(inputs.k.value.shape[3], 2 * blocks[1]):
        return None
    chunk = _even(operands.k.shape[1], min(room, limits.chunk) // blocks[1] * blocks[1], blocks[1])
    return Plan(
        options,
        *blocks,
        run=limits.run if limits.run * blocks[1] <= chunk else 0,
        chunk=chunk,
        chunks=-(-operands.k.shape[1] // chunk),
        width=width,
        query=query,
        key=key,
        score=score,
        precision=_precision(options, operands.q),
        limits=limits,
    )


def _even(length: int, largest: int, unit: int) -> int:
    """The size, in whole units, that cuts `length` into the fewest pieces with the least padding."""
    pieces = -(-length // largest)
    return -(-length // (pieces * unit)) * unit


def _tabulate(
    options: Options, operands: Operands, blocks: tuple[int, int], fused: bool
) -> tuple[Inputs, Array, list[fusion.Hook | None]]:
    """The inputs, the first lag of their `lag_bias`, and the query, key and score hooks that read them."""
    has, rows, cols = options.encoding.has, operands.rows, operands.cols
    absent: tuple[fusion.Hook | None, list[Table]] = None, []
    query = fusion.vector_hook(options, operands, "query", blocks[0]) if fused and has("query") else absent
    key = fusion.vector_hook(options, operands, "key", blocks[1]) if fused and has("key") else absent
    pairwise = has("score") or (has("lag_bias") and not options.consecutive)
    score = fusion.score_hook(options, operands, blocks) if pairwise else absent

    lag_bias, first_lag = None, jnp.zeros_like(operands.shift)
    if has("lag_bias") and options.consecutive:
        lag_bias, first_lag = lags.tabulate(options, operands, sum(blocks))
    segments = None
    if rows.segments is not None and cols.segments is not None:
        segments = Table(rows.segments[:, None, None], "rows"), Table(cols.segments[:, None, None], "cols")
    reach = jax.tree.map(lambda x: Table(x[:, None, None], "rows"), rows.reach)
    dropout_seeds = None
    if rows.dropout_seeds is not None and cols.dropout_seeds is not None:
        dropout_seeds = (
            Table(rows.dropout_seeds.mT[:, :, None], "rows"),
            Table(cols.dropout_seeds.mT[:, :, None], "cols"),
        )

    q, k, v = (x.transpose(0, 2, 3, 1) for x in (operands.q, operands.k, operands.v))
    vectors = Table(q, "rows", True), Table(k, "cols", True), Table(v, "cols", True)
    inputs = Inputs(*vectors, query[1], key[1], score[1], lag_bias, segments, reach, dropout_seeds)
    return inputs, first_lag, [query[0], key[0], score[0]]


def _vmem(
    options: Options, inputs: Inputs, functions: list[fusion.Hook | None], blocks: tuple[int, int], width: int
) -> tuple[int, int]:
    """A bound on the bytes that the backward kernel, the larger, holds: a fixed part, and a part a key."""
    itemsize, value_width = inputs.v.value.dtype.itemsize, inputs.v.value.shape[2]
    widths = _whole(width, LANES) + _whole(value_width, LANES)
    tile = 4 * blocks[0] * blocks[1]

    fixed = (4 if itemsize == 2 else 12) * tile + 32 * max(blocks) * widths
    fixed += sum(2 * hook.operations * hook.operand.size for hook in functions if hook is not None)
    fixed += 3 * tile * sum(x is not None for x in (inputs.lag_bias, inputs.dropout_seeds, options.soft_cap))
    per_key = (4 + itemsize) * widths + itemsize * _whole(width, LANES)
    for table in tables.listed(inputs):
        features, tokens = table.value.shape[2:]
        size = 2 * (4 if features == 1 else _whole(features * table.value.dtype.itemsize, 32))  # two buffers
        if table.along == "cols":
            per_key += size * (1 + table.learned)
        else:  # its gradient comes in from earlier chunks and goes out, in float32
            copies = 1 + table.learned * 8 // table.value.dtype.itemsize
            fixed += size * copies * (blocks[0] if table.along else _whole(tokens, LANES))
    return fixed, per_key


def _whole(size: int, unit: int) -> int:
    return -(-size // unit) * unit


def _precision(options: Options, x: Array) -> lax.Precision:
    """Float32 products follow the call's precision, rounded up to one that Mosaic has."""
    usual = x.dtype != jnp.float32 or options.precision in (None, "default", "bfloat16")
    return lax.Precision.DEFAULT if usual else lax.Precision.HIGHEST
