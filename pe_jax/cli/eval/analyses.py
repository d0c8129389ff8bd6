"""What the subcommands share that look inside a model: a sample of held-out text."""

import argparse
from collections.abc import Callable

from pe_jax.cli.eval import subjects
from pe_jax.evaluation import samples
from pe_jax.evaluation.samples import Sample
from pe_jax.evaluation.subject import Progress, Rows, Subject
from pe_jax.models.language import LanguageModel

_SEQUENCES = 16


def configure(parser: argparse.ArgumentParser) -> None:
    subjects.configure(parser)
    parser.add_argument("--data", metavar="PATH", help="text to read (default: each run's validation split)")
    for option, meaning in {
        "--length": "of each sequence (default: the training length, or less if no document has that)",
        "--sequences": f"how many to read (default: {_SEQUENCES})",
    }.items():
        parser.add_argument(option, action=subjects.Count, metavar="N", help=meaning)


def measure(
    arguments: argparse.Namespace,
    view: subjects.View,
    evaluate: Callable[[Subject, Sample, Progress], Rows],
    check: Callable[[str, LanguageModel], None] = lambda name, model: None,
) -> None:
    """`subjects.measure`, on a sample for each model. `check` may refuse a model before any is loaded."""
    with subjects.opened(arguments) as models:
        chosen = {}
        for source in models:
            split, model = source.held_out(arguments.data), source.abstract_model()
            length = arguments.length or min(source.train_length, samples.longest(split))
            model.at_length(length).decoder.check_length(length)
            check(source.name, model)
            chosen[source] = samples.choose(split, length, arguments.sequences or _SEQUENCES)
        subjects.measure(
            arguments, view, models, lambda s, subject, shown: evaluate(subject, chosen[s], shown)
        )
