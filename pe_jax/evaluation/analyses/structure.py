"""What does each layer know of a text's structure? The three targets are those of arXiv 2605.30022."""

import collections
import re

import numpy as np
from jaxtyping import Bool, Float

from pe_jax.data import per_token
from pe_jax.evaluation import plots
from pe_jax.evaluation.analyses import ridge, samples
from pe_jax.evaluation.analyses.samples import Analysis, Sample
from pe_jax.evaluation.base import Progress, View, no_progress
from pe_jax.evaluation.loaded import LoadedModel
from pe_jax.rows import Metric, Rows, Summary

TARGETS = "position", "segment", "progress"

_PLACES = 128  # of each sequence, at most


def evaluate(loaded: LoadedModel, sample: Sample, progress: Progress = no_progress) -> Rows:
    """One row for each stream, layer and target: a ridge probe's R^2 on other documents than it was fitted to."""
    is_test, length = samples.is_test(sample.documents), sample.tokens.shape[1]
    places = (
        np.linspace(1, length - 2, min(length - 2, _PLACES)).round().astype(int)
    )  # an encoder's ends are special
    tokens = per_token.ids(sample.tokens)
    enders = [t for t in np.unique(tokens) if re.search(r"[.,;:!?\n]", loaded.tokenizer.decode([t]))]
    wanted = np.stack([targets(row) for row in np.isin(tokens, enders)])[:, places]
    states = collections.defaultdict(list)
    for layer in samples.captured(loaded, sample.tokens, progress):
        for number, stream, x in layer.streams():
            states[stream, number].append(x[:, places])

    def halves(x: np.ndarray) -> list[np.ndarray]:
        return [x[side].reshape(-1, x.shape[-1]) for side in (~is_test, is_test)]

    rows, (fitted, truth) = [], halves(wanted)
    for (stream, number), parts in states.items():
        known, unknown = halves(np.concatenate(parts))
        errors = np.square(ridge.predict(known, fitted, unknown) - truth).mean(axis=0)
        for target, error, variance in zip(TARGETS, errors, truth.var(axis=0), strict=True):
            row = {"run": loaded.name, "target": target, "stream": stream, "layer": number}
            rows.append(row | {"r_squared": 1 - error / variance if variance else np.nan})
    return sorted(rows, key=lambda row: (TARGETS.index(row["target"]), row["stream"]))


def targets(ends_segment: Bool[np.ndarray, "T"]) -> Float[np.ndarray, "T 3"]:
    """Each token's position, the number of its segment, and how far through that it is, from 0 to 1."""
    segment, position = np.cumsum(ends_segment) - ends_segment, np.arange(len(ends_segment))
    sizes = np.bincount(segment)
    within = position - (np.cumsum(sizes) - sizes)[segment]
    return np.stack([position, segment, within / np.maximum(sizes[segment] - 1, 1)], axis=1)


class Structure(Analysis):
    sequences: int = samples.sequences_option(256)

    measure = staticmethod(evaluate)
    view = View(
        {"run": "", "target": "", "stream": "", "layer": "d", "r_squared": ".3f"},
        samples.by_stream(plots.of_panels("target", "run", "layer", {"r_squared": "R\u00b2"})),
        Summary(("target", "stream", "layer"), (Metric("r_squared"),)),
    )
