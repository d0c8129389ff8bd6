"""Scores many sequences of unequal lengths: packed into rows, with logits for the targets alone."""

import collections
import logging
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from pe_jax.data.tokenizers import Tokenizer, Tokens
from pe_jax.encodings.base import Encoding
from pe_jax.errors import require
from pe_jax.evaluation.subject import Progress, Subject, unwatched
from pe_jax.kernels.sharded import BATCH
from pe_jax.models import sharding
from pe_jax.models.language import LanguageModel

log = logging.getLogger(__name__)

_NARROWEST = 128  # a row's width; packing leaves little of it empty, and attention over it is cheap
_TOKENS_AT_ONCE = 2048  # for each shard of the batch
_TARGETS_AT_ONCE = 512


class Request(NamedTuple):
    """Asks for the likelihood of `tokens[start:]`, given the tokens before. `start` is 1 or more."""

    tokens: Tokens
    start: int


class Scored(NamedTuple):
    losses: Float[np.ndarray, "targets"]  # in nats
    is_greedy: Bool[np.ndarray, "targets"]  # whether each target is the model's first choice

    @property
    def log_likelihood(self) -> float:
        return -float(self.losses.sum())


def continuations(tokenizer: Tokenizer, context: str, endings: Sequence[str]) -> list[Request]:
    """A request for each ending of a document that opens with `context`.

    The text is tokenised whole, as in training. If a token spans the join, scoring starts with that token,
    and at the same place for every ending, so that their likelihoods can be compared.
    """
    texts = [context.rstrip(), *(context + ending for ending in endings)]
    encoded = [np.insert(tokens, 0, tokenizer.separator) for tokens in tokenizer.encode_batch(texts)]
    return [Request(tokens, shared_length(*encoded)) for tokens in encoded[1:]]


def shared_length(*sequences: Tokens) -> int:
    """How many tokens all the sequences start with."""
    shortest = min(map(len, sequences))
    agree = (np.stack([tokens[:shortest] for tokens in sequences]) == sequences[0][:shortest]).all(axis=0)
    return int(np.append(agree, False).argmin())


def fit(
    subject: Subject, requests: Sequence[Request], context: int | None
) -> tuple[list[Request], list[bool]]:
    """The requests, cut to their last `context` inputs if that is given, and whether each was cut.

    Without `context` nothing is cut, and inputs that are longer than any in training get a warning.
    """
    if context is None:
        if longer := sum(len(tokens) - 1 > subject.train_length for tokens, _ in requests):
            message = "%d of %d inputs to %s exceed its training length, %d. --context would cut them."
            log.warning(message, longer, len(requests), subject.name, subject.train_length)
        return list(requests), [False] * len(requests)
    most = max((len(tokens) - start for tokens, start in requests), default=1)
    require(context >= most, f"a context of {context} tokens cannot hold a continuation of {most}")
    excess = [max(len(tokens) - 1 - context, 0) for tokens, _ in requests]
    if cut := sum(map(bool, excess)):
        log.warning("%d of %d inputs to %s are cut to %d tokens.", cut, len(requests), subject.name, context)
    return [Request(r.tokens[n:], r.start - n) for r, n in zip(requests, excess, strict=True)], list(
        map(bool, excess)
    )


def score(model: LanguageModel, requests: Sequence[Request], progress: Progress = unwatched) -> list[Scored]:
    """The result of each request, on the active mesh. One that is too long for the encoding raises.

    An encoding that depends on the total length is fixed for each request's own, whatever it is scored with.
    """
    lengths = [len(tokens) - 1 for tokens, _ in requests]
    groups = collections.defaultdict(list)
    shapes = {length: _shape(model, length) for length in sorted(set(lengths) - {0}, reverse=True)}
    for index, (request, length) in enumerate(zip(requests, lengths, strict=True)):
        if request.start <= length:
            groups[shapes[length]].append(index)

    results, done = [Scored(np.zeros(0), np.zeros(0, bool))] * len(requests), 0
    total = sum(lengths[index] for members in groups.values() for index in members)
    for (_, width), members in groups.items():
        fixed = model.at_length(lengths[members[0]])
        rows, shards = _pack({index: lengths[index] for index in members}, width), sharding.ways(*BATCH)
        height = shards * min(max(_TOKENS_AT_ONCE // width, 1), _power_of_two(-(-len(rows) // shards)))
        for first in range(0, len(rows), height):
            for index, scored in _score_rows(fixed, requests, rows[first : first + height], (height, width)):
                results[index], done = scored, done + lengths[index]
            progress(done / total)
    return results


def encodings_at(model: LanguageModel, length: int) -> tuple[Encoding, ...]:
    """The model's encodings as fixed for a length. Sequences can share a batch when these are equal."""
    return tuple(kind.encoding.at_length(length) for kind in model.decoder.pattern)


def _shape(model: LanguageModel, length: int) -> tuple[object, int]:
    """What requests must share to be in one batch: the encodings as fixed for them, and the row's width."""
    encodings = encodings_at(model, length)
    limit = min(filter(None, (encoding.max_length for encoding in encodings)), default=2**31)
    require(length <= limit, f"an input has {length} tokens, and the model's encoding holds only {limit}")
    # Widths are few, as each is compiled. The longer the rows, the more that padding would cost.
    step = max(_power_of_two(length) // 4, _NARROWEST)
    return encodings, min(-(-length // step) * step, limit)


def _power_of_two(least: int) -> int:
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


def _score_rows(
    model: LanguageModel, requests: Sequence[Request], rows: list[list[int]], shape: tuple[int, int]
) -> Iterator[tuple[int, Scored]]:
    inputs, segment_ids = np.zeros((2, *shape), np.int32)
    places, targets = [], []
    for number, row in enumerate(rows):
        column = 0
        for segment, (tokens, start) in enumerate((requests[index] for index in row), 1):
            end = column + len(tokens) - 1
            inputs[number, column:end], segment_ids[number, column:end] = tokens[:-1], segment
            places.append(number * shape[1] + np.arange(column + start - 1, end))
            targets.append(tokens[start:])
            column = end

    hidden = _hidden(model, inputs, segment_ids)
    wanted = np.stack([np.concatenate(places), np.concatenate(targets)]).astype(np.int32)
    size = min(_TARGETS_AT_ONCE, max(_power_of_two(wanted.shape[1]), 64))
    wanted = np.pad(wanted, [(0, 0), (0, -wanted.shape[1] % size)])
    parts = [_head(model, hidden, *chunk) for chunk in np.split(wanted, wanted.shape[1] // size, axis=1)]
    losses, is_greedy = (np.concatenate(column) for column in zip(*jax.device_get(parts), strict=True))
    ends = np.cumsum([len(own) for own in targets])
    for index, own, end in zip((index for row in rows for index in row), targets, ends, strict=True):
        yield index, Scored(losses[end - len(own) : end].astype(np.float64), is_greedy[end - len(own) : end])


@jax.jit
def _hidden(model: LanguageModel, tokens: Array, segment_ids: Array) -> Array:
    tokens, segment_ids = (sharding.constrain(x, "tokens") for x in (tokens, segment_ids))
    return model.decoder(tokens, segment_ids=segment_ids)


@jax.jit
def _head(model: LanguageModel, hidden: Array, places: Array, targets: Array) -> tuple[Array, Array]:
    logits = model.logits(hidden.reshape(1, -1, hidden.shape[-1])[:, places])[0]
    chosen = jnp.take_along_axis(logits, targets[:, None], axis=1)[:, 0]
    results = jax.nn.logsumexp(logits, axis=-1) - chosen, logits.argmax(axis=-1) == targets
    return sharding.constrain(results[0], "everywhere"), sharding.constrain(results[1], "everywhere")
