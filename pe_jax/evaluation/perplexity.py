"""Perplexity of whole documents, through a window that slides. Each token is a target exactly once."""

import itertools
import math
from collections.abc import Iterator

import numpy as np

from pe_jax.data import tagged
from pe_jax.data.dataset import Split
from pe_jax.errors import require
from pe_jax.evaluation import scoring, statistics
from pe_jax.evaluation.scoring import Request
from pe_jax.evaluation.subject import Progress, Rows, Subject, unwatched


def windows(document: np.ndarray, length: int, stride: int) -> Iterator[Request]:
    """The first window scores all of its `length` targets, and each later one the next `stride`.

    The document's first token, which is the separator, is never a target. The last window is full too.
    """
    require(0 < stride <= length, f"the stride must be from 1 to the length, {length}, not {stride}")
    ends = [1, *range(length + 1, len(document), stride), len(document)]
    for done, end in itertools.pairwise(ends):
        first = max(end - length - 1, 0)
        yield Request(document[first:end], done - first)


def evaluate(
    subject: Subject,
    split: Split,
    length: int,
    stride: int,
    progress: Progress = unwatched,
    tokens: int | None = None,
) -> Rows:
    """One row, for the first `tokens` targets of the split or for all. Losses are in nats a token."""
    subject.require_causal()
    require(tokens is None or tokens > 0, f"the number of target tokens must be positive, not {tokens}")
    documents, left = [], tokens or len(split.tokens)
    for start, stop in itertools.pairwise(split.offsets):
        if left > 0 and stop - start > 1:
            documents.append(split.tokens[start : min(stop, start + left + 1)])
            left -= len(documents[-1]) - 1
    require(documents, "there is no text to score")

    requests = [list(windows(document, length, stride)) for document in documents]
    scored = iter(scoring.score(subject.model, list(itertools.chain(*requests)), progress))
    sums = np.array([sum(next(scored).losses.sum() for _ in own) for own in requests])
    counts = np.array([len(document) - 1 for document in documents])
    size = sum(
        int(subject.tokenizer.byte_lengths[tagged.plain(document[1:])].sum()) for document in documents
    )
    loss = float(sums.sum() / counts.sum())
    row = {
        "run": subject.name,
        "length": length,
        "stride": stride,
        "loss": loss,
        "loss_margin": statistics.clustered_margin(sums, counts),
        "perplexity": float(np.exp(loss)),
        "bits_per_byte": float(sums.sum() / math.log(2) / size),
        "tokens": int(counts.sum()),
        "bytes": size,
        "documents": len(documents),
    }
    return [row]
