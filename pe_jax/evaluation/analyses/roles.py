"""Which term of the three-stream logit does each head rely on? The paper's equation is not known: this is ours."""

import collections

import numpy as np
from flax import nnx
from matplotlib.figure import Figure
from scipy import special

from pe_jax.encodings import streams
from pe_jax.errors import require
from pe_jax.evaluation import plots
from pe_jax.evaluation.analyses import samples
from pe_jax.evaluation.analyses.samples import Analysis, Sample
from pe_jax.evaluation.base import ModelSource, Progress, View, no_progress
from pe_jax.evaluation.loaded import LoadedModel
from pe_jax.models.capture import Captured
from pe_jax.rows import Metric, Rows, Summary

TERMS = "semantic", "absolute", "relative"

_CORNERS = (0.5, 0.75**0.5), (0, 0), (1, 0)


def evaluate(loaded: LoadedModel, sample: Sample, progress: Progress = no_progress) -> Rows:
    """One row for each head: each term's share of the KL divergence that removing one causes, and their sum in nats.

    The layer's input is held fixed, and the queries are up to 32 ordinary tokens of each sequence.
    """
    queries = samples.queries(1, sample.tokens.shape[1] - 2)
    found = collections.defaultdict(list)
    for layer in samples.captured(loaded, sample.tokens, progress):
        whole, *others = (
            _attention(each, queries) for each in (layer, *(without(layer, term) for term in TERMS))
        )
        found[layer.number].append(
            [special.rel_entr(whole, x + 1e-30).sum(-1).mean(axis=(0, 2)) for x in others]
        )
    return [
        {"run": loaded.name, "layer": number, "head": head, "role": TERMS[own.argmax()], "total": own.sum()}
        | dict(zip(TERMS, own / (own.sum() or 1), strict=True))
        for number, batches in found.items()
        for head, own in enumerate(np.mean(batches, axis=0, dtype=float).clip(0).T)
    ]


def without(layer: Captured, term: str) -> Captured:
    """The layer with one of `TERMS` left out of its logits. The special tokens' scalars are part of "absolute"."""
    q, edited = layer.inputs.q, layer._replace(block=nnx.clone(layer.block))
    dropped = {"absolute": "special", "relative": "table"}.get(term)
    edited.mixer.encoding = nnx.Param({name: x * (name != dropped) for name, x in layer.params.items()})
    kept = np.repeat([term != "semantic", term != "absolute"], q.shape[-1] // 2)
    return edited._replace(inputs=layer.inputs._replace(q=q * kept))


def plot(rows: Rows) -> Figure:
    """A triangle for each run, with a point for each head."""
    runs = plots.distinct(rows, "run")
    figure = plots.new(1 + 4 * len(runs), 4)
    for run, axes in zip(runs, figure.subplots(1, len(runs), squeeze=False).flat, strict=True):
        own = [row for row in rows if row["run"] == run]
        axes.fill(*np.transpose(_CORNERS), facecolor="whitesmoke", edgecolor="grey", zorder=0)
        for term, (x, y) in zip(TERMS, _CORNERS, strict=True):
            axes.text(x, y + (0.04 if y else -0.09), term, ha="center")
        points = np.array([[row[term] for term in TERMS] for row in own]) @ np.array(_CORNERS)
        dots = axes.scatter(*points.T, c=[row["layer"] for row in own], alpha=0.8, clip_on=False)
        axes.set(title=plots.escaped(run), aspect="equal", xlim=(-0.15, 1.15), ylim=(-0.12, 1))
        axes.set_axis_off()
        figure.colorbar(dots, ax=axes, label="layer", shrink=0.6, ticks=plots.distinct(own, "layer"))
    return figure


def _attention(layer: Captured, queries: np.ndarray) -> np.ndarray:
    return np.concatenate([x for _, x in layer.attention(queries)], axis=2)


class Roles(Analysis):
    measure = staticmethod(evaluate)
    view = View(
        {"run": "", "layer": "d", "head": "d", "role": ""} | dict.fromkeys(TERMS, ".2f") | {"total": ".3f"},
        plot,
        Summary(("layer",), (*map(Metric, TERMS), Metric("total", "divergence over the three terms"))),
    )

    def check(self, source: ModelSource) -> None:
        require(
            isinstance(source.abstract_model().body.pattern[0].encoding, streams.Streams),
            f"{source.name} is not a three-stream encoder",
        )
