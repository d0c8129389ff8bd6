"""Results that were measured at several steps, as tables and figures against the tokens trained."""

import collections
import dataclasses
import math
from collections.abc import Iterator, Mapping, Sequence

from pe_jax.evaluation.results import IN_TRAINING, Result
from pe_jax.reports import groups
from pe_jax.reports.groups import Groups, Member, Training
from pe_jax.reports.tables import TOKENS, Cell, Grid, Table
from pe_jax.rows import Metric, Rows, Summary

_OF_THE_TASK = "training"  # stands for an evaluation's name, for the scores in a run's metrics
_SCORES = Summary(("field",), (Metric("value", "scores"),), title="During training")

_MOST_PANELS = 12
_MOST_STEPS = 8  # in a printed table


def tables(grouped: Groups, summaries: Mapping[str, Summary]) -> list[Table]:
    """A table for each metric that some run has at two steps or more. The tokens trained are its last key."""
    summaries = {_OF_THE_TASK: _SCORES, **summaries}
    joined = {
        name: [dataclasses.replace(member, results=list(_joined(member, summaries))) for member in members]
        for name, members in grouped.items()
    }
    along_tokens = {name: _along_tokens(summary) for name, summary in summaries.items()}
    return [table for table in groups.tables(joined, along_tokens) if _has_a_curve(table)]


def abridged(table: Table) -> tuple[Grid, Table]:
    """What is printed and what is plotted of a table that may have too many cells for either."""
    panels = list(dict.fromkeys(cell[:-1] for cell in table.cells))
    shown = panels
    if len(panels) > _MOST_PANELS:
        means = [panel for panel in panels if panel[0] == "mean"]  # as over RULER's tasks
        shown = (means or panels)[:_MOST_PANELS]
    plotted = _with_cells(table, [cell for cell in table.cells if cell[:-1] in shown])

    budgets = sorted({cell[-1] for cell in plotted.cells}, reverse=True)
    sampled = budgets[:: math.ceil(len(budgets) / _MOST_STEPS)]
    printed = _with_cells(plotted, [cell for cell in plotted.cells if cell[-1] in sampled])
    grid = printed.grid()
    if printed.cells != table.cells:
        grid = grid._replace(note=f"{grid.note} This is a selection; report.csv has every figure.".strip())
    return grid, plotted


def _joined(member: Member, summaries: Mapping[str, Summary]) -> Iterator[Result]:
    """One result for each question and its targets, with the rows of every step. Unlike targets stay apart."""
    if (training := member.training) is None:
        return
    rows_of: dict[tuple, Rows] = collections.defaultdict(list)
    for result in [*member.earlier, *member.results]:
        if result.settings != IN_TRAINING and result.step is not None:
            summary, tokens = summaries[result.evaluation], result.step * training.tokens_per_step
            keys = [*summary.by, *(metric.key for metric in summary.metrics)]
            for row in map(summary.relabel, summary.select(result.rows)):
                figures = {key: row[key] for key in keys if key in row}
                rows_of[result.question, result.targets].append(figures | {TOKENS: tokens})
    for ((evaluation, settings, variant), targets), rows in rows_of.items():
        yield Result(member.name, evaluation, settings, variant, None, targets, rows)

    if rows := _scores_in_metrics(training):
        targets = [result.targets or "" for result in member.results if result.settings == IN_TRAINING]
        yield Result(member.name, _OF_THE_TASK, "", None, None, " ".join(sorted(targets)) or None, rows)


def _scores_in_metrics(training: Training) -> Rows:
    """Of the task's own evaluations, which store their rows only for the latest step."""
    return [
        {"field": name, "value": value, TOKENS: row["step"] * training.tokens_per_step}
        for row in training.curve
        for name, value in row.items()
        if ("/" in name or name.startswith(("validation_", "test_")))
        and not name.startswith(("epochs/", "eval/"))
    ]


def _along_tokens(summary: Summary) -> Summary:
    titles = [f"{metric.title or metric.key.replace('_', ' ')} by {TOKENS}" for metric in summary.metrics]
    metrics = [metric._replace(title=title) for metric, title in zip(summary.metrics, titles, strict=True)]
    return Summary((*summary.by, TOKENS), tuple(metrics), title=summary.title)


def _has_a_curve(table: Table) -> bool:
    return any(len({cell[-1] for cell in estimates}) > 1 for estimates in table.estimates.values())


def _with_cells(table: Table, cells: Sequence[Cell]) -> Table:
    estimates = {
        group: {cell: row[cell] for cell in cells if cell in row} for group, row in table.estimates.items()
    }
    return dataclasses.replace(table, estimates={group: row for group, row in estimates.items() if row})
