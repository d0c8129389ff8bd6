"""Asks which answer is the likeliest, in PIQA, ARC, HellaSwag or the Children's Book Test."""

import argparse
import functools

from pe_jax.cli.eval import subjects
from pe_jax.data.benchmarks import choice
from pe_jax.evaluation import benchmarks, plots
from pe_jax.evaluation.report.tables import Metric, Summary

VIEW = subjects.View(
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


def configure(parser: argparse.ArgumentParser) -> None:
    subjects.configure(parser)
    subjects.add_tags(parser, "causal")
    parser.add_argument(
        "--data", metavar="PATH", required=True, help="a published file, or a folder or glob of them"
    )
    subjects.add_limit(parser, "questions of each file")
    subjects.add_context(parser)


def main(arguments: argparse.Namespace) -> None:
    found = [
        each._replace(questions=each.questions[: arguments.limit]) for each in choice.read(arguments.data)
    ]
    subjects.measure_each(arguments, VIEW, benchmarks.choice, found, context=arguments.context)
