"""What the subcommands share that look inside a model: a sample of held-out text, and a control."""

import argparse
from collections.abc import Callable

from pe_jax.cli.eval import subjects, views
from pe_jax.evaluation.analyses import samples
from pe_jax.evaluation.analyses.samples import Sample
from pe_jax.evaluation.subject import Progress, Rows, Subject
from pe_jax.models.base import Model
from pe_jax.training.sources import Source


def measure(
    arguments: argparse.Namespace,
    view: views.View,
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
