"""Measures how alike the residual stream is at each lag, and the adjacency score."""

import argparse

from pe_jax.cli.eval import analyses, views
from pe_jax.evaluation import statistics
from pe_jax.evaluation.analyses import similarity
from pe_jax.evaluation.report.tables import Metric, Summary

VIEW = views.View(
    "similarity",
    columns={"run": "", "stream": "", "layer": "d", "adjacency": ".3f", "cosine": ".3f"},
    plot=similarity.plot,
    summary=Summary(("stream", "layer"), (Metric("adjacency"),)),
    condense=lambda rows: statistics.means(rows, ("stream", "layer"), "adjacency", "cosine"),
)


def main(arguments: argparse.Namespace) -> None:
    analyses.measure(arguments, VIEW, similarity.evaluate)
