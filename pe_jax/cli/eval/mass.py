"""Measures attention on the beginning, the needle, the context and the end, by kind of layer."""

import argparse

from pe_jax.cli.eval import analyses, subjects, views
from pe_jax.errors import require, require_choice
from pe_jax.evaluation import retrieval
from pe_jax.evaluation.analyses import mass
from pe_jax.evaluation.report.tables import Metric, Summary
from pe_jax.tasks import needles
from pe_jax.training.sources import Source

VIEW = views.View(
    "mass",
    columns={"run": "", "kind": "", "part": "", "mass": ".3f", "tokens": ".3f"},
    plot=mass.plot,
    summary=Summary(("kind", "part"), (Metric("mass"),)),
)


def main(arguments: argparse.Namespace) -> None:
    require_choice("--task", arguments.task, needles.KINDS)

    def problems(source: Source) -> list[needles.Problem]:
        require(
            not source.abstract_model().needs_parse, f"{source.name} needs a parse, and needles have none"
        )
        grid = retrieval.Grid(
            [arguments.task], [analyses.length_for(source, arguments)], [0.5], arguments.sequences
        )
        (cell,) = grid.problems(source.tokenizer(), source.filler(arguments.data)).values()
        return cell

    with subjects.opened(arguments) as models:
        chosen = {source: problems(source) for source in models}
        subjects.measure(
            arguments, VIEW, models, lambda s, subject, shown: mass.evaluate(subject, chosen[s], shown)
        )
