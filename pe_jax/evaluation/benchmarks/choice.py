"""Asks which answer is the likeliest, in PIQA, ARC, HellaSwag or the Children's Book Test."""

import functools
import itertools
from collections.abc import Sequence

import numpy as np

from pe_jax import options
from pe_jax.data.benchmarks import choice
from pe_jax.digests import sha256_of_examples
from pe_jax.evaluation import base, plots, scoring, statistics
from pe_jax.evaluation.base import Job, ModelSource, Progress, View, no_progress
from pe_jax.evaluation.loaded import LoadedModel
from pe_jax.rows import Metric, Rows, Summary


def evaluate(
    loaded: LoadedModel,
    benchmarks: Sequence[choice.Benchmark],
    progress: Progress = no_progress,
    context: int | None = None,
) -> Rows:
    """How often the right ending is the likeliest: in total, and for each character of its text."""
    whole = [
        request
        for benchmark in benchmarks
        for question in benchmark.questions
        for request in scoring.continuations(loaded.tokenizer, question.context, question.endings)
    ]
    texts = [x.context + ending for each in benchmarks for x in each.questions for ending in x.endings]
    requests, was_cut = scoring.cut_to_context(loaded, scoring.with_tags(loaded, whole, texts), context)
    results = zip(scoring.score(loaded.model, requests, progress), was_cut, strict=True)

    rows = []
    for name, questions in benchmarks:
        outcomes = []
        for _, endings, answer in questions:
            scored, cut = zip(*itertools.islice(results, len(endings)), strict=True)
            scores = np.array([each.log_likelihood for each in scored])
            sizes = np.array([max(len(ending.removeprefix(" ")), 1) for ending in endings])
            rivals = np.array([ending != endings[answer] for ending in endings])
            wins = [bool((x[answer] > x[rivals]).all()) for x in (scores, scores / sizes)]
            outcomes.append((*wins, 1 / len(endings), any(cut)))
        right, right_normalised, chance, cuts = np.array(outcomes).T
        rows.append(
            {"run": loaded.name, "benchmark": name, **statistics.accuracy(right)}
            | {
                "normalised": float(right_normalised.mean()),
                "chance": float(chance.mean()),
                "cut": int(cuts.sum()),
            }
        )
    return statistics.with_mean(rows, "benchmark", "normalised", "chance") if len(rows) > 1 else rows


class Choice(base.ScaledModelEvaluation):
    default_scoring = ("causal",)

    data: str = options.path("a published file, or a folder or glob of them", options.REQUIRED)
    limit: int | None = options.limit("questions of each file")
    context: int | None = options.context()
    scoring: tuple[str, ...] | None = options.scoring(default_scoring)
    parser: str | None = options.parser()

    view = View(
        {"run": "", "benchmark": "", "accuracy": ".3f", "standard_error": ".3f", "normalised": ".3f"}
        | {"chance": ".3f", "items": ",", "cut": ","},
        plots.of_dots("benchmark", "accuracy", "standard_error"),
        Summary(
            ("benchmark",),
            (Metric("accuracy"), Metric("normalised", "accuracy, normalised by length")),
            title="Multiple choice",
        ),
    )

    def jobs(self, models: Sequence[ModelSource]) -> list[Job]:
        found = [each._replace(questions=each.questions[: self.limit]) for each in choice.read(self.data)]
        targets = sha256_of_examples([each.questions for each in found])
        measure = functools.partial(evaluate, benchmarks=found, context=self.context)
        return [Job(source, targets, measure) for source in models]
