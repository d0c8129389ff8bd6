"""Runs a model over many sequences of unequal lengths, packed into rows."""

import collections
from collections.abc import Iterator, Sequence

import jax
import numpy as np
from jaxtyping import Array, Float

from pe_jax.data.tokenizers import Tokens
from pe_jax.errors import require
from pe_jax.evaluation.base import Progress, no_progress
from pe_jax.kernels.sharded import BATCH
from pe_jax.models import precision, sharding
from pe_jax.models.base import Model

_NARROWEST = 128  # a row's width; packing leaves little of it empty, and attention over it is cheap
_TOKENS_AT_ONCE = 2048  # for each shard of the batch


def states(
    model: Model, sequences: Sequence[Tokens], progress: Progress = no_progress
) -> Iterator[tuple[Float[Array, "rows width D"], dict[int, int]]]:
    """The final states of each batch, on the active mesh, beside where in them each sequence starts, if flattened.

    An encoding that depends on the total length is fixed for each sequence's own, whatever it is packed with.
    One that is too long for the encoding raises.
    """
    lengths, groups, done = list(map(len, sequences)), collections.defaultdict(list), 0
    shapes = {length: _shape(model, length) for length in sorted(set(lengths), reverse=True)}
    for index, length in enumerate(lengths):
        groups[shapes[length]].append(index)
    total = sum(lengths)
    for (_, width), members in groups.items():
        fixed = model.at_length(lengths[members[0]])
        rows, shards = _pack({index: lengths[index] for index in members}, width), sharding.ways(*BATCH)
        height = shards * min(max(_TOKENS_AT_ONCE // width, 1), power_of_two(-(-len(rows) // shards)))
        for first in range(0, len(rows), height):
            (tokens, segment_ids), starts = np.zeros((2, height * width), np.int32), {}
            for number, row in enumerate(rows[first : first + height]):
                edges = number * width + np.cumsum([0, *(lengths[index] for index in row)])
                for segment, (index, start, stop) in enumerate(zip(row, edges, edges[1:], strict=False), 1):
                    tokens[start:stop], segment_ids[start:stop], starts[index] = (
                        sequences[index],
                        segment,
                        start,
                    )
            yield _hidden(fixed, tokens.reshape(height, width), segment_ids.reshape(height, width)), starts
            progress((done := done + int(np.count_nonzero(segment_ids))) / total)


def _shape(model: Model, length: int) -> tuple[object, int]:
    """What sequences must share to be in one batch: the encodings as fixed for them, and the row's width."""
    encodings = tuple(kind.encoding.at_length(length) for kind in model.body.pattern)
    limit = min(filter(None, (encoding.max_length for encoding in encodings)), default=2**31)
    require(length <= limit, f"an input has {length} tokens, and the model's encoding holds only {limit}")
    # Widths are few, as each is compiled. The longer the rows, the more that padding would cost.
    step = max(power_of_two(length) // 4, _NARROWEST)
    return encodings, min(-(-length // step) * step, limit)


def power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()


def _pack(lengths: dict[int, int], width: int) -> list[list[int]]:
    """Fills each row with the longest that are left, and then with the shortest."""
    waiting, rows = collections.deque(sorted(lengths, key=lambda index: lengths[index])), []
    while waiting:
        row, room = [], width
        for end, take in ((-1, waiting.pop), (0, waiting.popleft)):
            while waiting and lengths[waiting[end]] <= room:
                room -= lengths[waiting[end]]
                row.append(take())
        rows.append(row)
    return rows


@jax.jit
def _hidden(model: Model, tokens: Array, segment_ids: Array) -> Array:
    tokens, segment_ids = (sharding.constrain(x, "tokens") for x in (tokens, segment_ids))
    with precision.full(model):
        return model.body(model.inputs(tokens, segment_ids), segment_ids=segment_ids)
