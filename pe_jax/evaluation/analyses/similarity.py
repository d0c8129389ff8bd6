"""Are the states of nearby tokens more alike than those of distant ones? (Zuo et al., arXiv 2501.00073)"""

import collections
import math

import numpy as np
from jaxtyping import Float
from scipy import stats

from pe_jax.evaluation import plots, statistics
from pe_jax.evaluation.analyses import samples
from pe_jax.evaluation.analyses.samples import Analysis, Sample
from pe_jax.evaluation.base import Progress, View, no_progress
from pe_jax.evaluation.loaded import LoadedModel
from pe_jax.rows import Metric, Rows, Summary

States = Float[np.ndarray, "B T D"]


def evaluate(loaded: LoadedModel, sample: Sample, progress: Progress = no_progress) -> Rows:
    """One row for each lag and each layer's output, with the input as layer 0. `adjacency` is the layer's."""
    lags, found = samples.log_spaced(sample.tokens.shape[1] // 2), collections.defaultdict(list)
    for layer in samples.captured(loaded, sample.tokens, progress):
        for number, stream, x in layer.streams():
            found[stream, number].append([*cosines(x, lags), adjacency(x)])
    return [
        {
            "run": loaded.name,
            "stream": stream,
            "layer": number,
            "lag": int(lag),
            "cosine": cosine,
            "adjacency": score,
        }
        for (stream, number), batches in found.items()
        for *by_lag, score in [np.mean(batches, axis=0).tolist()]
        for lag, cosine in zip(lags, by_lag, strict=True)
    ]


def cosines(x: States, lags: np.ndarray) -> list[float]:
    """The mean cosine between states that lie each lag apart."""
    x = _unit(x)
    return [float(np.einsum("btd,btd->bt", x[:, lag:], x[:, :-lag]).mean()) for lag in lags]


def adjacency(x: States) -> float:
    """Of two tokens before a third, how often the nearer is the more like it: 0.5 for no order, 1 for full.

    The paper's exact definition is not known to us. Here a token is not compared with itself, and a tie is half.
    """
    x, shares = _unit(x), []
    for row in samples.late_queries(x.shape[1]):
        for alike in np.einsum("btd,bd->bt", x[:, :row], x[:, row]).round(6):
            tied = sum(math.comb(n, 2) for n in np.unique(alike, return_counts=True)[1]) / math.comb(row, 2)
            tau = stats.kendalltau(np.arange(row), alike)[0] if tied < 1 else 0
            shares.append(0.5 + tau * math.sqrt(1 - tied) / 2)
    return float(np.mean(shares))


def _unit(x: States) -> States:
    return x / np.maximum(np.linalg.norm(x, axis=-1, keepdims=True), 1e-20)


class Similarity(Analysis):
    measure = staticmethod(evaluate)
    view = View(
        {"run": "", "stream": "", "layer": "d", "adjacency": ".3f", "cosine": ".3f"},
        samples.by_stream(plots.of_panels("run", "layer", "lag", {"cosine": "mean cosine"}, log=True)),
        Summary(("stream", "layer"), (Metric("adjacency"),)),
        table_rows=lambda rows: statistics.means(rows, ("stream", "layer"), "adjacency", "cosine"),
    )
