"""Measures how each layer's attention is spread over distance."""

import argparse

from pe_jax.cli.eval import analyses, views
from pe_jax.evaluation import statistics
from pe_jax.evaluation.analyses import distance
from pe_jax.evaluation.report.tables import Metric, Summary

VIEW = views.View(
    "distance",
    columns={"run": "", "layer": "d", "kind": "", "mean_distance": ".1f"},
    plot=distance.plot,
    summary=Summary(("layer",), (Metric("mean_distance"),)),
    condense=lambda rows: statistics.means(rows, ("layer", "kind"), "mean_distance"),
)


def main(arguments: argparse.Namespace) -> None:
    analyses.measure(arguments, VIEW, distance.evaluate)
