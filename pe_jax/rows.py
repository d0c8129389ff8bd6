"""The rows that an evaluation gives, and how a report summarises them."""

import statistics
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

Row = dict[str, Any]  # of plain values, with the model's name under "run"
Rows = list[Row]


class Metric(NamedTuple):
    key: str
    title: str | None = None
    reduce: Callable[[Sequence[float]], float] = statistics.fmean  # a run's rows that share a cell


# What any row may count, beside its figures. A report shows each that is not zero.
COUNTS = (
    Metric("cut", "items cut", max),
    Metric("left_out", "left out", max),
    Metric("longer", "items longer than in training", max),
)


class Summary(NamedTuple):
    """What a report takes from an evaluation: a table for each metric, with a cell for each value of `by`.

    Attributes:
        relabel: What is done to each row first.
        title: What captions call the evaluation, if not by its name.
        select: Makes the rows to tabulate from those of one model, before `relabel`.
        others: More tables of the same results, with other keys.
    """

    by: tuple[str, ...]
    metrics: tuple[Metric, ...]
    relabel: Callable[[Row], Row] = dict
    title: str | None = None
    select: Callable[[Rows], Rows] = list
    others: tuple[Any, ...] = ()
