"""Asks for the last word of each of LAMBADA's passages."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING

from etils import epy

from pe_jax.evaluation import base, options
from pe_jax.evaluation.base import Job, ModelSource, Progress, View, digest, no_progress
from pe_jax.rows import Metric, Rows, Summary

if TYPE_CHECKING:
    from pe_jax.evaluation.loaded import LoadedModel

with epy.lazy_imports():
    import numpy as np

    from pe_jax.data.benchmarks import lambada
    from pe_jax.evaluation import scoring, statistics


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


@dataclasses.dataclass(frozen=True, kw_only=True)
class Lambada(base.ScaledModelEvaluation):
    """Guessing a passage's last word."""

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
        base.dots(None, "accuracy", "standard_error"),
        Summary((), (Metric("accuracy"), Metric("loss", "loss on the last word")), title="LAMBADA"),
    )

    def jobs(self, models: Sequence[ModelSource]) -> list[Job]:
        passages = lambada.read(self.data)[: self.limit]
        targets, measure = (
            digest(passages),
            functools.partial(evaluate, passages=passages, context=self.context),
        )
        return [Job(source, targets, measure) for source in models]
