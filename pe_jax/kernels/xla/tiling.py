"""The shape of a tile, by chip and by call."""

from typing import NamedTuple

from pe_jax.kernels.call import Operands, Options


class Plan(NamedTuple):
    """A tile is `lanes` x `block_q` rows x some number of `block_k` columns."""

    lanes: int
    block_q: int
    block_k: int
    strides: tuple[int, ...]  # those numbers, widest first and ending in 1


class _Limits(NamedTuple):
    block: int  # the side of a block: masked work is skipped in these units
    stride: int  # the most blocks of columns in one tile
    logits: int  # the most logits in one tile


# A CPU wants a tile to fit in its caches, and to be worth waking the threads for. An accelerator pays for
# each step of a loop, so its tiles are as large as memory comfortably allows.
_CPU = _Limits(block=256, stride=4, logits=2**19)
_CPU_LONG = _Limits(block=512, stride=2, logits=2**20)  # once the diagonal is a small share of the work
_ACCELERATOR = _Limits(block=1024, stride=2, logits=2**26)


def plan(platform: str, options: Options, operands: Operands) -> Plan:
    """The tiles for this call on this kind of chip."""
    batch, length, heads, _ = operands.q.shape
    _, kv_length, kv_heads, _ = operands.k.shape
    if length == 1 and (options.window or kv_length) >= kv_length:  # a cache is then read where it lies
        return Plan(batch * kv_heads, 1, kv_length, (1,))
    is_long = min(length, options.window or length) >= 4096
    limits = _ACCELERATOR if platform != "cpu" else _CPU_LONG if is_long else _CPU
    block = limits.block
    if options.window is not None and options.window <= block // 2:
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


def _even_block(length: int, limit: int) -> int:
    """The block size, at most `limit`, that covers `length` with the least padding."""
    count = -(-length // limit)
    return length if count == 1 else -(-length // (16 * count)) * 16
