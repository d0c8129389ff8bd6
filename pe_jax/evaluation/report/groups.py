"""Sorts runs into groups that differ only in their seed, and says what makes a comparison unfair."""

import collections
import dataclasses
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from pe_jax.evaluation.report.tables import Estimate, Grid, Metric, Summary, Table, summarise
from pe_jax.evaluation.subject import Rows


@dataclasses.dataclass(frozen=True)
class Training:
    """How a run was trained. `settings` has every key that can change the result, but the seed."""

    settings: dict[str, Any]
    seed: int
    tokenizer: str
    data: str
    parameters: int
    tokens: int  # trained on so far
    curve: Rows  # each with a step and a loss
    loss: str | None = None  # what that loss is


@dataclasses.dataclass(frozen=True)
class Member:
    """A model's results, which each name their evaluation, settings and variant."""

    name: str
    rows: Rows
    training: Training | None = None


Groups = dict[str, list[Member]]


def group(members: Sequence[Member]) -> Groups:
    """A group is named by the settings that tell it from the others. A model from elsewhere stands alone."""
    every = [member.training.settings for member in members if member.training]
    keys = list(dict.fromkeys(key for settings in every for key in settings))
    differing = [key for key in keys if len({repr(settings.get(key)) for settings in every}) > 1]
    endings = collections.Counter(key.rpartition(".")[2] for key in keys)

    def label(key: str, value: Any) -> str:
        short = key.rpartition(".")[2]
        return str(value) if key == "model.encoding" else f"{short if endings[short] == 1 else key}={value}"

    groups = collections.defaultdict(list)
    for member in members:
        own = member.training.settings if member.training else {}
        named = sorted({"model.encoding", *differing} & own.keys(), key=lambda k: (k != "model.encoding", k))
        groups[", ".join(label(key, own[key]) for key in named) or member.name].append(member)
    return dict(groups)


def warnings(groups: Groups) -> Iterator[str]:
    trained = {name: [m.training for m in members if m.training] for name, members in groups.items()}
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
    for name, runs in trained.items():
        if len({run.seed for run in runs}) < len(runs):
            yield f"{name} has a seed twice, so its spread is too small."
    targets = collections.defaultdict(set)
    for row in (row for members in groups.values() for member in members for row in member.rows):
        targets[row["evaluation"], row["settings"]].add(row.get("targets"))
    for (evaluation, settings), digests in targets.items():
        if len(digests) > 1:
            yield f"In {evaluation} ({settings}), the runs were scored on different targets."


def overview(groups: Groups) -> Grid:
    rows = []
    for name, members in groups.items():
        if runs := [member.training for member in members if member.training]:
            loss = Estimate.of([run.curve[-1]["loss"] if run.curve else math.nan for run in runs])
            tokens = " to ".join(
                f"{n:,}" for n in sorted({f(run.tokens for run in runs) for f in (min, max)})
            )
            seeds = " ".join(map(str, sorted(run.seed for run in runs)))
            rows.append([name, seeds, f"{runs[0].parameters:,}", tokens, str(loss)])
    return Grid(
        "runs", ["group", "seed numbers", "parameters", "training tokens", "last batch's loss"], rows, 1
    )


def curves(groups: Groups) -> Table:
    """The training loss by step."""
    seeds = {name: [m.training.curve for m in own if m.training] for name, own in groups.items()}
    return summarise("training", "", Summary(("step",), (Metric("loss"),)), seeds)[0]


def tables(groups: Groups, summaries: Mapping[str, Summary]) -> list[Table]:
    """Only results of one evaluation with the same settings share a table. Each variant is a group of its own."""
    found: dict[tuple[str, str], dict[str, dict[int, Rows]]] = {}
    for name, members in groups.items():
        for seed, member in enumerate(members):
            for row in sorted(member.rows, key=lambda row: row["variant"] or ""):
                label = f"{name} + {row['variant']}" if member.training and row["variant"] else name
                by_group = found.setdefault((row["evaluation"], row["settings"]), {})
                by_group.setdefault(label, {}).setdefault(seed, []).append(row)
    return [
        table
        for evaluation, summary in summaries.items()
        for (own, settings), by_group in found.items()
        if own == evaluation
        for table in summarise(own, settings, summary, {k: list(v.values()) for k, v in by_group.items()})
        if table.estimates
    ]
