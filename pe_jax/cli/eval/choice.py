"""Asks which answer is the likeliest, in PIQA, ARC, HellaSwag or the Children's Book Test."""

import argparse
import functools

from pe_jax.cli.eval import subjects, views
from pe_jax.data.benchmarks import choice
from pe_jax.evaluation import benchmarks, plots
from pe_jax.evaluation.report.tables import Metric, Summary

VIEW = views.View(
    "choice",
    columns={
        "run": "",
        "benchmark": "",
        "accuracy": ".3f",
        "standard_error": ".3f",
        "normalised": ".3f",
        "chance": ".3f",
        "items": ",",
        "cut": ",",
    },
    plot=functools.partial(plots.dots, key="benchmark", value="accuracy", error="standard_error"),
    summary=Summary(
        ("benchmark",), (Metric("accuracy"), Metric("normalised", "accuracy, normalised by length"))
    ),
)


def main(arguments: argparse.Namespace) -> None:
    found = [
        each._replace(questions=each.questions[: arguments.limit]) for each in choice.read(arguments.data)
    ]
    subjects.measure_each(arguments, VIEW, benchmarks.choice, found, context=arguments.context)
