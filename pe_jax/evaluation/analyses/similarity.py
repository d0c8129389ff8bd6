"""Are the states of nearby tokens more alike than those of distant ones? (Zuo et al., arXiv 2501.00073)"""

import collections

import numpy as np
from jaxtyping import Float, Int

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
    x, rows = _unit(x), samples.late_queries(x.shape[1])
    alike = (x[:, rows] @ x.swapaxes(1, 2)).round(6)
    is_earlier = np.arange(x.shape[1]) < rows[:, None]
    falling = _falling_pairs(np.where(is_earlier, alike, np.inf))
    rising = _falling_pairs(np.where(is_earlier, -alike, np.inf))
    pairs = rows * (rows - 1) / 2
    return float(np.mean(0.5 + (rising - falling) / pairs / 2))


def _falling_pairs(values: Float[np.ndarray, "... T"]) -> Int[np.ndarray, "..."]:
    """The number of pairs in each row whose earlier value is the greater, by a merge sort of all rows at once."""
    *shape, length = values.shape
    levels = (length - 1).bit_length()
    values = np.pad(values, [(0, 0)] * len(shape) + [(0, 2**levels - length)], constant_values=np.inf)
    counts = np.zeros(shape, int)
    for half in 2 ** np.arange(levels):
        values = values.reshape(*shape, -1, 2 * half)
        order = values.argsort(axis=-1, kind="stable")
        # A value of the second half moves forward past each greater one of the first, and no other moves forward.
        counts += np.maximum(order - np.arange(2 * half), 0).sum(axis=(-2, -1))
        values = np.sort(values, axis=-1)
    return counts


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
