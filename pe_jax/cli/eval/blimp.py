"""Asks which sentence of each of BLiMP's minimal pairs is the likelier."""

import argparse
import functools

from pe_jax.cli.eval import subjects, views
from pe_jax.data.benchmarks import blimp
from pe_jax.evaluation import benchmarks, plots
from pe_jax.evaluation.report.tables import Metric, Summary

VIEW = views.View(
    "blimp",
    columns={"run": "", "paradigm": "", "accuracy": ".3f", "standard_error": ".3f", "items": ","},
    plot=functools.partial(plots.dots, key="paradigm", value="accuracy", error="standard_error"),
    summary=Summary(("paradigm",), (Metric("accuracy"),)),
)


def main(arguments: argparse.Namespace) -> None:
    paradigms = [each._replace(pairs=each.pairs[: arguments.limit]) for each in blimp.read(arguments.data)]
    subjects.measure_each(arguments, VIEW, benchmarks.blimp, paradigms)
