"""Asks which sentence of each of BLiMP's minimal pairs is the likelier."""

import functools
from collections.abc import Sequence

import numpy as np

from pe_jax import options
from pe_jax.data import tokenizers
from pe_jax.data.benchmarks import blimp
from pe_jax.data.tokenizers import Tokens
from pe_jax.digests import sha256_of_examples
from pe_jax.evaluation import base, plots, scoring, statistics
from pe_jax.evaluation.base import Job, ModelSource, Progress, View, no_progress
from pe_jax.evaluation.loaded import LoadedModel
from pe_jax.rows import Metric, Rows, Summary


def evaluate(
    loaded: LoadedModel, paradigms: Sequence[blimp.Paradigm], progress: Progress = no_progress
) -> Rows:
    """How often the grammatical sentence is the likelier, for each paradigm and as their mean."""
    texts = [text for paradigm in paradigms for pair in paradigm.pairs for text in pair]
    documents = loaded.documents(texts)
    pairs = zip(documents[::2], documents[1::2], strict=True)
    requests = [request for pair in pairs for request in _from_first_difference(loaded, pair)]
    scores = np.array([each.log_likelihood for each in scoring.score(loaded.model, requests, progress)])
    same = [
        np.array_equal(good.tokens, bad.tokens)
        for good, bad in zip(requests[::2], requests[1::2], strict=True)
    ]
    right = iter((scores[::2] > scores[1::2]) & ~np.array(same))
    rows = [
        {"run": loaded.name, "paradigm": paradigm.name, "phenomenon": paradigm.phenomenon, "chance": 0.5}
        | statistics.accuracy([next(right) for _ in paradigm.pairs])
        for paradigm in paradigms
    ]
    return statistics.with_mean(rows, "paradigm", "chance")


def _from_first_difference(loaded: LoadedModel, sentences: Sequence[Tokens]) -> list[scoring.Request]:
    """To a causal model, the tokens that the sentences start with are equally likely in all, and need no logits."""
    start = tokenizers.shared_length(*sentences) if loaded.model.is_causal else 1
    return [scoring.Request(tokens, start) for tokens in sentences]


class Blimp(base.ScaledModelEvaluation):
    default_scoring = "causal", "conditional"

    data: str = options.path("BLiMP's folder of .jsonl files, or one", options.REQUIRED)
    limit: int | None = options.limit("pairs of each paradigm")
    scoring: tuple[str, ...] | None = options.scoring(default_scoring, joint=True)
    parser: str | None = options.parser()

    view = View(
        {"run": "", "paradigm": "", "accuracy": ".3f", "standard_error": ".3f", "items": ","},
        plots.of_dots("paradigm", "accuracy", "standard_error"),
        Summary(("paradigm",), (Metric("accuracy"),), title="BLiMP"),
    )

    def jobs(self, models: Sequence[ModelSource]) -> list[Job]:
        paradigms = [each._replace(pairs=each.pairs[: self.limit]) for each in blimp.read(self.data)]
        targets, measure = sha256_of_examples(paradigms), functools.partial(evaluate, paradigms=paradigms)
        return [Job(source, targets, measure) for source in models]
