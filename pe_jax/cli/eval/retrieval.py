"""Hides a needle in filler text at each length and depth, and asks for it at the end."""

import argparse

from pe_jax import values
from pe_jax.cli.eval import subjects, views
from pe_jax.evaluation import length, plots, retrieval
from pe_jax.evaluation.report.tables import Metric, Summary
from pe_jax.tasks import needles

VIEW = views.View(
    "retrieval",
    columns={
        "run": "",
        "task": "",
        "length": ",",
        "depth": ".0%",
        "exact_match": ".2f",
        "chance": ".0e",
        "log_likelihood": ".2f",
        "chance_log_likelihood": ".2f",
        "trials": ",",
    },
    plot=plots.retrieval,
    summary=Summary(
        ("task", "length"),
        (
            Metric("exact_match"),
            Metric("exact_match", "exact match at the worst depth", min),
            Metric("log_likelihood"),
        ),
    ),
)


def main(arguments: argparse.Namespace) -> None:
    asked = values.convert(tuple[int, ...] | None, arguments.lengths, "--lengths")
    kinds = values.convert(tuple[str, ...], (arguments.tasks or ",".join(needles.KINDS)).lower(), "--tasks")
    depths = values.convert(tuple[float, ...] | None, arguments.depths, "--depths")
    given = {"depths": depths, "trials": arguments.trials, "seed": arguments.seed}
    with subjects.opened(arguments) as models:
        train_length = min(source.train_length for source in models)
        lengths = length.choose_lengths(asked, train_length, [s.abstract_model() for s in models], [])
        grid = retrieval.Grid(kinds, lengths, **{key: x for key, x in given.items() if x is not None})
        cells = {s: grid.problems(s.tokenizer(), s.filler(arguments.data)) for s in models}
        subjects.measure(
            arguments,
            VIEW,
            models,
            lambda source, subject, shown: retrieval.evaluate(subject, cells[source], shown),
        )
