"""Scores the same held-out targets at growing context lengths, beside a control cut to the training length."""

import argparse
import logging

from pe_jax import values
from pe_jax.cli.eval import subjects, views
from pe_jax.evaluation import length, plots
from pe_jax.evaluation.report.tables import Metric, Summary

log = logging.getLogger(__name__)

VIEW = views.View(
    "length",
    columns={
        "run": "",
        "length": ",",
        "loss": ".3f",
        "control_loss": ".3f",
        "gain": "+.3f",
        "gain_margin": ".3f",
        "difference": "+.3f",
        "difference_margin": ".3f",
        "perplexity": ".2f",
        "bits_per_byte": ".3f",
        "tokens": ",",
        "documents": ",",
    },
    plot=plots.length,
    summary=Summary(("length",), (Metric("loss"), Metric("gain", "gain over the cut context"))),
    compare=length.compare,
)


def main(arguments: argparse.Namespace) -> None:
    asked = values.convert(tuple[int, ...] | None, arguments.lengths, "--lengths")
    tokens = values.convert(int | None, arguments.tokens, "--tokens")
    with subjects.opened(arguments) as models:
        # The shortest training length sets the targets, so that all runs are scored on the same ones.
        train_length = min(source.train_length for source in models)
        splits = {source: source.text(arguments.data) for source in models}
        lengths = length.choose_lengths(
            asked, train_length, [source.abstract_model() for source in models], list(splits.values())
        )
        targets = {
            s: length.choose_targets(split, lengths, train_length, tokens) for s, split in splits.items()
        }
        if len({each.digest for each in targets.values()}) > 1:
            log.warning("These runs differ in tokenizer or data, so they are scored on different targets.")
        subjects.measure(
            arguments,
            VIEW,
            models,
            lambda source, subject, shown: length.evaluate(subject, targets[source], shown),
        )
