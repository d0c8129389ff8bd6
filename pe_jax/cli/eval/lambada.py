"""Asks for the last word of each of LAMBADA's passages."""

import argparse
import functools

from pe_jax.cli.eval import subjects, views
from pe_jax.data.benchmarks import lambada
from pe_jax.evaluation import benchmarks, plots
from pe_jax.evaluation.report.tables import Metric, Summary

VIEW = views.View(
    "lambada",
    columns={
        "run": "",
        "accuracy": ".3f",
        "standard_error": ".3f",
        "perplexity": ",.2f",
        "items": ",",
        "cut": ",",
    },
    plot=functools.partial(plots.dots, key=None, value="accuracy", error="standard_error"),
    summary=Summary((), (Metric("accuracy"), Metric("loss", "loss on the last word"))),
)


def main(arguments: argparse.Namespace) -> None:
    passages = lambada.read(arguments.data)[: arguments.limit]
    subjects.measure_each(arguments, VIEW, benchmarks.lambada, passages, context=arguments.context)
