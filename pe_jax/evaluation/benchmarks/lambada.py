"""Asks for the last word of each of LAMBADA's passages."""

import functools
from collections.abc import Sequence

import numpy as np

from pe_jax import options
from pe_jax.data.benchmarks import lambada
from pe_jax.digests import sha256_of_examples
from pe_jax.evaluation import base, plots, scoring, statistics
from pe_jax.evaluation.base import Job, ModelSource, Progress, View, no_progress
from pe_jax.evaluation.loaded import LoadedModel
from pe_jax.rows import Metric, Rows, Summary


def evaluate(
    loaded: LoadedModel,
    passages: Sequence[tuple[str, str]],
    progress: Progress = no_progress,
    context: int | None = None,
) -> Rows:
    """How often greedy decoding gives every token of the last word, and that word's perplexity."""
    loaded.require_causal()
    requests = [scoring.continuations(loaded.tokenizer, text, [word])[0] for text, word in passages]
    requests, was_cut = scoring.cut_to_context(loaded, requests, context)
    scored = scoring.score(loaded.model, requests, progress)
    loss = -float(np.mean([each.log_likelihood for each in scored]))
    row = {"run": loaded.name, "loss": loss, "perplexity": float(np.exp(loss)), "cut": sum(was_cut)}
    return [row | statistics.accuracy([each.is_greedy.all() for each in scored])]


class Lambada(base.ScaledModelEvaluation):
    data: str = options.path("lambada_test.jsonl, or the original .txt", options.REQUIRED)
    limit: int | None = options.limit("passages")
    context: int | None = options.context()

    view = View(
        {
            "run": "",
            "accuracy": ".3f",
            "standard_error": ".3f",
            "perplexity": ",.2f",
            "items": ",",
            "cut": ",",
        },
        plots.of_dots(None, "accuracy", "standard_error"),
        Summary((), (Metric("accuracy"), Metric("loss", "loss on the last word")), title="LAMBADA"),
    )

    def jobs(self, models: Sequence[ModelSource]) -> list[Job]:
        passages = lambada.read(self.data)[: self.limit]
        targets = sha256_of_examples(passages)
        measure = functools.partial(evaluate, passages=passages, context=self.context)
        return [Job(source, targets, measure) for source in models]
