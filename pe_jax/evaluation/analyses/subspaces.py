"""The angles between the directions of position and of meaning, in a model that adds the two."""

import collections

import numpy as np
from matplotlib.figure import Figure
from scipy import linalg

from pe_jax.errors import require
from pe_jax.evaluation import plots
from pe_jax.evaluation.analyses import samples
from pe_jax.evaluation.analyses.samples import Analysis, Sample
from pe_jax.evaluation.analyses.spectrum import Matrix, require_table, table
from pe_jax.evaluation.base import Progress, View, no_progress
from pe_jax.evaluation.loaded import LoadedModel
from pe_jax.rows import Metric, Rows, Summary

_MEANINGS = 16  # the most dimensions of a semantic subspace


def evaluate(loaded: LoadedModel, sample: Sample, progress: Progress = no_progress) -> Rows:
    """The principal angles, in degrees, between the leading directions of position and of meaning, for each layer.

    At layer 0 those come from the two tables. After a layer, position is the stream's mean over the sample at each
    place, and meaning is what that leaves. `random` is the same angle for subspaces of those sizes that are random.
    """
    body, sums = loaded.model.body, collections.defaultdict(list)
    require(
        body.width == body.config.width == table(loaded.model, 4).shape[1],
        f"{loaded.name} keeps position apart",
    )
    for layer in samples.captured(loaded, sample.tokens, progress):
        x = np.asarray(layer.after, np.float32)[:, 1:-1]  # the first token's state is unlike all others'
        sums[layer.number + 1].append((x.mean(axis=0), np.tensordot(x, x, ([0, 1], [0, 1])) / x[..., 0].size))

    words = np.asarray(body.embed.embedding[...], float)[: loaded.model.vocab_size]
    pairs = {0: (np.cov(table(loaded.model, sample.tokens.shape[1]).T), np.cov(words.T))}
    for number, parts in sums.items():
        means, moment = (np.mean(each, axis=0, dtype=float) for each in zip(*parts, strict=True))
        pairs[number] = np.cov(means.T), moment - means.T @ means / len(means)
    width = body.config.width
    sizes, rng = (min(2, width // 4), min(_MEANINGS, width // 4)), np.random.default_rng(0)
    random = np.mean([_angles(*(rng.standard_normal((width, n)) for n in sizes)) for _ in range(16)], axis=0)
    return [
        {"run": loaded.name, "layer": number, "angle": f"{n + 1}", "degrees": degrees, "random": random[n]}
        for number, pair in pairs.items()
        for n, degrees in enumerate(_angles(*map(_leading_directions, pair, sizes)))
    ]


def plot(rows: Rows) -> Figure:
    random = [
        row | {"run": "random subspaces", "degrees": row["random"]}
        for row in rows
        if row["run"] == rows[0]["run"]
    ]
    titled = [row | {"angle": f"principal angle {row['angle']}"} for row in rows + random]
    return plots.panels(titled, "angle", "run", "layer", {"degrees": "degrees"})


def _leading_directions(covariance: Matrix, count: int) -> Matrix:
    width = len(covariance)
    return linalg.eigh(covariance, subset_by_index=(width - count, width - 1))[1]


def _angles(first: Matrix, second: Matrix) -> np.ndarray:
    return np.degrees(linalg.subspace_angles(first, second))[::-1]


class Subspaces(Analysis):
    sequences: int = samples.sequences_option(64)

    measure = staticmethod(evaluate)
    check = staticmethod(require_table)
    view = View(
        {"run": "", "layer": "d", "angle": "", "degrees": ".1f", "random": ".1f"},
        plot,
        Summary(("angle", "layer"), (Metric("degrees"),)),
    )
