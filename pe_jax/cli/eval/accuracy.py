"""Asks each run its own task's held-out problems, and counts the answers that are exactly right."""

import argparse
import dataclasses

from pe_jax.cli.eval import subjects, views
from pe_jax.errors import UserError
from pe_jax.evaluation import accuracy, plots
from pe_jax.evaluation.report.tables import Metric, Summary
from pe_jax.evaluation.subject import Progress, Rows, Subject
from pe_jax.tasks.problems import Problems
from pe_jax.training.sources import Source

VIEW = views.View(
    "accuracy",
    columns={
        "run": "",
        "split": "",
        "lengths": "",
        "accuracy": ".3f",
        "standard_error": ".3f",
        "loss": ".3f",
        "items": ",",
    },
    plot=plots.accuracy,
    summary=Summary(("split", "lengths"), (Metric("accuracy"), Metric("loss", "loss on the answer"))),
    condense=accuracy.overall,
)


def main(arguments: argparse.Namespace) -> None:
    split = arguments.split or "test"
    with subjects.opened(arguments) as models:
        tasks = {source: _task(source, arguments.longest, arguments.problems) for source in models}
        problems = {s: accuracy.problems(task, split, s.abstract_model()) for s, task in tasks.items()}

        def evaluate(source: Source, subject: Subject, progress: Progress) -> Rows:
            return accuracy.evaluate(subject, tasks[source], {split: problems[source]}, progress)

        subjects.measure(arguments, VIEW, models, evaluate)


def _task(source: Source, longest: int | None, count: int | None) -> Problems:
    if not isinstance(task := source.task(), Problems):
        raise UserError(f"{source.name} was not trained on problems with answers, such as indirect_indexing")
    changes = {"test_length": longest or task.config.test_length, "held_out": count or task.config.held_out}
    return type(task)(dataclasses.replace(task.config, **changes), task.data, task.length)
