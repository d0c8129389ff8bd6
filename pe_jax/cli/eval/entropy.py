"""Measures the entropy of attention by position, in bits."""

import argparse

from pe_jax.cli.eval import analyses, views
from pe_jax.evaluation import statistics
from pe_jax.evaluation.analyses import entropy
from pe_jax.evaluation.report.tables import Metric, Summary

VIEW = views.View(
    "entropy",
    columns={"run": "", "position": ",", "entropy": ".2f", "uniform": ".2f"},
    plot=entropy.plot,
    summary=Summary(("kind", "position"), (Metric("entropy"),)),
    condense=lambda rows: statistics.means(rows, ("position",), "entropy", "uniform"),
)


def main(arguments: argparse.Namespace) -> None:
    analyses.measure(arguments, VIEW, entropy.evaluate)
