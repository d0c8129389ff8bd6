"""Exact match on a task's own held-out problems, by their length."""

import collections
import dataclasses
import functools
import itertools
import re
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from pe_jax import options
from pe_jax.digests import sha256_of_examples
from pe_jax.errors import require
from pe_jax.evaluation import base, plots, scoring, statistics
from pe_jax.evaluation.base import Job, ModelSource, Progress, View, no_progress
from pe_jax.evaluation.loaded import LoadedModel
from pe_jax.models.language import LanguageModel
from pe_jax.rows import Metric, Rows, Summary
from pe_jax.tasks.problems import HELD_OUT, Problem, Problems

TRAINED, LONGER = "as trained", "longer"


def problems(task: Problems, split: str, model: LanguageModel) -> list[Problem]:
    """The split's distinct problems, from short to long. Raises if the model's encoding cannot hold them."""
    require(found := task.asked(split), f"the {split} split has too few problems: allow longer ones")
    longest = max(len(problem.tokens) for problem in found) - 1
    model.at_length(longest).body.check_length(longest)
    return sorted(found, key=lambda problem: problem.length)


def evaluate(
    loaded: LoadedModel,
    task: Problems,
    split: str,
    asked: Sequence[Problem],
    progress: Progress = no_progress,
) -> Rows:
    """One row for each length. An answer is right if greedy decoding would give its every token."""
    requests = [scoring.Request(problem.tokens, problem.start) for problem in asked]
    results, rows = iter(scoring.score(loaded.model, requests, progress)), []
    for length, members in itertools.groupby(asked, key=lambda problem: problem.length):
        scored = [next(results) for _ in members]
        row = {
            "run": loaded.name,
            "task": task.config.name,
            "split": split,
            "length": length,
            "lengths": TRAINED if length <= task.config.max_length else LONGER,
            "loss": -float(np.mean([each.log_likelihood for each in scored])),
        }
        rows.append(row | statistics.accuracy([each.is_greedy.all() for each in scored]))
    return rows


def overall(rows: Rows) -> Rows:
    """For each run and split, one row for the lengths that training had, and one for any longer."""
    groups = collections.defaultdict(list)
    for row in rows:
        groups[row["run"], row["split"], row["lengths"]].append(row)
    return [
        statistics.with_mean(own, "length", "loss")[-1] | {"split": split, "lengths": lengths}
        for (_, split, lengths), own in groups.items()
    ]


def plot(rows: Rows) -> Figure:
    """Exact match on the last of the splits, as a mean over a sweep's seeds. Lengths past training are shaded."""
    rows = [
        row | {"run": re.sub(r"\b(name|seed)=\w+,?", "", row["run"]).strip(",/") or row["run"]}
        for row in rows
        if row["split"] == rows[-1]["split"]
    ]
    means = sorted(statistics.means(rows, ("task", "length"), "accuracy"), key=lambda row: row["length"])
    figure = plots.panels(means, "task", "run", "length", {"accuracy": f"exact match ({rows[0]['split']})"})
    for task, axes in zip(plots.distinct(means, "task"), figure.axes, strict=False):
        axes.set_ylim(-0.03, 1.03)
        if longer := [row["length"] for row in rows if (row["task"], row["lengths"]) == (task, LONGER)]:
            axes.axvspan(min(longer) - 0.5, max(longer) + 0.5, color="whitesmoke", zorder=0)
    return figure


class Accuracy(base.ScaledModelEvaluation):
    split: str = options.split("to ask", "test")
    longest: int | None = options.count(
        "the length of the longest problem (default: task.test_length)", most=2**16
    )
    problems: int | None = options.count("how many to ask (default: task.held_out)", most=2**20)

    view = View(
        {"run": "", "split": "", "lengths": "", "accuracy": ".3f", "standard_error": ".3f"}
        | {"loss": ".3f", "items": ","},
        plot,
        Summary(
            ("split", "lengths"), (Metric("accuracy"), Metric("loss", "loss on the answer")), title="Problems"
        ),
        table_rows=overall,
    )

    def jobs(self, models: Sequence[ModelSource]) -> Iterator[Job]:
        for source in models:
            require(
                isinstance(task := source.task(), Problems),
                f"{source.name} was not trained on problems with answers, such as indirect_indexing",
            )
            longest, count = self.longest or task.config.test_length, self.problems or task.config.held_out
            config = dataclasses.replace(task.config, test_length=longest, held_out=count)
            task = type(task)(config, task.data, task.length)
            options.require_room(count * task.most_tokens(config.longest), f"{count:,} such problems")
            asked = problems(task, self.split, source.abstract_model())
            targets = sha256_of_examples(asked)
            yield Job(source, targets, functools.partial(evaluate, task=task, split=self.split, asked=asked))

    @classmethod
    def in_training(cls, source: ModelSource, config: dict[str, Any]) -> list[dict[str, Any]]:
        return [{"split": split} for split in HELD_OUT]

    @staticmethod
    def scalars(rows: Rows) -> dict[str, float]:
        return {
            f"{row['split']}_accuracy": row["accuracy"] for row in overall(rows) if row["lengths"] == TRAINED
        }
