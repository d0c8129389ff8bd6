"""Places each head of a three-stream encoder by the term of its logit that it relies on."""

import argparse

from pe_jax.cli.eval import analyses, views
from pe_jax.evaluation.analyses import roles
from pe_jax.evaluation.report.tables import Metric, Summary

VIEW = views.View(
    "roles",
    columns={
        "run": "",
        "layer": "d",
        "head": "d",
        "role": "",
        "semantic": ".2f",
        "absolute": ".2f",
        "relative": ".2f",
        "total": ".3f",
    },
    plot=roles.plot,
    summary=Summary(
        ("layer",), (*map(Metric, roles.TERMS), Metric("total", "divergence over the three terms"))
    ),
)


def main(arguments: argparse.Namespace) -> None:
    analyses.measure(arguments, VIEW, roles.evaluate, roles.check)
