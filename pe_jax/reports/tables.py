"""From rows of results to tables of the mean and the spread over seeds."""

import collections
import dataclasses
import math
import re
import statistics
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

from pe_jax import values
from pe_jax.rows import Metric, Rows, Summary

Cell = tuple[Any, ...]  # a value for each key of a table's `by`

TOKENS = "tokens"  # the key of a table that runs along the tokens trained

_MOST_COLUMNS = 8

# The measures of which less, or more, is better. Any other has no best.
_LOWER = "error longppl loss pseudo_loss perplexity bits_per_byte word_perplexity byte_perplexity"
_HIGHER = (
    "accuracy normalised acc acc_norm exact_match log_likelihood gain pseudo_gain reciprocal_rank "
    "f1 matthews pearson spearman bleu chrf++"
)


class Seed(NamedTuple):
    """The rows of one model of a group. Those of two groups with one `key` are a pair; None pairs with any."""

    key: Hashable
    rows: Rows
    targets: str | None = None
    train_length: int | None = None


class Estimate(NamedTuple):
    mean: float
    spread: float | None  # the standard deviation, or half of a difference's interval. One seed has none
    seeds: int

    @classmethod
    def of(cls, samples: Sequence[float]) -> "Estimate":
        """A seed that diverged makes the estimate NaN or infinite. It is never left out."""
        mean, count = sum(samples) / len(samples), len(samples)
        spread = math.hypot(*(x - mean for x in samples)) / math.sqrt(count - 1) if count > 1 else None
        return cls(mean, spread, count)

    def __str__(self) -> str:
        return self.written("z.3f")

    def written(self, spec: str) -> str:
        spread = "" if self.spread is None else f" \u00b1 {self.spread:{spec.lstrip('+')}}"
        return f"{self.mean:{spec}}{spread}"


class Grid(NamedTuple):
    """A table as text. The first `labels` columns name a row, and the rest hold figures."""

    title: str
    header: list[str]
    rows: list[list[str]]
    labels: int
    note: str = ""  # how to read the figures
    bold: frozenset[tuple[int, int]] = frozenset()  # rows and columns


@dataclasses.dataclass(frozen=True)
class Table:
    """One metric of one evaluation: an estimate for each group of seeds, at each value of the keys `by`.

    Attributes:
        subject: What the caption calls the evaluation.
        key: Of the metric, in the rows.
        samples: What the estimates were made from, by each `Seed.key`.
        targets: The digest of what each group was scored on, where that is known.
        train_lengths: Of each group.
        baseline: The group that the estimates are differences from, if they are.
        chosen: If the cells are values of a setting, the one that was taken for each group.
    """

    evaluation: str
    settings: str
    metric: str
    by: tuple[str, ...]
    estimates: dict[str, dict[Cell, Estimate]]
    subject: str = ""
    key: str = ""
    samples: dict[str, dict[Cell, dict[Hashable, float]]] = dataclasses.field(default_factory=dict)
    targets: dict[str, str] = dataclasses.field(default_factory=dict)
    train_lengths: dict[str, int] = dataclasses.field(default_factory=dict)
    baseline: str | None = None
    chosen: dict[str, Cell] = dataclasses.field(default_factory=dict)

    @property
    def is_along_tokens(self) -> bool:
        return self.by[-1:] == (TOKENS,)

    @property
    def quantity(self) -> str:
        """The metric, less any end that only tells its table from another."""
        return self.metric.removesuffix(f" by {self.by[-1]}") if self.by else self.metric

    @property
    def title(self) -> str:
        keys = " and ".join(key.replace("_", " ") + " trained" * (key == TOKENS) for key in self.by)
        title = f"{self.subject or self.evaluation.capitalize()}: {self.quantity}"
        title += f" by {keys}" * bool(keys)
        title += f", minus that of {self.baseline}" * bool(self.baseline)
        return title + (f" ({in_words(self.settings)})" if self.settings else "")

    @property
    def cells(self) -> list[Cell]:
        """Names keep the order that they came in, and numbers rise."""
        cells = list(dict.fromkeys(cell for row in self.estimates.values() for cell in row))
        order = {value: place for place, value in enumerate(dict.fromkeys(x for cell in cells for x in cell))}
        return sorted(cells, key=lambda cell: [order[x] if isinstance(x, str) else x for x in cell])

    def with_rows(self, names: Mapping[str, str]) -> "Table":
        """Only the groups in `names`, in that order, and under the names that it gives them."""
        changes: dict[str, Any] = {
            field: {new: old[name] for name, new in names.items() if name in old}
            for field in ("estimates", "samples", "targets", "train_lengths", "chosen")
            for old in [getattr(self, field)]
        }
        return dataclasses.replace(self, **changes)

    def words(self, cell: Cell) -> list[str]:
        spellings: dict[str, Any] = {"length": values.short, "position": values.short, TOKENS: "{:,}".format}
        return [spellings.get(key, str)(x) for key, x in zip(self.by, cell, strict=True)]

    def grid(self) -> Grid:
        """A row for each group, unless that would be too wide."""
        cells, groups, spec = self.cells, list(self.estimates), self._spec()
        figures = [
            [estimates[cell].written(spec) if cell in estimates else "-" for cell in cells]
            for estimates in self.estimates.values()
        ]
        seeds = [_seeds(estimates) for estimates in self.estimates.values()]
        count = "pairs" if self.baseline else "seeds"
        best = [(groups.index(group), n) for n, cell in enumerate(cells) for group in self._best(cell)]
        note = self._note(bool(best))
        if len(cells) <= _MOST_COLUMNS:
            names = [self._heading(cell) for cell in cells]
            rows = [[group, n, *row] for group, n, row in zip(groups, seeds, figures, strict=True)]
            bold = frozenset((group, 2 + cell) for group, cell in best)
            return Grid(self.title, ["group", count, *names], rows, 1, note, bold)
        rows = [[*self.words(cell), *row] for cell, *row in zip(cells, *figures, strict=True)]
        rows.append([count, *[""] * (len(self.by) - 1), *seeds])
        bold = frozenset((cell, len(self.by) + group) for group, cell in best)
        return Grid(self.title, [*self.by, *groups], rows, len(self.by), note, bold)

    def _heading(self, cell: Cell) -> str:
        words = self.words(cell)
        if self.is_along_tokens:
            words.insert(-1, "after")
        return " ".join(words) or self.metric

    def _spec(self) -> str:
        """Differences get a fourth place if most of their intervals need it."""
        if not self.baseline:
            return "z.3f"
        margins = list(filter(None, self._spreads()))
        return "+z.4f" if margins and statistics.median(margins) < 0.005 else "+z.3f"

    def _spreads(self) -> list[float | None]:
        return [estimate.spread for row in self.estimates.values() for estimate in row.values()]

    def _best(self, cell: Cell) -> list[str]:
        """Those that tie as they are printed are all best, unless all tie. Unlike targets have no best."""
        if self.chosen:
            return [group for group, chosen in self.chosen.items() if chosen == cell]
        measure = cell[:-1] if self.is_along_tokens else cell
        sign = 0 if self.baseline or len(set(self.targets.values())) > 1 else direction(self.key, measure)
        means = {
            group: sign * round(row[cell].mean, 3) for group, row in self.estimates.items() if cell in row
        }
        top = max(filter(math.isfinite, means.values()), default=None)
        winners = [group for group, mean in means.items() if mean == top]
        return winners if sign and len(winners) < len(means) else []

    def _note(self, has_bold: bool) -> str:
        has_spread = any(spread is not None for spread in self._spreads())
        if self.baseline:
            interval = ", \u00b1 half of its 95% interval." if has_spread else ". One pair gives no interval."
            return "The mean difference between runs of the same seed" + interval
        note = "The mean over seeds, \u00b1 their standard deviation." * has_spread
        return (note + f" The {'chosen value' if self.chosen else 'best'} is in bold." * has_bold).strip()


def direction(key: str, cell: Cell = ()) -> int:
    """1 if more is better, -1 if less is, and otherwise 0. A `score` or a `value` is of what its cell names."""
    if key in ("score", "value") and cell:
        if isinstance(cell[-1], int):  # a length, in RULER
            return 1
        key = str(cell[-1]).rpartition(" ")[2].partition(",")[0].lower()
    return (key in _HIGHER.split()) - (key in _LOWER.split())


def flags(settings: str) -> list[tuple[str, str]]:
    """The name and the value of each option in a result's settings."""
    _, *parts = re.split(r"(?:^| )--([a-z][a-z\d-]*) ", settings)
    return list(zip(parts[::2], parts[1::2], strict=True))


def in_words(settings: str) -> str:
    """
    >>> in_words("--lengths 128,1k --length-penalty 0.5")
    'lengths 128, 1k; length penalty 0.5'
    """
    words = (f"{name.replace('-', ' ')} {re.sub(', ?', ', ', value)}" for name, value in flags(settings))
    return "; ".join(words) or settings


def summarise(
    evaluation: str, settings: str, summary: Summary, groups: Mapping[str, list[Seed]]
) -> list[Table]:
    """A table for each metric, from the rows of each seed of each group."""

    def samples(metric: Metric, seeds: list[Seed]) -> dict[Cell, dict[Hashable, float]]:
        by_cell: dict[Cell, dict[Hashable, float]] = collections.defaultdict(dict)
        for seed in seeds:
            numbers = collections.defaultdict(list)
            for row in map(summary.relabel, summary.select(seed.rows)):
                if metric.key in row:
                    cell = tuple(row[key] for key in summary.by)
                    numbers[cell].append(math.nan if row[metric.key] is None else row[metric.key])
            for cell in numbers:
                by_cell[cell][seed.key] = metric.reduce(numbers[cell])
        return dict(by_cell)

    def table(metric: Metric) -> Table:
        by_group = {group: by_cell for group, seeds in groups.items() if (by_cell := samples(metric, seeds))}
        firsts = {group: groups[group][0] for group in by_group}
        estimates = {
            group: {cell: Estimate.of(list(by_seed.values())) for cell, by_seed in by_cell.items()}
            for group, by_cell in by_group.items()
        }
        return Table(
            evaluation,
            settings,
            metric.title or metric.key.replace("_", " "),
            summary.by,
            estimates,
            subject=summary.title or "",
            key=metric.key,
            samples=by_group,
            targets={group: seed.targets for group, seed in firsts.items() if seed.targets},
            train_lengths={group: seed.train_length for group, seed in firsts.items() if seed.train_length},
        )

    tables = [table(metric) for metric in summary.metrics]
    for other in summary.others:
        tables += summarise(evaluation, settings, other._replace(title=summary.title), groups)
    return tables


def _seeds(estimates: Mapping[Any, Estimate]) -> str:
    counts = sorted({estimate.seeds for estimate in estimates.values()})
    return str(counts[0]) if len(counts) == 1 else f"{counts[0]} to {counts[-1]}"
