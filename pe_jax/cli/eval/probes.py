"""Fits a probe to read each token's position from each layer, inside and beyond the training length."""

import argparse

from pe_jax.cli.eval import analyses, subjects
from pe_jax.evaluation.analyses import probes
from pe_jax.evaluation.report.tables import Metric, Summary

VIEW = subjects.View(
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


def configure(parser: argparse.ArgumentParser) -> None:
    analyses.configure(parser, multiple=2, sequences=192)


def main(arguments: argparse.Namespace) -> None:
    analyses.measure(arguments, VIEW, probes.evaluate)
