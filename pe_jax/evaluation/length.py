"""Length extrapolation: the same targets, scored with more and more context before them.

A loss that stays flat does not show that the context is used, since a model that ignores it stays flat
too. So each row also has a control: the same targets with the context cut to the training length.
"""

import dataclasses
import itertools
import logging
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from jaxtyping import Float, Int

from pe_jax.data.dataset import Split
from pe_jax.errors import require
from pe_jax.evaluation.subject import Progress, Subject, token_losses
from pe_jax.models.language import LanguageModel

log = logging.getLogger(__name__)

DEFAULT_TOKENS = 8192

_MULTIPLES = (1, 2, 4, 10)  # of the training length


@dataclasses.dataclass(frozen=True)
class Targets:
    """Runs of `span` held-out tokens that do not overlap. Each has enough of its own document before it."""

    split: Split
    lengths: tuple[int, ...]
    span: int
    ends: Int[np.ndarray, "runs"]  # the index, in the split, after each run's last token

    @property
    def documents(self) -> Int[np.ndarray, "runs"]:
        return np.searchsorted(self.split.offsets, self.ends - 1, side="right") - 1

    def sequences(self, length: int) -> Int[np.ndarray, "runs length+1"]:
        """The inputs of `length` tokens whose last predictions are the targets, and the last target."""
        return np.stack([self.split.tokens[end - length - 1 : end] for end in self.ends])


def choose_lengths(
    asked: Sequence[int] | None, train_length: int, models: Sequence[LanguageModel], splits: Sequence[Split]
) -> Sequence[int]:
    """The lengths that were asked for, which every model must be able to represent.

    By default they are multiples of the training length, as far as the encodings and the documents allow.
    """
    wanted = [train_length * multiple for multiple in _MULTIPLES] if asked is None else asked
    require(wanted and min(wanted) > 0, f"lengths must be positive, not {list(wanted)}")
    decoders = [model.at_length(max(wanted)).decoder for model in models]
    if asked is not None:
        for decoder in decoders:
            decoder.check_length(max(asked))
        return asked
    limits = [(_longest(split), "the longest held-out document") for split in splits]
    limits += [(decoder.max_length, "the encoding") for decoder in decoders if decoder.max_length]
    limit, cause = min(limits)
    lengths = [length for length in wanted if length <= limit] or [limit]
    if lengths != wanted:
        log.warning("Evaluating up to length %d only: %s allows %d.", lengths[-1], cause, limit)
    return lengths


def choose_targets(split: Split, lengths: Sequence[int], train_length: int, tokens: int) -> Targets:
    """About `tokens` targets, spread evenly over all that the longest length allows.

    They are the last half of the shortest context, so each has at least half of every context before it.
    """
    require(tokens > 0, f"the number of target tokens must be positive, not {tokens}")
    require(
        max(lengths) <= _longest(split),
        f"no held-out document is long enough for length {max(lengths)}: the longest allows {_longest(split)}",
    )
    span = min(max(min(*lengths, train_length) // 2, 1), tokens)
    first_ends = split.offsets[:-1] + max(lengths) + 1
    counts = np.maximum((split.offsets[1:] - first_ends) // span + 1, 0)
    totals = np.cumsum(counts)
    wanted = min(-(-tokens // span), int(totals[-1]))
    picks = (2 * np.arange(wanted) + 1) * totals[-1] // (2 * wanted)
    documents = np.searchsorted(totals, picks, side="right")
    ends = first_ends[documents] + span * (picks - (totals - counts)[documents])
    return Targets(split, tuple(sorted(set(lengths))), span, ends)


def cost(subject: Subject, targets: Targets) -> int:
    """The tokens that `evaluate` puts through the model."""
    return len(targets.ends) * sum(_contexts(subject, targets))


def evaluate(subject: Subject, targets: Targets, progress: Progress = lambda _: None) -> list[dict[str, Any]]:
    """One row for each length. Losses are in nats a token."""
    losses = {
        n: token_losses(subject.model, targets.sequences(n), progress) for n in _contexts(subject, targets)
    }
    size = int(subject.tokenizer.byte_lengths[targets.sequences(targets.span)[:, 1:]].sum())

    def row(length: int) -> dict[str, Any]:
        scored, control = (losses[n][:, -targets.span :] for n in (length, min(length, subject.train_length)))
        return {
            "run": subject.name,
            "length": length,
            "loss": float(scored.mean()),
            "perplexity": float(np.exp(scored.mean())),
            "bits_per_byte": float(scored.sum() / math.log(2) / size),
            "control_loss": float(control.mean()),
            "tokens": scored.size,
            "bytes": size,
            "documents": len(set(targets.documents)),
            "train_length": subject.train_length,
            "by_position": _by_position(losses[length]),
        }

    return [row(length) for length in targets.lengths]


def _longest(split: Split) -> int:
    """The longest input that one document gives: its last token is only a target."""
    return int(np.diff(split.offsets).max()) - 1


def _contexts(subject: Subject, targets: Targets) -> list[int]:
    return sorted({*targets.lengths, min(subject.train_length, targets.lengths[-1])})


def _by_position(losses: Float[np.ndarray, "runs length"]) -> list[dict[str, Any]]:
    """The mean loss over ranges of positions, two ranges to a doubling."""
    length = losses.shape[1]
    edges = sorted({0, length, *(round(2 ** (n / 2)) for n in range(4, 2 * length.bit_length()))})
    return [
        {"start": start, "stop": stop, "loss": float(losses[:, start:stop].mean())}
        for start, stop in itertools.pairwise(edges)
        if stop <= length
    ]
