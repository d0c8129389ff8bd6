"""Takes each group at its best value of a setting, such as the learning rate, by its figure on validation data."""

import collections
import dataclasses
import math
import statistics
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from pe_jax.errors import UserError, require, require_choice
from pe_jax.evaluation import labels
from pe_jax.evaluation.results import IN_TRAINING
from pe_jax.reports.groups import DIVERGED, UNFINISHED, Groups, Member, Training, Tuning, trainings
from pe_jax.reports.tables import Cell, Estimate, Table, direction
from pe_jax.rows import Summary

_Run = tuple[Member, Training]


class _Figure(NamedTuple):
    measure: str
    sign: int
    targets: str | None
    value: float


def best(members: Sequence[Member], keys: Sequence[str], summaries: Mapping[str, Summary]) -> list[Member]:
    """Of runs that differ only in `keys` and their seed, those with the best values, which leave their settings."""
    runs = [(member, member.training) for member in members if member.training]
    for key in keys:
        known = {name for _, training in runs for name in training.settings}
        require_choice(
            "key for --best", key, [name for name in known if name.endswith(f".{key}")] or sorted(known)
        )
    families: dict[object, dict[Cell, list[_Run]]] = collections.defaultdict(
        lambda: collections.defaultdict(list)
    )
    cells = zip(*(_column([training.settings.get(key) for _, training in runs]) for key in keys), strict=True)
    for (member, training), cell in zip(runs, cells, strict=True):
        others = {key: value for key, value in training.settings.items() if key not in keys}
        history = [event for event in training.history if not event.startswith((UNFINISHED, DIVERGED))]
        family = families[training.arm, repr(sorted(others.items())), *history]
        family[cell].append((member, dataclasses.replace(training, settings=others)))
    for place, key in enumerate(keys):
        is_swept = any(len({cell[place] for cell in family}) > 1 for family in families.values())
        require(is_swept, f"--best {key} has nothing to choose from: no runs differ in that alone. Sweep it")
    kept = []
    for family in families.values():
        tuning = _tune(family, tuple(keys), summaries)
        for member, training in family[tuning.chosen]:
            tuned = dataclasses.replace(training, tuning=tuning if _is_finished(training) else None)
            kept.append(dataclasses.replace(member, training=tuned))
    return kept + [member for member in members if not member.training]


def tables(groups: Groups) -> list[Table]:
    """What each choice was made from: a table for each measure."""
    by_measure: dict[str, dict[str, Tuning]] = collections.defaultdict(dict)
    for name, tuning in _tunings(groups).items():
        by_measure[tuning.measure][name] = tuning
    return [
        Table(
            "tuning",
            "",
            f"validation {measure}",
            tuple(key.rpartition(".")[2] for key in next(iter(tunings.values())).keys),
            {name: tuning.tried for name, tuning in tunings.items()},
            chosen={name: tuning.chosen for name, tuning in tunings.items()},
        )
        for measure, tunings in by_measure.items()
    ]


def warnings(groups: Groups) -> Iterator[str]:
    tunings = _tunings(groups)
    for name, tuning in tunings.items():
        for (key, chosen), tried in zip(
            tuning.settings.items(), zip(*tuning.tried, strict=True), strict=True
        ):
            if len(set(tried)) == 1:
                yield f"{name} was trained with only one {key}, {chosen}."
            elif not isinstance(chosen, str) and chosen in (min(tried), max(tried)):
                beyond = "lower" if chosen == min(tried) else "higher"
                yield f"The best {key} of {name}, {chosen}, is at the edge of the grid. Try a {beyond} one."
    if len(sizes := {len(tuning.tried) for tuning in tunings.values()} - {1}) > 1:
        yield f"The groups were not tuned alike: they had from {min(sizes)} to {max(sizes)} tries."


def _tunings(groups: Groups) -> dict[str, Tuning]:
    return {name: runs[0].tuning for name, runs in trainings(groups).items() if runs[0].tuning}


def _column(values: list[Any]) -> list[Any]:
    """A setting's values: numbers if all are, and otherwise text."""
    if all(type(value) in (int, float) for value in values):
        return values
    label_of = labels.readable(map(str, values))
    return [label_of[str(value)] for value in values]


def _is_finished(training: Training) -> bool:
    return not any(event.startswith((UNFINISHED, DIVERGED)) for event in training.history)


def _tune(
    family: Mapping[Cell, list[_Run]], keys: tuple[str, ...], summaries: Mapping[str, Summary]
) -> Tuning:
    """Only the seeds that every value has count. A value at which one of those did not finish is never the best."""
    figures = {
        cell: {(run.seed, run.parent): _figure(member, run, summaries) for member, run in runs}
        for cell, runs in family.items()
    }
    where = f"--best cannot choose among {next(iter(family.values()))[0][0].name} and its like"
    seeds = set.intersection(*map(set, figures.values()))
    require(seeds, f"{where}: no seed was trained with every value")
    known = [figure for by_seed in figures.values() for seed in seeds if (figure := by_seed[seed])]
    measures, targets = {figure[:2] for figure in known}, {figure.targets for figure in known} - {None}
    require(len(measures) < 2 and len(targets) < 2, f"{where}: they were validated on different data")
    tried = {
        cell: Estimate.of(
            [figure.value if figure else math.nan for seed, figure in by_seed.items() if seed in seeds]
        )
        for cell, by_seed in figures.items()
    }
    finite = sorted(cell for cell, estimate in tried.items() if math.isfinite(estimate.mean))
    require(finite, f"{where}: at no value have all their seeds finished")
    ((measure, sign),) = measures
    return Tuning(keys, measure, tried, max(finite, key=lambda cell: sign * tried[cell].mean))


def _figure(member: Member, training: Training, summaries: Mapping[str, Summary]) -> _Figure | None:
    """What training measured last on the validation split, nearest to its own length: a loss, or else a score."""
    if not _is_finished(training):
        return None
    results = {result.evaluation: result for result in member.results if result.settings == IN_TRAINING}
    for evaluation in (name for name in summaries if name in results):
        summary = summaries[evaluation]
        selected = summary.select(results[evaluation].rows)
        rows = [summary.relabel(row) for row in selected if row.get("split", "validation") == "validation"]
        if rows and "length" in summary.by:
            lengths = [row["length"] for row in rows]
            nearest = min(lengths, key=lambda length: abs(math.log(length / (training.length or 1))))
            rows = [row for row in rows if row["length"] == nearest]
        by_measure = collections.defaultdict(list)
        for row, metric in ((row, metric) for row in rows for metric in summary.metrics if metric.key in row):
            name = row.get("metric", metric.key)
            if sign := direction(metric.key, (name,)):
                value = math.nan if row[metric.key] is None else row[metric.key]
                by_measure[name.replace("_", " "), sign].append(value)
        if by_measure:
            measure = min(by_measure, key=lambda pair: not pair[0].endswith("loss"))
            return _Figure(*measure, rows[0].get("targets"), statistics.fmean(by_measure[measure]))
    raise UserError(f"--best needs a figure on validation data, and {member.name} has none from its training")
