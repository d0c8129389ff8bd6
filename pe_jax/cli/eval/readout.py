"""Measures each head's mean logit by lag, and how its projections align with the lag moment."""

import argparse

from pe_jax.cli.eval import analyses, views
from pe_jax.evaluation.analyses import readout
from pe_jax.evaluation.report.tables import Metric, Summary

VIEW = views.View(
    "readout",
    columns={
        "run": "",
        "layer": "d",
        "kind": "",
        "head": "d",
        "gap": "+.2f",
        "alignment": "+.3f",
        "random": ".3f",
    },
    plot=readout.plot,
    summary=Summary(("layer",), (Metric("alignment"), Metric("random", "alignment of random projections"))),
    condense=readout.by_head,
)


def main(arguments: argparse.Namespace) -> None:
    analyses.measure(arguments, VIEW, readout.evaluate)
