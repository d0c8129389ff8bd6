"""What the subcommands share that look inside a model: a sample of held-out text, and a control."""

import argparse
from collections.abc import Callable

from pe_jax.cli.eval import subjects
from pe_jax.evaluation.analyses import samples
from pe_jax.evaluation.analyses.samples import Sample
from pe_jax.evaluation.subject import Progress, Rows, Subject
from pe_jax.models.base import Model
from pe_jax.training.sources import Source


def configure(parser: argparse.ArgumentParser, *, multiple: int = 1, sequences: int = 16) -> None:
    """By default the sample has `sequences`, each of `multiple` x the training length."""
    subjects.configure(parser)
    parser.add_argument("--data", metavar="PATH", help="text to read (default: each run's validation split)")
    meaning = f"of each sequence (default: {multiple} x the training length, as far as the text and the encoding allow)"
    parser.add_argument("--length", action=subjects.Count, metavar="N", help=meaning)
    meaning = f"how many to read (default: {sequences})"
    parser.add_argument("--sequences", action=subjects.Count, metavar="N", default=sequences, help=meaning)
    parser.add_argument("--untrained", action="store_true", help="add each model with new random weights")
    parser.set_defaults(multiple=multiple)


def measure(
    arguments: argparse.Namespace,
    view: subjects.View,
    evaluate: Callable[[Subject, Sample, Progress], Rows],
    check: Callable[[str, Model], None] = lambda name, model: None,
) -> None:
    """`subjects.measure`, on a sample for each model. `check` may refuse a model before any is loaded."""
    with subjects.opened(arguments) as models:
        chosen = {}
        for source in models:
            check(source.name, source.abstract_model())
            split = source.text(arguments.data)
            length = length_for(source, arguments, samples.usual(split))
            chosen[source] = samples.choose(split, length, arguments.sequences)
        subjects.measure(
            arguments, view, models, lambda s, subject, shown: evaluate(subject, chosen[s], shown)
        )


def length_for(source: Source, arguments: argparse.Namespace, available: int | None = None) -> int:
    """The length that was asked for, which the model must be able to represent, or else the default."""
    wanted = arguments.length or arguments.multiple * source.train_length
    body = source.abstract_model().at_length(wanted).body
    length = arguments.length or min(filter(None, [wanted, available, body.max_length]))
    body.check_length(length)
    return length
