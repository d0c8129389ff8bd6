"""Measures how unlike each model's attention patterns are from another model's, layer by layer."""

import argparse
import functools

from pe_jax.cli.eval import analyses, views
from pe_jax.errors import require
from pe_jax.evaluation.analyses import divergence
from pe_jax.evaluation.analyses.samples import Sample
from pe_jax.evaluation.report.tables import Metric, Summary
from pe_jax.evaluation.subject import Progress, Rows, Subject
from pe_jax.training import sources

VIEW = views.View(
    "divergence",
    columns={"run": "", "layer": "d", "divergence": ".3f", "mean_over_heads": ".3f"},
    plot=divergence.plot,
    summary=Summary(("layer",), (Metric("divergence"),)),
)


def main(arguments: argparse.Namespace) -> None:
    other = sources.one(arguments.against, trust_code=arguments.trust_code)
    load = functools.cache(other.load)

    def evaluate(subject: Subject, sample: Sample, progress: Progress) -> Rows:
        same = subject.tokenizer.content == other.tokenizer().content
        require(
            same,
            f"{subject.name} and {other.name} have different tokenizers, so their patterns do not line up",
        )
        require(
            subject.model.needs_parse or not other.abstract_model().needs_parse,
            f"{other.name} needs a parse: name it as a RUN, --against {subject.name}",
        )
        return divergence.evaluate(subject, load(), sample, progress)

    analyses.measure(arguments, VIEW, evaluate)
