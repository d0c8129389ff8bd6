"""How flat is attention, by position? A NoPE model fails where it flattens (Wang et al., arXiv 2404.12224)."""

import collections
import math

import numpy as np
from scipy import special

from pe_jax.evaluation import plots, statistics
from pe_jax.evaluation.analyses import samples
from pe_jax.evaluation.analyses.samples import Analysis, Sample
from pe_jax.evaluation.base import Progress, View, no_progress
from pe_jax.evaluation.loaded import LoadedModel
from pe_jax.rows import Metric, Rows, Summary


def evaluate(loaded: LoadedModel, sample: Sample, progress: Progress = no_progress) -> Rows:
    """One row for each layer and position, which counts from 1. `uniform` is the most that the mask allows."""
    length = sample.tokens.shape[1]
    positions = np.unique([*samples.log_spaced(length), min(loaded.train_length, length)])
    found, kinds = collections.defaultdict(list), {}
    for layer in samples.attending(loaded, sample.tokens, progress):
        parts = [
            [
                special.entr(special.softmax(logits, axis=-1)).sum(axis=-1),
                np.log(np.isfinite(logits).sum(axis=-1)),
            ]
            for _, logits in layer.logits(positions - 1)
        ]
        found[layer.number].append(np.concatenate(parts, axis=-1).mean(axis=(1, 2)) / math.log(2))
        kinds[layer.number] = str(layer.kind)
    return [
        {"run": loaded.name, "layer": number, "kind": kinds[number], "position": int(position)}
        | {"entropy": bits, "uniform": most, "train_length": loaded.train_length}
        for number, batches in found.items()
        for position, bits, most in zip(positions, *np.mean(batches, axis=0).tolist(), strict=True)
    ]


class Entropy(Analysis):
    multiple = 4

    length: int | None = samples.length_option(multiple)

    measure = staticmethod(evaluate)
    view = View(
        {"run": "", "position": ",", "entropy": ".2f", "uniform": ".2f"},
        plots.of_panels("run", "layer", "position", {"entropy": "entropy (bits)"}, log=True),
        Summary(("kind", "position"), (Metric("entropy"),)),
        table_rows=lambda rows: statistics.means(rows, ("position",), "entropy", "uniform"),
    )
