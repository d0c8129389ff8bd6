"""Perplexity of whole documents, through a window that slides. Each token is a target exactly once."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from pe_jax import options
from pe_jax.data import per_token
from pe_jax.data.prepared.dataset import Split
from pe_jax.digests import sha256_of_examples
from pe_jax.errors import require
from pe_jax.evaluation import base, plots, scoring, statistics
from pe_jax.evaluation.base import Job, ModelSource, Progress, View, no_progress
from pe_jax.evaluation.loaded import LoadedModel
from pe_jax.rows import Metric, Rows, Summary

_MOST_WINDOWS = 2**21


def windows(document: np.ndarray, length: int, stride: int) -> Iterator[scoring.Request]:
    """The first window scores all of its `length` targets, and each later one the next `stride`.

    The document's first token, which is the separator, is never a target. The last window is full too.
    """
    require(0 < stride <= length, f"the stride must be from 1 to the length, {length}, not {stride}")
    ends = [1, *range(length + 1, len(document), stride), len(document)]
    for done, end in itertools.pairwise(ends):
        first = max(end - length - 1, 0)
        yield scoring.Request(document[first:end], done - first)


def require_few_windows(documents: Sequence[np.ndarray], length: int, stride: int) -> None:
    count = sum(1 + max(len(document) - length, 0) // stride for document in documents)
    require(
        count <= _MOST_WINDOWS,
        f"that is {count:,} windows, and the limit is {_MOST_WINDOWS:,}: score fewer tokens, or stride further",
    )


def documents_of(split: Split, tokens: int | None = None) -> list[np.ndarray]:
    """The documents that hold the split's first `tokens` targets, or all of them."""
    documents, left = [], tokens or len(split.tokens)
    for start, stop in itertools.pairwise(split.offsets):
        if left > 0 and stop - start > 1:
            documents.append(split.tokens[start : min(stop, start + left + 1)])
            left -= len(documents[-1]) - 1
    require(documents, "there is no text to score")
    return documents


def evaluate(
    loaded: LoadedModel,
    split: Split,
    length: int,
    stride: int,
    progress: Progress = no_progress,
    tokens: int | None = None,
) -> Rows:
    """One row, for the first `tokens` targets of the split or for all. Losses are in nats a token."""
    loaded.require_causal()
    documents = documents_of(split, tokens)
    requests = [list(windows(document, length, stride)) for document in documents]
    scored = iter(scoring.score(loaded.model, list(itertools.chain(*requests)), progress))
    sums = np.array([sum(next(scored).losses.sum() for _ in own) for own in requests])
    counts = np.array([len(document) - 1 for document in documents])
    size = sum(loaded.tokenizer.count_bytes(per_token.ids(document)) for document in documents)
    loss = float(sums.sum() / counts.sum())
    row = {
        "run": loaded.name,
        "length": length,
        "stride": stride,
        "loss": loss,
        "loss_margin": statistics.clustered_margin(sums, counts),
        "perplexity": float(np.exp(loss)),
        "bits_per_byte": float(sums.sum() / math.log(2) / size),
        "tokens": int(counts.sum()),
        "left_out": len(split.tokens) - len(split) - int(counts.sum()),
        "bytes": size,
        "documents": len(documents),
    }
    return [row]


class Perplexity(base.ScaledModelEvaluation):
    default_scoring = "causal", "conditional", "joint"
    config_keys = "lengths", "tokens"

    data: str | None = options.held_out()
    split: str | None = options.split("of each run's own data, in place of --data")
    length: int | None = options.count(
        "the window (default: each model's training length)", most=options.LONGEST
    )
    stride: int | None = options.count("how far it moves (default: half of it)", most=options.LONGEST)
    tokens: int | None = options.count("score only the first N targets")
    scoring: tuple[str, ...] | None = options.scoring(default_scoring, joint=True)
    parser: str | None = options.parser()

    view = View(
        {"run": "", "split": "", "length": ",", "stride": ",", "loss": ".3f", "loss_margin": ".3f"}
        | {"perplexity": ".2f", "bits_per_byte": ".3f", "tokens": ",", "left_out": ",", "documents": ","},
        plots.of_dots("split", "loss", "loss_margin"),
        Summary(
            ("split", "length"),
            (Metric("loss"), Metric("perplexity"), Metric("bits_per_byte")),
            title="Whole documents",
        ),
    )

    def jobs(self, models: Sequence[ModelSource]) -> Iterator[Job]:
        require(not (self.data and self.split), "give --data or --split, not both")
        return map(self._job, models)

    def _job(self, source: ModelSource) -> Job:
        name, length = self.split or "validation", self.length or source.train_length
        split, stride = source.text(self.data, name), self.stride or max(length // 2, 1)
        source.abstract_model().at_length(length).body.check_length(length)
        require(stride <= length, f"--stride would skip tokens: the window is only {length}")
        documents = documents_of(split, self.tokens)
        require_few_windows(documents, length, stride)

        def measure(loaded: LoadedModel, progress: Progress = no_progress) -> Rows:
            (row,) = evaluate(loaded, split, length, stride, progress, self.tokens)
            return [row | {"split": "given" if self.data else name}]

        targets = sha256_of_examples([sha256_of_examples(per_token.ids(document)) for document in documents])
        return Job(source, targets, measure)

    @classmethod
    def in_training(cls, source: ModelSource, config: dict[str, Any]) -> Iterator[dict[str, Any]]:
        splits = sorted(source.task().dataset.splits.keys() - {"train"}, reverse=True)
        for split, length in itertools.product(splits, config["lengths"] or [None]):
            yield {"split": split, "length": length, "tokens": config["tokens"]}

    @staticmethod
    def scalars(rows: Rows) -> dict[str, float]:
        return {f"{row['split']}_loss/{row['length']}": row["loss"] for row in rows}
