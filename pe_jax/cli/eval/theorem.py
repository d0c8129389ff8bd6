"""Checks a three-layer encoder with written-down weights on Parity-Odd, and plots its margin by length."""

import argparse

from pe_jax import values
from pe_jax.cli.eval import views
from pe_jax.errors import require
from pe_jax.evaluation import theorem
from pe_jax.evaluation.report.tables import Metric, Summary

VIEW = views.View(
    "theorem",
    columns={"length": ",", "strings": ",", "accuracy": ".3f", "margin": ".2e"},
    plot=theorem.plot,
    summary=Summary(("length",), (Metric("accuracy"),)),
)


def main(arguments: argparse.Namespace) -> None:
    asked = values.convert(tuple[int, ...], arguments.lengths, "--lengths")
    require(min(asked) > 0, f"lengths must be positive, not {list(asked)}")
    lengths = sorted({*range(1, theorem.EXHAUSTIVE + 1), *asked})
    views.show(arguments, VIEW, theorem.evaluate(lengths, arguments.samples))
