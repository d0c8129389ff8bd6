"""Maps how much each layer's queries and keys use each frequency of RoPE or PoPE, and PoPE's phases."""

import argparse

from pe_jax.cli.eval import analyses, views
from pe_jax.evaluation import statistics
from pe_jax.evaluation.analyses import frequencies
from pe_jax.evaluation.report.tables import Metric, Summary

VIEW = views.View(
    "frequencies",
    columns={"run": "", "layer": "d", "band": "", "query": ".3f", "key": ".3f", "phase": ".3f"},
    plot=frequencies.plot,
    summary=Summary(("band",), (Metric("query", "query size"), Metric("key", "key size"), Metric("phase"))),
    condense=lambda rows: statistics.means(rows, ("layer", "band"), "query", "key", "phase"),
)


def main(arguments: argparse.Namespace) -> None:
    analyses.measure(arguments, VIEW, frequencies.evaluate, frequencies.check)
