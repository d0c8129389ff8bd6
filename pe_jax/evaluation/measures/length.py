"""Length extrapolation: the same targets, scored with more and more context before them.

A loss that stays flat does not show that the context is used, since a model that ignores it stays flat
too. So each row also has a control: the same targets with the context cut to the training length.
"""

import dataclasses
import functools
import itertools
import logging
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from jaxtyping import Float, Int
from matplotlib.figure import Figure

from pe_jax import digests, options, values
from pe_jax.data import per_token
from pe_jax.data.prepared.dataset import Split
from pe_jax.errors import require
from pe_jax.evaluation import base, plots, scoring, statistics
from pe_jax.evaluation.base import Job, ModelSource, Progress, View, no_progress
from pe_jax.evaluation.loaded import LoadedModel
from pe_jax.models.language import LanguageModel
from pe_jax.rows import Metric, Row, Rows, Summary

log = logging.getLogger(__name__)

DEFAULT_TOKENS = 8192

_MULTIPLES = (1, 2, 4, 10)  # of the training length
_DEFAULT_BUDGET = 2**18  # input tokens at the longest length, unless the number of targets is given
_MASKED = ", masked"  # follows the digest of an encoder's targets
_FIGURES = "loss", "control_loss", "gain", "perplexity", "bits_per_byte"  # which mean another thing there
_MAIN_COLUMNS = "run corpus length loss pseudo_loss difference difference_margin perplexity pseudo_perplexity"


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

    def digest(self, model: LanguageModel) -> str:
        """Equal for two models when they are scored on the same tokens, in the same way."""
        tokens = self.ids().astype("<i8")
        way = _MASKED * (not model.is_causal) + ", parsed" * bool(model.given_inputs)
        return digests.sha256(tokens.tobytes(), 16) + way

    def ids(self) -> Int[np.ndarray, "runs span+1"]:
        """Each run's targets, after the token that comes before them."""
        return per_token.ids(self._ending(self.ends, self.span))

    def sequences(self, length: int) -> Int[np.ndarray, "passes length+1"]:
        """The inputs of `length` tokens whose last predictions are the targets, and the last target.

        A run that is over half of the length takes several passes.
        """
        back = np.arange(0, self.span, self._stride(length))[::-1]
        return self._ending((self.ends[:, None] - back).ravel(), length)

    def among(self, losses: Float[np.ndarray, "passes length"]) -> Float[np.ndarray, "runs span"]:
        """The targets' own losses, out of those of `sequences`."""
        return losses[:, -self._stride(losses.shape[1]) :].reshape(len(self.ends), -1)[:, -self.span :]

    def _stride(self, length: int) -> int:
        return min(self.span, _half(length))

    def _ending(self, ends: Int[np.ndarray, "passes"], length: int) -> Int[np.ndarray, "passes length+1"]:
        return np.stack([self.split.tokens[end - length - 1 : end] for end in ends])


def choose_lengths(
    asked: Sequence[int] | None, train_length: int, models: Sequence[LanguageModel], splits: Sequence[Split]
) -> Sequence[int]:
    """The lengths that were asked for, which every model must be able to represent.

    By default they are multiples of the training length, as far as the encodings and the documents allow.
    """
    wanted = [train_length * multiple for multiple in _MULTIPLES] if asked is None else asked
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


def choose_targets(
    split: Split, lengths: Sequence[int], train_length: int, tokens: int | None, span: int | None = None
) -> Targets:
    """About `tokens` targets, spread evenly over all that the longest length allows.

    They come in runs of `span`, by default half of the shortest context. Each target has at least half of every
    context before it. A run costs a pass at every length, so by default there are fewer at great lengths.
    """
    half = _half(min(*lengths, train_length))
    span = span or min(half, tokens or DEFAULT_TOKENS)
    tokens = tokens or max(span, min(DEFAULT_TOKENS, span * (_DEFAULT_BUDGET // max(lengths))))
    require(span <= tokens, f"a span of {span:,} targets is more than the {tokens:,} to score")
    reach = max(lengths) + (span if span > half else 0)  # a run's first pass may start that much sooner
    require(
        reach <= _longest(split),
        f"no held-out document is long enough for length {max(lengths)}{f' and a span of {span}' * (span > half)}: "
        f"the longest allows {_longest(split)}",
    )
    first_ends = split.offsets[:-1] + reach + 1
    counts = np.maximum((split.offsets[1:] - first_ends) // span + 1, 0)
    documents, places = statistics.evenly_spaced(counts, -(-tokens // span))
    options.require_room(
        len(places) * max(lengths), f"{span * len(places):,} targets at length {max(lengths):,}"
    )
    ends = first_ends[documents] + span * places
    return Targets(split, tuple(sorted(set(lengths))), span, ends)


def evaluate(loaded: LoadedModel, targets: Targets, progress: Progress = no_progress) -> Rows:
    """One row for each length. Losses are in nats a token, and a margin is half of a 95% interval."""
    contexts = sorted({*targets.lengths, min(loaded.train_length, targets.lengths[-1])})
    parts = base.split_progress(progress, [n * loaded.model.flops_per_token(n) for n in contexts])
    losses = {
        n: scoring.token_losses(loaded.model, targets.sequences(n), part)
        for n, part in zip(contexts, parts, strict=True)
    }
    _, document = np.unique(targets.documents, return_inverse=True)
    counts = np.bincount(document) * targets.span
    size = int(loaded.tokenizer.byte_lengths[targets.ids()[:, 1:]].sum())

    def row(length: int) -> dict[str, Any]:
        scored, control = (targets.among(losses[n]) for n in (length, min(length, loaded.train_length)))
        sums, control_sums = (np.bincount(document, x.sum(axis=1)) for x in (scored, control))
        return {
            "run": loaded.name,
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
            "train_length": loaded.train_length,
            "pseudo": not loaded.model.is_causal,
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


def relabel(row: Row) -> Row:
    """An encoder's figures come from a pseudo-likelihood, so tables show them under names of their own."""
    return {f"pseudo_{key}" if key in _FIGURES and _is_pseudo(row) else key: x for key, x in row.items()}


def along_the_longest(rows: Rows) -> Rows:
    """A row for each range of positions in one model's longest context. Its `position` is the range's last."""
    longest = max(_of_the_whole(rows), key=lambda row: row["length"], default={})
    about = {"targets": longest.get("targets")}
    return [about | {"position": x["stop"], "loss": x["loss"]} for x in longest.get("by_position", ())]


def plot(rows: Rows) -> Figure:
    """Loss by context length, beside each run's control, and loss by position in the longest context.

    Encoders have panels of their own.
    """
    rows = _of_the_whole(rows)
    kinds = sorted(set(map(_is_pseudo, rows)))
    figure = plots.new(10, 3.6 * len(kinds))
    styles = plots.styles_of(plots.distinct(rows, "run"))
    handles: dict[str, Any] = {}
    for is_pseudo, (left, right) in zip(kinds, figure.subplots(len(kinds), 2, squeeze=False), strict=True):
        panel_rows = [row for row in rows if _is_pseudo(row) == is_pseudo]
        for name, group in itertools.groupby(panel_rows, key=lambda row: row["run"]):
            run = list(group)
            arm, colour = styles[name]
            lengths, bins = [row["length"] for row in run], run[-1]["by_position"]
            (handles[arm],) = left.plot(lengths, [row["loss"] for row in run], marker="o", color=colour)
            left.plot(lengths, [row["control_loss"] for row in run], ":", color=colour)
            # The band is the gain's interval: where it leaves out the control, the extra context mattered.
            losses, margins = np.array([[row["loss"], row["gain_margin"] or 0] for row in run]).T
            left.fill_between(lengths, losses - margins, losses + margins, color=colour, alpha=0.15, lw=0)
            right.plot([b["stop"] for b in bins], [b["loss"] for b in bins], color=colour)

        label = "pseudo " * is_pseudo + "loss (nats a token)"
        left.set(title="The same targets, with more context", xlabel="context (tokens)", ylabel=label)
        right.set(title="Along the longest context", xlabel="position")
        for axes in (left, right):
            marks = plots.length_axis(axes, {row["train_length"] for row in panel_rows})
        plots.ticks(left, {row["length"]: values.short(row["length"]) for row in panel_rows})
    control = "context cut to the training length", left.plot([], [], ":", color="grey")[0]
    plots.legend(figure, [*handles.items(), control, *marks])
    return figure


def _of_the_whole(rows: Rows) -> Rows:
    """Less those of each corpus of a mixture."""
    return [row for row in rows if "corpus" not in row]


def _is_pseudo(row: Row) -> bool:
    return _MASKED in (row.get("targets") or "")


def _half(length: int) -> int:
    return max(length // 2, 1)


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


class Length(base.ScaledModelEvaluation):
    default_scoring = ("causal",)
    config_keys = "lengths", "tokens"

    data: str | None = options.held_out()
    lengths: tuple[int, ...] | None = options.lengths()
    tokens: int | None = options.count(
        "targets to score (default: 8k, or fewer at great lengths)", most=2**24
    )
    span: int | None = options.count(
        "targets in a row; more take fewer passes (default: half of the shortest length)",
        most=options.LONGEST,
    )
    scoring: tuple[str, ...] | None = options.scoring(default_scoring)
    parser: str | None = options.parser()

    view = View(
        {"run": "", "corpus": "", "length": ","}
        | dict.fromkeys(["loss", "pseudo_loss", "control_loss", "pseudo_control_loss"], ".3f")
        | {"gain": "+.3f", "pseudo_gain": "+.3f", "gain_margin": ".3f"}
        | {"difference": "+.3f", "difference_margin": ".3f", "perplexity": ".2f", "pseudo_perplexity": ".2f"}
        | {"bits_per_byte": ".3f", "pseudo_bits_per_byte": ".3f", "tokens": ",", "documents": ","},
        plot,
        Summary(
            ("length",),
            (
                Metric("loss"),
                Metric("gain", "gain over the cut context"),
                Metric("pseudo_loss"),
                Metric("pseudo_gain", "pseudo gain over the cut context"),
            ),
            relabel,
            title="Length extrapolation",
            select=_of_the_whole,
            others=(
                Summary(
                    ("length", "corpus"),
                    (Metric("loss", "loss by corpus"), Metric("pseudo_loss", "pseudo loss by corpus")),
                    relabel,
                    select=lambda rows: [row for row in rows if "corpus" in row],
                ),
                Summary(
                    ("position",),
                    (Metric("loss", "loss by position"), Metric("pseudo_loss", "pseudo loss by position")),
                    relabel,
                    select=along_the_longest,
                ),
            ),
        ),
        compare=compare,
        table_rows=lambda rows: list(map(relabel, rows)),
        after_training=_MAIN_COLUMNS.split(),
    )

    def jobs(self, models: Sequence[ModelSource]) -> Iterator[Job]:
        # The shortest training length sets the targets, so that all runs are scored on the same ones.
        train_length = min(source.train_length for source in models)
        shapes, splits = [s.abstract_model() for s in models], [s.text(self.data) for s in models]
        lengths = choose_lengths(self.lengths, train_length, shapes, splits)
        chosen = [choose_targets(split, lengths, train_length, self.tokens, self.span) for split in splits]
        if len({each.digest(shapes[0]) for each in chosen}) > 1:
            log.warning("These runs differ in tokenizer or data, so they are scored on different targets.")
        for source, model, targets in zip(models, shapes, chosen, strict=True):
            yield Job(source, targets.digest(model), functools.partial(evaluate, targets=targets))

    @staticmethod
    def scalars(rows: Rows) -> dict[str, float]:
        return {f"validation_loss/{row['length']}": row["loss"] for row in rows}
