"""Measures how well an absolute encoding tells its positions apart: a run's, or one that is not trained."""

import argparse

import jax

from pe_jax import values
from pe_jax.cli.eval import subjects, views
from pe_jax.encodings import parse
from pe_jax.errors import require
from pe_jax.evaluation.analyses import discriminability
from pe_jax.evaluation.report.tables import Metric, Summary
from pe_jax.evaluation.subject import Progress, Rows, Subject
from pe_jax.models.base import Model
from pe_jax.training.sources import Source

_MEASURES = "mean_cosine", "adjacent_cosine", "least_distance", "uniformity", "effective_rank"
_SIZE = 512

VIEW = views.View(
    "discriminability",
    columns={"run": "", "table": "", "length": ",", **dict.fromkeys(_MEASURES, ".3f")},
    plot=discriminability.plot,
    summary=Summary(("table",), tuple(map(Metric, _MEASURES))),
)


def main(arguments: argparse.Namespace) -> None:
    require(bool(arguments.runs) != bool(arguments.encoding), "name either runs or an --encoding")
    require(not (arguments.runs and arguments.width), "--width cannot apply to a run, which has its own")
    require(
        arguments.runs or (arguments.scaling, arguments.mesh) == ("none", None),
        "--scaling and --mesh need a run",
    )

    def of_run(source: Source, subject: Subject, progress: Progress) -> Rows:
        body, length = subject.model.body, arguments.length or subject.train_length
        encoding, params = body.pattern[0].encoding, body.encoding.get_value()
        return discriminability.evaluate(subject.name, encoding, params, length, body.config.width)

    def of_text(text: str) -> Rows:
        length, width = arguments.length or _SIZE, arguments.width or _SIZE
        encoding = parse.parse(text).at_length(min(length, discriminability.LONGEST))
        params = encoding.init_input(jax.random.key(0), model_dim=width)
        return discriminability.evaluate(text, encoding, params, length, width)

    if arguments.encoding:
        views.show(
            arguments, VIEW, [row for text in values.split(arguments.encoding) for row in of_text(text)]
        )
        return
    with subjects.opened(arguments, Model) as models:
        subjects.measure(arguments, VIEW, models, of_run)
