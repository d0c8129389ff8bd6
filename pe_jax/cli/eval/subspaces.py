"""Measures the angles between the directions of position and of meaning, in a model that adds the two."""

import argparse

from pe_jax.cli.eval import analyses, views
from pe_jax.evaluation.analyses import geometry
from pe_jax.evaluation.report.tables import Metric, Summary

VIEW = views.View(
    "subspaces",
    columns={"run": "", "layer": "d", "angle": "", "degrees": ".1f", "random": ".1f"},
    plot=geometry.plot_subspaces,
    summary=Summary(("angle", "layer"), (Metric("degrees"),)),
)


def main(arguments: argparse.Namespace) -> None:
    analyses.measure(arguments, VIEW, geometry.subspaces, geometry.check)
