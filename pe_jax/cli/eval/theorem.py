"""Checks a three-layer encoder with written-down weights on Parity-Odd, and plots its margin by length."""

import argparse

from pe_jax import values
from pe_jax.cli import common
from pe_jax.cli.eval import subjects
from pe_jax.errors import require
from pe_jax.evaluation import theorem
from pe_jax.evaluation.report.tables import Metric, Summary

VIEW = subjects.View(
    "theorem",
    columns={"length": ",", "strings": ",", "accuracy": ".3f", "margin": ".2e"},
    plot=theorem.plot,
    summary=Summary(("length",), (Metric("accuracy"),)),
)


def configure(parser: argparse.ArgumentParser) -> None:
    meaning = "to sample, after every string up to 14 (default: %(default)s)"
    parser.add_argument("--lengths", default="30,100,300,1000,3000,10000", help=meaning)
    parser.add_argument("--samples", action=subjects.Count, metavar="N", default=10, help="(default: 10)")
    parser.add_argument("--plot", metavar="FILE", help="a .png, .pdf or .svg (default: theorem.png)")
    common.add_json(parser)
    parser.set_defaults(runs=[])


def main(arguments: argparse.Namespace) -> None:
    asked = values.convert(tuple[int, ...], arguments.lengths, "--lengths")
    require(min(asked) > 0, f"lengths must be positive, not {list(asked)}")
    lengths = sorted({*range(1, theorem.EXHAUSTIVE + 1), *asked})
    subjects.show(arguments, VIEW, theorem.evaluate(lengths, arguments.samples))
