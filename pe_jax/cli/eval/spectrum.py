"""Finds the principal components of the table of positions and of a position stream, and their frequencies."""

import argparse

from pe_jax.cli.eval import analyses, views
from pe_jax.evaluation.analyses import geometry
from pe_jax.evaluation.report.tables import Metric, Summary

VIEW = views.View(
    "spectrum",
    columns={
        "run": "",
        "layer": "d",
        "component": "d",
        "variance": ".3f",
        "cumulative": ".3f",
        "low_frequency": ".3f",
        "peak_bin": "d",
    },
    plot=geometry.plot_spectrum,
    summary=Summary(
        ("layer", "component"), (Metric("cumulative", "cumulative variance"), Metric("low_frequency"))
    ),
    condense=lambda rows: [row for row in rows if row["component"] <= 3],
)


def main(arguments: argparse.Namespace) -> None:
    analyses.measure(arguments, VIEW, geometry.spectrum, geometry.check)
