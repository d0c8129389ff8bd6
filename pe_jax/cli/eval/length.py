"""Scores the same held-out targets at growing context lengths, beside a control cut to the training length."""

import argparse
import logging

from etils import epath

from pe_jax import values
from pe_jax.cli import common
from pe_jax.cli.eval import subjects
from pe_jax.evaluation import length, plots
from pe_jax.training import hosts

log = logging.getLogger(__name__)

_COLUMNS = {
    "run": "",
    "length": ",",
    "loss": ".3f",
    "control_loss": ".3f",
    "perplexity": ".2f",
    "bits_per_byte": ".3f",
    "tokens": ",",
    "documents": ",",
}


def configure(parser: argparse.ArgumentParser) -> None:
    subjects.configure(parser)
    parser.add_argument("--data", metavar="PATH", help="text to score (default: each run's validation split)")
    parser.add_argument("--lengths", help="such as 128,1k,8k (default: 1, 2, 4 and 10 x the training length)")
    parser.add_argument(
        "--tokens", default=length.DEFAULT_TOKENS, help="targets to score (default: %(default)s)"
    )


def main(arguments: argparse.Namespace) -> None:
    lengths = values.convert(tuple[int, ...] | None, arguments.lengths, "--lengths")
    tokens = values.convert(int, arguments.tokens, "--tokens")
    with subjects.opened(arguments) as sources:
        # The shortest training length sets the targets, so that all runs are scored on the same ones.
        train_length = min(source.train_length for source in sources)
        splits = [source.held_out(arguments.data) for source in sources]
        lengths = length.choose_lengths(lengths, train_length, [s.abstract_model() for s in sources], splits)
        chosen = [length.choose_targets(split, lengths, train_length, tokens) for split in splits]
        if len({targets.sequences(targets.span).astype(int).tobytes() for targets in chosen}) > 1:
            log.warning("These runs differ in tokenizer or data, so they are scored on different targets.")

        rows = []
        for source, targets in zip(sources, chosen, strict=True):
            subject = source.load()
            with subjects.progress_bar(subject.name, length.cost(subject, targets)) as progress:
                rows += length.evaluate(subject, targets, progress)
    if hosts.is_leader():
        show(rows, subjects.plot_path(arguments, "length"), as_json=arguments.json)


def show(rows: plots.Rows, plot: epath.Path, *, as_json: bool = False) -> None:
    if as_json:
        common.print_json(rows)
    else:
        common.print_table(rows, _COLUMNS)
    plots.save(plots.length(rows), plot)
    log.info("Saved the plot to %s", plot)
