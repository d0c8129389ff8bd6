"""Held-out sequences to look inside a model with."""

import functools
import logging
from collections.abc import Callable, Iterator, Sequence
from typing import Any, ClassVar, NamedTuple

import numpy as np
from jaxtyping import Bool, Int
from matplotlib.figure import Figure

from pe_jax import options
from pe_jax.data import per_token
from pe_jax.data.prepared.dataset import Split
from pe_jax.digests import sha256_of_examples
from pe_jax.errors import require
from pe_jax.evaluation import base, statistics
from pe_jax.evaluation.base import Job, ModelSource, Progress, no_progress
from pe_jax.evaluation.loaded import LoadedModel
from pe_jax.models import capture
from pe_jax.models.capture import Captured
from pe_jax.rows import Rows

log = logging.getLogger(__name__)

_TOKENS_AT_ONCE = 4096


class Sample(NamedTuple):
    tokens: Int[np.ndarray, "sequences length"]
    documents: Int[np.ndarray, "sequences"]  # the one that each is from

    @property
    def digest(self) -> str:
        return sha256_of_examples(per_token.ids(self.tokens))


def typical_length(split: Split) -> int:
    """A length that the documents with half of the tokens reach."""
    sizes = np.sort(_sizes(split))
    return int(sizes[np.searchsorted(np.cumsum(sizes), sizes.sum() / 2)])


def choose(split: Split, length: int, count: int) -> Sample:
    """Up to `count` sequences that do not overlap, each inside one document, spread evenly over the split."""
    most = _sizes(split).max()
    require(length >= 4, f"an analysis needs a length of 4 or more, not {length}")
    require(
        length <= most, f"no held-out document is long enough for length {length}: the longest has {most}"
    )
    documents, places = statistics.evenly_spaced(_sizes(split) // length, count)
    if len(places) < count:
        log.warning(
            "The held-out text has only %d sequences of length %d, not %d.", len(places), length, count
        )
    options.require_room(len(places) * length, f"{len(places):,} sequences of length {length:,}")
    starts = split.offsets[documents] + 1 + length * places
    return Sample(np.stack([split.tokens[start : start + length] for start in starts]), documents)


def captured(
    loaded: LoadedModel, tokens: Int[np.ndarray, "N T"], progress: Progress = no_progress
) -> Iterator[Captured]:
    """Every layer, for one batch of the sequences after another. The batches are of one size."""
    most = max(_TOKENS_AT_ONCE // tokens.shape[1], 1)
    size = next(size for size in range(most, 0, -1) if len(tokens) % size == 0)
    depth = loaded.model.body.config.layers
    for start in range(0, len(tokens), size):
        for layer in capture.layers(loaded.model, tokens[start : start + size]):
            yield layer
            progress((start + size * (layer.number + 1) / depth) / len(tokens))


def attending(
    loaded: LoadedModel, tokens: Int[np.ndarray, "N T"], progress: Progress = no_progress
) -> Iterator[Captured]:
    """As `captured`, for an analysis that needs attention. It says which layers have none, and skips them."""
    numbers = capture.attending(loaded.model, loaded.name)
    return (layer for layer in captured(loaded, tokens, progress) if layer.number in numbers)


def log_spaced(limit: int) -> Int[np.ndarray, "count"]:
    """Whole numbers from 1 to `limit`, two to each doubling."""
    steps = np.round(2 ** (np.arange(2 * limit.bit_length()) / 2)).astype(int)
    return np.unique([*steps[steps < limit], limit])


def queries(first: int, last: int) -> Int[np.ndarray, "count"]:
    """Up to 32 places, spread evenly from `first` to `last`."""
    return np.unique(np.linspace(first, last, 32).round().astype(int))


def late_queries(length: int) -> Int[np.ndarray, "count"]:
    """Up to 32 places spread over the second half of a sequence, so that each has the first half before it."""
    return queries(length // 2, length - 1)


def by_stream(plot: Callable[[Rows], Figure]) -> Callable[[Rows], Figure]:
    """The plot, with the stream in the run's name where a model has several."""
    return lambda rows: plot(
        [r if r["stream"] == "residual" else r | {"run": f"{r['run']}: {r['stream']}"} for r in rows]
    )


def is_test(documents: np.ndarray) -> Bool[np.ndarray, "sequences"]:
    """Which sequences a probe is scored on: those of every third document."""
    found = np.unique(documents, return_inverse=True)[1] % 3 == 1
    require(found.any(), "a probe is scored on other documents than it is fitted to, so it needs two or more")
    return found


def _sizes(split: Split) -> np.ndarray:
    """Each document's tokens, less its separator, which would give away where some sequences start."""
    return np.diff(split.offsets) - 1


def length_option(multiple: int) -> Any:
    meaning = f"of each sequence (default: {multiple} x the training length, as far as can be)"
    return options.count(meaning, most=options.LONGEST)


def sequences_option(default: int) -> Any:
    return options.count("how many to read", default, most=2**16)


class Sampled(base.ScaledModelEvaluation):
    """An evaluation that looks inside each model, on some sequences."""

    multiple = 1  # of the training length: the default length

    data: str | None = options.held_out()
    length: int | None = length_option(multiple)
    sequences: int = sequences_option(16)
    untrained: bool = options.untrained()

    def length_for(self, source: ModelSource, available: int | None = None) -> int:
        """The length that was asked for, which the model must be able to represent, or else the default."""
        wanted = self.length or self.multiple * source.train_length
        body = source.abstract_model().at_length(wanted).body
        chosen = self.length or min(filter(None, [wanted, available, body.max_length]))
        body.check_length(chosen)
        return chosen


class Analysis(Sampled):
    """One whose sequences are held-out text. A subclass has `measure(loaded, sample, progress)`."""

    measure: ClassVar[Callable[..., Rows]]

    parser: str | None = options.parser()

    def check(self, source: ModelSource) -> None:
        """May refuse a model, before any is loaded."""

    def sample(self, source: ModelSource) -> Sample:
        self.check(source)
        split = source.text(self.data)
        return choose(split, self.length_for(source, typical_length(split)), self.sequences)

    def jobs(self, models: Sequence[ModelSource]) -> Iterator[Job]:
        for source in models:
            sample = self.sample(source)
            yield Job(source, sample.digest, functools.partial(self.measure, sample=sample))
