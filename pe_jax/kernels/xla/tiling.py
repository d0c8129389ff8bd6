"""The shape of a tile, by chip and by call."""

from typing import NamedTuple

import jax

from pe_jax.kernels import trees
from pe_jax.kernels.call import Operands, Options

VECTOR, BAND = 8, 16  # the channels and the keys that `products` takes at once from interleaved heads
_MOST_INTERLEAVED_QUERIES = 8  # for one KV head. With more, a matrix product pays for its transpose.


class Plan(NamedTuple):
    """A tile is `lanes` x `block_q` rows x some number of `block_k` columns."""

    lanes: int
    block_q: int
    block_k: int
    strides: tuple[int, ...]  # those numbers, widest first and ending in 1
    interleaved_heads: int = 1  # how many lanes' keys alternate in memory, if they are to be read as they lie


class _Limits(NamedTuple):
    block: int  # the side of a block: masked work is skipped in these units
    stride: int  # the most blocks of columns in one tile
    logits: int  # the most logits in one tile


# A CPU wants a tile to fit in its caches, and to be worth waking the threads for. An accelerator pays for
# each step of a loop, so its tiles are as large as memory comfortably allows.
_CPU = _Limits(block=256, stride=4, logits=2**19)
_CPU_LONG = _Limits(block=512, stride=2, logits=2**20)  # once the diagonal is a small share of the work
_CPU_WIDE = _Limits(block=512, stride=2, logits=2**19)  # where there is little to skip
_CPU_SHORT = _Limits(block=128, stride=1, logits=2**22)  # a loop would copy more than these logits fill
_ACCELERATOR = _Limits(block=1024, stride=2, logits=2**26)


def plan(platform: str, options: Options, operands: Operands) -> Plan:
    """The tiles for this call on this kind of chip."""
    batch, length, heads, _ = operands.q.shape
    _, kv_length, kv_heads, _ = operands.k.shape
    if trees.is_symbolic(operands):  # the tiles cannot be fitted to sizes that are not known
        block = (_CPU if platform == "cpu" else _ACCELERATOR).block
        blocks = (_even_block(n, block) if isinstance(n, int) else block for n in (length, kv_length))
        return Plan(batch * kv_heads, next(blocks), next(blocks), (1,))
    if length == 1 and (options.window or kv_length) >= kv_length:  # a cache is then read where it lies
        interleaved = platform == "cpu" and _is_read_interleaved(options, operands)
        return Plan(batch * kv_heads, 1, kv_length, (1,), kv_heads if interleaved else 1)
    limits = _cpu_limits(options, operands) if platform == "cpu" else _ACCELERATOR
    block = limits.block
    if options.window is not None and options.window <= block // 2 and limits != _CPU_SHORT:
        block //= 2
    block_q, block_k = _even_block(length, block), _even_block(kv_length, block)

    reach = kv_length if options.window is None else min(kv_length, 2 * options.window + block_q)
    # No tile spans all of several blocks: it would not depend on its loop's index, and XLA would hoist it
    # out of that loop and compute it even where it is to be skipped.
    widest = max(min(limits.stride, -(-reach // block_k), -(-kv_length // block_k) - 1), 1)
    strides = tuple(2**power for power in reversed(range(widest.bit_length())))

    most_lanes = max(limits.logits // (heads // kv_heads * block_q * block_k * strides[0]), 1)
    lanes = max(n for n in range(1, min(most_lanes, batch * kv_heads) + 1) if batch * kv_heads % n == 0)
    return Plan(lanes, block_q, block_k, strides)


def _cpu_limits(options: Options, operands: Operands) -> _Limits:
    length, kv_length = operands.q.shape[1], operands.k.shape[1]
    if max(length, kv_length) <= _CPU_SHORT.block:
        return _CPU_SHORT
    if min(length, options.window or length) >= 4096:
        return _CPU_LONG
    if options.is_causal or options.window:
        return _CPU
    is_masked = jax.tree.leaves((operands.rows.reach, operands.rows.segments, operands.dense.mask))
    return _CPU if is_masked and kv_length > _CPU_WIDE.block else _CPU_WIDE


def _is_read_interleaved(options: Options, operands: Operands) -> bool:
    """Whether one query's products can read k and v in the layout of `pe.attention`'s arguments."""
    _, kv_length, kv_heads, width = operands.k.shape
    has_few_queries = operands.q.shape[2] // kv_heads <= _MOST_INTERLEAVED_QUERIES
    return not options.heads_lie_apart and has_few_queries and width % VECTOR == 0 and kv_length >= BAND


def _even_block(length: int, limit: int) -> int:
    """The block size, at most `limit`, that covers `length` with the least padding."""
    count = -(-length // limit)
    return length if count == 1 else -(-length // (16 * count)) * 16
