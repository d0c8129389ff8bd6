"""Sorts runs into groups that differ only in their seed, and says what makes a comparison unfair."""

import collections
import dataclasses
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from pe_jax.evaluation import labels
from pe_jax.evaluation.results import IN_TRAINING, Result, distinct
from pe_jax.reports import naming
from pe_jax.reports.tables import TOKENS, Estimate, Grid, Seed, Table, in_words, summarise
from pe_jax.rows import COUNTS, Metric, Row, Rows, Summary

UNFINISHED, DIVERGED = "unfinished at step", "diverged at step"


class Tuning(NamedTuple):
    """The values of some settings that were tried for a group, each with its figure on validation data."""

    keys: tuple[str, ...]
    measure: str
    tried: dict[tuple[Any, ...], Estimate]
    chosen: tuple[Any, ...]

    @property
    def settings(self) -> dict[str, Any]:
        return dict(zip(self.keys, self.chosen, strict=True))


@dataclasses.dataclass(frozen=True)
class Training:
    """How a run was trained. `settings` has every key that can change the result, but the seed."""

    settings: dict[str, Any]
    seed: int
    tokenizer: str
    data: str
    parameters: int
    tokens: int = 0  # trained on so far
    curve: Rows = dataclasses.field(default_factory=list)  # each with a step and a loss
    loss: str | None = None  # what that loss is
    parent: str | None = None  # the seeds of the model that it started from, which count as its own
    history: tuple[str, ...] = ()  # how it differs from a run that was trained straight to its end
    arm: str = ""
    length: int | None = None  # the longest that it was trained at
    tuning: Tuning | None = None
    optimizer: dict[str, str] | None = None  # the description of an Optax transformation of the user's own
    tokens_per_step: int = 1


@dataclasses.dataclass(frozen=True)
class Member:
    """A model, with its results."""

    name: str
    results: Sequence[Result]
    training: Training | None = None
    repeats: tuple[str, ...] = ()  # the names of runs that are this one again, seed and all
    earlier: Sequence[Result] = ()  # of the steps before that of `results`


Groups = dict[str, list[Member]]


def group(members: Sequence[Member]) -> Groups:
    """A group is named by its arm, and by what else tells it from the others. A model from elsewhere stands alone."""
    groups: dict[object, dict[object, Member]] = collections.defaultdict(dict)
    for member in members:
        run = member.training
        seeds = groups[(run.arm, repr(sorted(run.settings.items())), run.history) if run else member.name]
        seed = (run.seed, run.parent) if run else None
        if first := seeds.get(seed):
            joined = distinct([*member.results, *first.results])
            earlier = distinct([*member.earlier, *first.earlier])
            repeats = (*first.repeats, member.name)
            member = dataclasses.replace(first, results=joined, repeats=repeats, earlier=earlier)
        seeds[seed] = member
    grouped = [list(seeds.values()) for seeds in groups.values()]
    firsts = [seeds[0] for seeds in grouped]
    words = iter(naming.of_groups([(x.training.arm, x.training.settings) for x in firsts if x.training]))
    names = [", ".join([*next(words), *x.training.history]) if x.training else x.name for x in firsts]
    return dict(zip(labels.numbered(names, "{} ({})"), grouped, strict=True))


def warnings(groups: Groups) -> Iterator[str]:
    trained = trainings(groups)
    differences = {
        "tokenizer": "tokenizer",
        "data": "data",
        "tokens": "budget, in tokens",
        "loss": "training loss",
    }
    for key, what in differences.items():
        holders = collections.defaultdict(list)
        for name, runs in trained.items():
            for value in dict.fromkeys(getattr(run, key) for run in runs):
                holders[f"{value:,}" if key == "tokens" else value].append(name)
        if len(holders) > 1:
            listed = "; ".join(f"{value} for {' and '.join(names)}" for value, names in holders.items())
            yield f"The runs differ in {what}: {listed}."
    for member in (member for members in groups.values() for member in members if member.repeats):
        yield f"{' and '.join([member.name, *member.repeats])} have the same settings and seed, and count once."
    by_title = collections.defaultdict(list)
    for result in (result for members in groups.values() for member in members for result in member.results):
        by_title[f"{result.evaluation} ({in_words(result.settings) or 'by default'})"].append(result)
    for title, results in by_title.items():
        if len({result.targets for result in results}) > 1:
            yield f"In {title}, the runs were scored on different targets."
        if any(row.get("cut") for result in results for row in result.rows):
            yield f"In {title}, some items were cut."


def trainings(groups: Groups) -> dict[str, list[Training]]:
    trained = {
        name: [member.training for member in members if member.training] for name, members in groups.items()
    }
    return {name: runs for name, runs in trained.items() if runs}


def overview(groups: Groups) -> Grid:
    """It says what each group's loss is, unless all have one kind."""
    trained = trainings(groups)
    differ, rows = len({runs[0].loss for runs in trained.values()}) > 1, []
    for name, runs in trained.items():
        loss = Estimate.of([run.curve[-1]["loss"] if run.curve else math.nan for run in runs])
        seeds = " ".join(map(str, sorted(run.seed for run in runs)))
        sizes = f"{runs[0].parameters:,}", f"{runs[0].tokens:,}"
        rows.append([name, seeds, *sizes, str(loss), *[str(runs[0].loss)] * differ])
    header = ["group", "seed numbers", "parameters", "training tokens", "last batch's loss"]
    note = "The loss is the mean over seeds, \u00b1 their standard deviation."
    has_spread = any(len(runs) > 1 for runs in trained.values())
    return Grid("The runs", header + ["which is"] * differ, rows, 1, note * has_spread)


def differing(groups: Groups) -> Grid:
    """Every setting in which the groups differ. It has no rows if their names say as much."""
    firsts = {name: runs[0] for name, runs in trainings(groups).items()}
    settings = [run.settings | (run.tuning.settings if run.tuning else {}) for run in firsts.values()]
    words_of = {
        name: list(words.values()) for name, words in zip(firsts, naming.labels(settings), strict=True)
    }
    is_needed = len(firsts) > 1 and any(
        word not in name for name, words in words_of.items() for word in words
    )
    rows = [[name, ", ".join(words)] for name, words in words_of.items()]
    return Grid("The settings in which the runs differ", ["group", "settings"], rows * is_needed, 2)


def curves(groups: Groups) -> Table:
    """The training loss by the tokens trained."""

    def rows(run: Training) -> Rows:
        return [{"loss": row["loss"], TOKENS: row["step"] * run.tokens_per_step} for row in run.curve]

    seeds = {
        name: [Seed(n, rows(run)) for n, run in enumerate(runs)] for name, runs in trainings(groups).items()
    }
    return summarise("training", "", Summary((TOKENS,), (Metric("loss"),)), seeds)[0]


def tables(groups: Groups, summaries: Mapping[str, Summary]) -> list[Table]:
    """Only results of one evaluation with the same settings share a table. Each variant is a group of its own."""
    scored: dict[tuple[str, str], dict[str, list[tuple[Result, Seed]]]] = collections.defaultdict(dict)
    for name, members in groups.items():
        for member, key in zip(members, _pairing(members), strict=True):
            for result in sorted(member.results, key=lambda result: result.variant or ""):
                label = f"{name} + {result.variant}" if member.training and result.variant else name
                seed = Seed(key, result.rows, result.targets, _trained_at(result.rows[0], member.training))
                scored[result.evaluation, result.settings].setdefault(label, []).append((result, seed))
    summarised = []
    for evaluation, summary in summaries.items():
        variations = [settings for name, settings in scored if name == evaluation]
        for settings in sorted(variations, key=lambda settings: (settings != IN_TRAINING, settings)):
            seeds = _alike(scored[evaluation, settings])
            summarised += summarise(evaluation, settings, _with_counts(summary, seeds), seeds)
    return [table for table in summarised if table.estimates]


def _trained_at(row: Row, training: Training | None) -> int | None:
    return row.get("train_length") or row.get("train_size") or (training.length if training else None)


def _pairing(members: Sequence[Member]) -> list[object]:
    """What each run is paired by: its seed, and that of its parent too where runs of the group share a seed."""
    runs = [member.training for member in members]
    is_enough = len({run and run.seed for run in runs}) == len(runs)
    return [run and (run.seed if is_enough else (run.seed, run.parent)) for run in runs]


def _alike(by_group: Mapping[str, list[tuple[Result, Seed]]]) -> dict[str, list[Seed]]:
    """Each group's seeds. A group is split where they differ in step or in targets."""
    parts = collections.defaultdict(list)
    all_targets = dict.fromkeys(result.targets for scored in by_group.values() for result, _ in scored)
    numbers = {targets: number for number, targets in enumerate(filter(None, all_targets), 1)}
    for name, scored in by_group.items():
        for result, seed in scored:
            marks = []
            if any(other.step != result.step for other, _ in scored):
                marks.append(f"step {result.step}")
            if any(other.targets != result.targets for other, _ in scored):
                marks.append(f"targets {numbers.get(result.targets or '', 'unknown')}")
            parts[f"{name} ({', '.join(marks)})" if marks else name].append(seed)
    return parts


def _with_counts(summary: Summary, by_group: Mapping[str, list[Seed]]) -> Summary:
    rows = [row for seeds in by_group.values() for seed in seeds for row in seed.rows]
    counts = [count for count in COUNTS if any(row.get(count.key) for row in rows)]
    return summary._replace(metrics=(*summary.metrics, *counts))
