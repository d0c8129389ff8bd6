"""Fits ridge probes for a token's position, its segment's number and its progress through that segment."""

import argparse

from pe_jax.cli.eval import analyses, views
from pe_jax.evaluation.analyses import structure
from pe_jax.evaluation.report.tables import Metric, Summary

VIEW = views.View(
    "structure",
    columns={"run": "", "target": "", "stream": "", "layer": "d", "r_squared": ".3f"},
    plot=structure.plot,
    summary=Summary(("target", "stream", "layer"), (Metric("r_squared"),)),
)


def main(arguments: argparse.Namespace) -> None:
    analyses.measure(arguments, VIEW, structure.evaluate)
