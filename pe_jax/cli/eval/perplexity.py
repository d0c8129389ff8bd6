"""Scores whole documents through a sliding window, counting each token once."""

import argparse
import functools

from pe_jax.cli.eval import subjects, views
from pe_jax.errors import require
from pe_jax.evaluation import perplexity, plots
from pe_jax.evaluation.report.tables import Metric, Summary
from pe_jax.evaluation.subject import Progress, Rows, Subject
from pe_jax.training.sources import Source

VIEW = views.View(
    "perplexity",
    columns={
        "run": "",
        "split": "",
        "length": ",",
        "stride": ",",
        "loss": ".3f",
        "loss_margin": ".3f",
        "perplexity": ".2f",
        "bits_per_byte": ".3f",
        "tokens": ",",
        "documents": ",",
    },
    plot=functools.partial(plots.dots, key="split", value="loss", error="loss_margin"),
    summary=Summary(("split", "length"), (Metric("loss"), Metric("perplexity"), Metric("bits_per_byte"))),
)


def main(arguments: argparse.Namespace) -> None:
    split = arguments.split or "validation"
    with subjects.opened(arguments) as models:
        splits = {source: source.text(arguments.data, split) for source in models}
        lengths = {source: arguments.length or source.train_length for source in models}
        for source, length in lengths.items():
            source.abstract_model().at_length(length).body.check_length(length)
            require(
                (arguments.stride or 1) <= length, f"--stride would skip tokens: the window is only {length}"
            )

        def evaluate(source: Source, subject: Subject, progress: Progress) -> Rows:
            stride = arguments.stride or max(lengths[source] // 2, 1)
            rows = perplexity.evaluate(
                subject, splits[source], lengths[source], stride, progress, arguments.tokens
            )
            return [row | {"split": "given" if arguments.data else split} for row in rows]

        subjects.measure(arguments, VIEW, models, evaluate)
