"""Checks SyntaxGym's predictions about which parts of which sentences are surprising."""

import functools
import itertools
import math
from collections.abc import Sequence

import numpy as np

from pe_jax import options
from pe_jax.data import tokenizers
from pe_jax.data.benchmarks import syntaxgym
from pe_jax.data.tokenizers import Tokenizer
from pe_jax.digests import sha256_of_examples
from pe_jax.evaluation import base, plots, scoring, statistics
from pe_jax.evaluation.base import Job, ModelSource, Progress, View, no_progress
from pe_jax.evaluation.loaded import LoadedModel
from pe_jax.rows import Metric, Rows, Summary


def evaluate(
    loaded: LoadedModel, suites: Sequence[syntaxgym.Suite], progress: Progress = no_progress
) -> Rows:
    """How many items meet all of their suite's predictions, for each suite and as their mean."""
    sentences = [regions for suite in suites for item in suite.items for regions in item.values()]
    aligned = [_align(loaded.tokenizer, regions) for regions in sentences]
    texts = ["".join(regions.values()) for regions in sentences]
    requests = scoring.with_tags(loaded, [request for request, _ in aligned], texts)
    scored = scoring.score(loaded.model, requests, progress)
    results = zip(scored, (spans for _, spans in aligned), strict=True)

    def surprisals(metric: str) -> dict[int, float]:  # of the next sentence
        (losses, _), spans = next(results)
        bits = {number: losses[span] / math.log(2) for number, span in spans.items()}
        return {n: float(x.sum()) / (max(len(x), 1) if metric == "mean" else 1) for n, x in bits.items()}

    rows = []
    for suite in suites:
        items = [{condition: surprisals(suite.metric) for condition in item} for item in suite.items]
        held = np.array([[formula.holds(item) for formula in suite.predictions] for item in items])
        row = {"run": loaded.name, "suite": suite.name, "by_prediction": held.mean(axis=0).tolist()}
        rows.append(row | statistics.accuracy(held.all(axis=1)))
    return statistics.with_mean(rows, "suite")


def _align(tokenizer: Tokenizer, regions: syntaxgym.Regions) -> tuple[scoring.Request, dict[int, slice]]:
    """The sentence, and which of its targets each region holds. A token that spans two goes to the later."""
    prefixes = tokenizer.encode_batch(list(itertools.accumulate(regions.values())))
    ends = itertools.accumulate((tokenizers.shared_length(prefix, prefixes[-1]) for prefix in prefixes), max)
    spans = itertools.starmap(slice, itertools.pairwise([0, *ends]))
    return scoring.Request(tokenizer.opened(prefixes[-1]), 1), dict(zip(regions, spans, strict=True))


class SyntaxGym(base.ScaledModelEvaluation):
    default_scoring = "causal", "conditional"

    data: str = options.path("a folder of suites in .json, or one", options.REQUIRED)
    limit: int | None = options.limit("items of each suite")
    scoring: tuple[str, ...] | None = options.scoring(default_scoring)
    parser: str | None = options.parser()

    view = View(
        {"run": "", "suite": "", "accuracy": ".3f", "standard_error": ".3f", "items": ","},
        plots.of_dots("suite", "accuracy", "standard_error"),
        Summary(("suite",), (Metric("accuracy"),), title="SyntaxGym"),
    )

    def jobs(self, models: Sequence[ModelSource]) -> list[Job]:
        suites = [each._replace(items=each.items[: self.limit]) for each in syntaxgym.read(self.data)]
        targets = sha256_of_examples(
            [(x.name, x.metric, [each.text for each in x.predictions], x.items) for x in suites]
        )
        return [Job(source, targets, functools.partial(evaluate, suites=suites)) for source in models]
