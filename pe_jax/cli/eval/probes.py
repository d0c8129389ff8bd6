"""Fits a probe to read each token's position from each layer, inside and beyond the training length."""

import argparse

from pe_jax.cli.eval import analyses, views
from pe_jax.evaluation.analyses import probes
from pe_jax.evaluation.report.tables import Metric, Summary

VIEW = views.View(
    "probes",
    columns={
        "run": "",
        "positions": "",
        "stream": "",
        "layer": "d",
        "error": ".1f",
        "chance": ".1f",
        "relative_error": ".2f",
    },
    plot=probes.plot,
    summary=Summary(("positions", "stream", "layer"), (Metric("relative_error", "error over chance"),)),
)


def main(arguments: argparse.Namespace) -> None:
    analyses.measure(arguments, VIEW, probes.evaluate)
