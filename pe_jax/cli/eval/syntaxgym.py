"""Checks SyntaxGym's predictions about which parts of which sentences are surprising."""

import argparse
import functools

from pe_jax.cli.eval import subjects, views
from pe_jax.data.benchmarks import syntaxgym
from pe_jax.evaluation import benchmarks, plots
from pe_jax.evaluation.report.tables import Metric, Summary

VIEW = views.View(
    "syntaxgym",
    columns={"run": "", "suite": "", "accuracy": ".3f", "standard_error": ".3f", "items": ","},
    plot=functools.partial(plots.dots, key="suite", value="accuracy", error="standard_error"),
    summary=Summary(("suite",), (Metric("accuracy"),)),
)


def main(arguments: argparse.Namespace) -> None:
    suites = [each._replace(items=each.items[: arguments.limit]) for each in syntaxgym.read(arguments.data)]
    subjects.measure_each(arguments, VIEW, benchmarks.syntaxgym, suites)
