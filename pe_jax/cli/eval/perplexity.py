"""Scores whole documents through a sliding window, counting each token once."""

import argparse
import functools

from pe_jax.cli.eval import subjects
from pe_jax.errors import require
from pe_jax.evaluation import perplexity, plots
from pe_jax.evaluation.report.tables import Metric, Summary
from pe_jax.evaluation.subject import Progress, Rows, Subject
from pe_jax.training.sources import Source

VIEW = subjects.View(
    "perplexity",
    columns={
        "run": "",
        "length": ",",
        "stride": ",",
        "loss": ".3f",
        "loss_margin": ".3f",
        "perplexity": ".2f",
        "bits_per_byte": ".3f",
        "tokens": ",",
        "documents": ",",
    },
    plot=functools.partial(plots.dots, key=None, value="loss", error="loss_margin"),
    summary=Summary(("length",), (Metric("perplexity"), Metric("bits_per_byte"))),
)


def configure(parser: argparse.ArgumentParser) -> None:
    subjects.configure(parser)
    parser.add_argument("--data", metavar="PATH", help="text to score (default: each run's validation split)")
    for option, text in {
        "--length": "the window (default: each model's training length)",
        "--stride": "how far it moves (default: half of it)",
        "--tokens": "score only the first N targets",
    }.items():
        parser.add_argument(option, action=subjects.Count, metavar="N", help=text)


def main(arguments: argparse.Namespace) -> None:
    with subjects.opened(arguments) as models:
        splits = {source: source.held_out(arguments.data) for source in models}
        lengths = {source: arguments.length or source.train_length for source in models}
        for source, length in lengths.items():
            source.abstract_model().at_length(length).decoder.check_length(length)
            require(
                (arguments.stride or 1) <= length, f"--stride would skip tokens: the window is only {length}"
            )

        def evaluate(source: Source, subject: Subject, progress: Progress) -> Rows:
            stride = arguments.stride or max(lengths[source] // 2, 1)
            return perplexity.evaluate(
                subject, splits[source], lengths[source], stride, progress, arguments.tokens
            )

        subjects.measure(arguments, VIEW, models, evaluate)
