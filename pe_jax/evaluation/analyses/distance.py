"""How far back does each layer attend?"""

import collections

import numpy as np

from pe_jax.evaluation import plots, statistics
from pe_jax.evaluation.analyses import samples
from pe_jax.evaluation.analyses.samples import Analysis, Sample
from pe_jax.evaluation.base import Progress, View, no_progress
from pe_jax.evaluation.loaded import LoadedModel
from pe_jax.rows import Metric, Rows, Summary


def evaluate(loaded: LoadedModel, sample: Sample, progress: Progress = no_progress) -> Rows:
    """One row for each layer and range of distances, for queries in the second half of the sequences.

    A token is at distance 1 from itself, and a range ends at its `distance` and starts past half of that.
    `mass` is its share of attention, and `peaks` of the heads' strongest keys (as in arXiv 2305.19466).
    """
    length = sample.tokens.shape[1]
    ends = 2 ** np.arange((length - 1).bit_length() + 1)
    totals: dict[int, np.ndarray] = collections.defaultdict(lambda: np.zeros((3, len(ends))))
    kinds = {}
    for layer in samples.attending(loaded, sample.tokens, progress):
        kinds[layer.number] = str(layer.kind)
        for rows, weights in layer.attention(samples.late_queries(length)):
            distances = 1 + np.abs(rows[:, None] - np.arange(length))
            mass = weights.sum(axis=(0, 1))
            peaks = (np.arange(length) == weights.argmax(axis=-1)[..., None]).sum(axis=(0, 1))
            ranges = np.searchsorted(ends, distances).ravel()
            totals[layer.number] += [
                np.bincount(ranges, x.ravel(), len(ends)) for x in (mass, peaks, mass * distances)
            ]
    return [
        {"run": loaded.name, "layer": number, "kind": kinds[number], "distance": int(end)}
        | {
            "mass": mass[n] / mass.sum(),
            "peaks": peaks[n] / peaks.sum(),
            "mean_distance": moment.sum() / mass.sum(),
        }
        for number, (mass, peaks, moment) in totals.items()
        for n, end in enumerate(ends)
    ]


class Distance(Analysis):
    measure = staticmethod(evaluate)
    view = View(
        {"run": "", "layer": "d", "kind": "", "mean_distance": ".1f"},
        plots.of_panels(
            "run",
            "layer",
            "distance",
            {"mass": "share of attention", "peaks": "share of strongest keys"},
            log=True,
        ),
        Summary(("layer",), (Metric("mean_distance"),)),
        table_rows=lambda rows: statistics.means(rows, ("layer", "kind"), "mean_distance"),
    )
