"""Length extrapolation: the same targets, scored with more and more context before them.

A loss that stays flat does not show that the context is used, since a model that ignores it stays flat
too. So each row also has a control: the same targets with the context cut to the training length.
"""

import dataclasses
import hashlib
import itertools
import logging
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from jaxtyping import Float, Int

from pe_jax.data import tagged
from pe_jax.data.dataset import Split
from pe_jax.errors import require
from pe_jax.evaluation import statistics
from pe_jax.evaluation.subject import Progress, Rows, Subject, stages, token_losses, unwatched
from pe_jax.models.language import LanguageModel

log = logging.getLogger(__name__)

DEFAULT_TOKENS = 8192

_MULTIPLES = (1, 2, 4, 10)  # of the training length
_DEFAULT_BUDGET = 2**18  # input tokens at the longest length, unless the number of targets is given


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

    @property
    def digest(self) -> str:
        """Equal for two runs when they are scored on the same tokens."""
        return hashlib.sha256(tagged.plain(self.sequences(self.span)).astype("<i8").tobytes()).hexdigest()[
            :16
        ]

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
    bodies = [model.at_length(max(wanted)).body for model in models]
    if asked is not None:
        for body in bodies:
            body.check_length(max(asked))
        return asked
    limits = [(_longest(split), "the longest held-out document") for split in splits]
    limits += [(body.max_length, "the encoding") for body in bodies if body.max_length]
    limit, cause = min(limits, default=(max(wanted), ""))
    lengths = [length for length in wanted if length <= limit] or [limit]
    if lengths != wanted:
        log.warning("Evaluating up to length %d only: %s allows %d.", lengths[-1], cause, limit)
    return lengths


def choose_targets(split: Split, lengths: Sequence[int], train_length: int, tokens: int | None) -> Targets:
    """About `tokens` targets, spread evenly over all that the longest length allows.

    They are the last half of the shortest context, so each has at least half of every context before it.
    Each such run of targets costs a pass at every length, so by default there are fewer at great lengths.
    """
    half = max(min(*lengths, train_length) // 2, 1)
    if tokens is None:
        tokens = min(DEFAULT_TOKENS, half * max(_DEFAULT_BUDGET // max(lengths), 1))
    require(tokens > 0, f"the number of target tokens must be positive, not {tokens}")
    require(
        max(lengths) <= _longest(split),
        f"no held-out document is long enough for length {max(lengths)}: the longest allows {_longest(split)}",
    )
    span = min(half, tokens)
    first_ends = split.offsets[:-1] + max(lengths) + 1
    counts = np.maximum((split.offsets[1:] - first_ends) // span + 1, 0)
    documents, places = statistics.spread(counts, -(-tokens // span))
    ends = first_ends[documents] + span * places
    return Targets(split, tuple(sorted(set(lengths))), span, ends)


def evaluate(subject: Subject, targets: Targets, progress: Progress = unwatched) -> Rows:
    """One row for each length. Losses are in nats a token, and a margin is half of a 95% interval."""
    contexts = sorted({*targets.lengths, min(subject.train_length, targets.lengths[-1])})
    parts = stages(progress, [n * subject.model.flops_per_token(n) for n in contexts])
    losses = {
        n: token_losses(subject.model, targets.sequences(n), part)
        for n, part in zip(contexts, parts, strict=True)
    }
    _, document = np.unique(targets.documents, return_inverse=True)
    counts = np.bincount(document) * targets.span
    size = int(subject.tokenizer.byte_lengths[tagged.plain(targets.sequences(targets.span)[:, 1:])].sum())

    def row(length: int) -> dict[str, Any]:
        scored, control = (losses[n][:, -targets.span :] for n in (length, min(length, subject.train_length)))
        sums, control_sums = (np.bincount(document, x.sum(axis=1)) for x in (scored, control))
        return {
            "run": subject.name,
            "length": length,
            "loss": float(scored.mean()),
            "loss_margin": statistics.clustered_margin(sums, counts),
            "perplexity": float(np.exp(scored.mean())),
            "bits_per_byte": float(scored.sum() / math.log(2) / size),
            "control_loss": float(control.mean()),
            "gain": float((control - scored).mean()),
            "gain_margin": statistics.clustered_margin(control_sums - sums, counts),
            "tokens": scored.size,
            "bytes": size,
            "documents": len(counts),
            "train_length": subject.train_length,
            "targets": targets.digest
            + ("" if subject.model.is_causal else ", masked")
            + ", parsed" * subject.model.needs_parse,
            "by_document": {"loss": (sums / counts).tolist(), "tokens": counts.tolist()},
            "by_position": _by_position(losses[length]),
        }

    return [row(length) for length in targets.lengths]


def compare(rows: Rows) -> Rows:
    """Adds each row's loss less the first run's, paired by document, where both have the same targets."""
    baselines = {(row["length"], row["targets"]): row for row in rows if row["run"] == rows[0]["run"]}

    def difference(row: dict[str, Any]) -> dict[str, Any]:
        baseline = baselines.get((row["length"], row["targets"]), row)
        if baseline is row:
            return {}
        counts = np.array(row["by_document"]["tokens"])
        sums = np.subtract(row["by_document"]["loss"], baseline["by_document"]["loss"]) * counts
        return {
            "baseline": baseline["run"],
            "difference": row["loss"] - baseline["loss"],
            "difference_margin": statistics.clustered_margin(sums, counts),
        }

    return [row | difference(row) for row in rows]


def _longest(split: Split) -> int:
    """The longest input that one document gives: its last token is only a target."""
    return int(np.diff(split.offsets).max()) - 1


def _by_position(losses: Float[np.ndarray, "runs length"]) -> list[dict[str, Any]]:
    """The mean loss over ranges of positions, two ranges to a doubling."""
    length = losses.shape[1]
    edges = sorted({0, length, *(round(2 ** (n / 2)) for n in range(4, 2 * length.bit_length()))})
    return [
        {"start": start, "stop": stop, "loss": float(np.nanmean(losses[:, start:stop]))}
        for start, stop in itertools.pairwise(edges)
        if stop <= length
    ]
