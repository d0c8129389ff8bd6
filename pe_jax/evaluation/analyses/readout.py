"""Do the heads read lag out of the residual stream? (Dawes et al., arXiv 2609.38109)

With no encoding, a head's mean logit at lag d is the inner product of W_Q W_K^T with the lag moment
G(d) = mean of x_t x_(t-d)^T, times the scale. We know only a summary of the paper, so the details are ours.
"""

import collections
from typing import Any

import numpy as np
from jaxtyping import Float
from matplotlib.figure import Figure

from pe_jax.errors import require
from pe_jax.evaluation import plots
from pe_jax.evaluation.analyses import samples
from pe_jax.evaluation.analyses.samples import Analysis, Sample
from pe_jax.evaluation.base import Progress, View, no_progress
from pe_jax.evaluation.loaded import LoadedModel
from pe_jax.models import variants
from pe_jax.models.capture import Captured
from pe_jax.models.mixers.attention import Projections
from pe_jax.rows import Metric, Rows, Summary

_NEAR = (1, 2, 3, 4)
_DRAWS = 32


def evaluate(loaded: LoadedModel, sample: Sample, progress: Progress = no_progress) -> Rows:
    """One row for each layer, head and lag that the layer sees. All but `logit` are the head's."""
    length = sample.tokens.shape[1]
    contrasts: dict[int, Any] = collections.defaultdict(float)
    logits, projections = collections.defaultdict(list), {}
    for layer in samples.captured(loaded, sample.tokens, progress):
        lags = samples.log_spaced(max(min(length // 2, (layer.kind.window or length) - 1), 1))
        logits[layer.number].append(_by_lag(layer, lags))
        contrasts[layer.number] += lag_contrast(np.asarray(layer.inputs.x, np.float32))
        projections[layer.number] = str(layer.kind), lags, _projections(layer)

    rows, rng = [], np.random.default_rng(0)
    for number, (kind, lags, (queries, keys)) in projections.items():
        sums, counts = np.sum(logits[number], axis=0)
        contrast, shape = contrasts[number], (_DRAWS, 2, *queries[0].shape)
        drawn = [alignment(query, key, contrast) for query, key in rng.standard_normal(shape)]
        for head, pair in enumerate(zip(queries, keys, strict=True)):
            means = {int(lag): s / n for lag, s, n in zip(lags, sums[head], counts[head], strict=True) if n}
            about = {"run": loaded.name, "layer": number, "kind": kind, "head": head}
            about |= {
                "alignment": alignment(pair[0], pair[1], contrast),
                "random": np.sqrt(np.mean(np.square(drawn))),
            }
            rows += [
                about | {"lag": lag, "logit": x, "gap": x - means[max(means)]} for lag, x in means.items()
            ]
    return rows


def lag_contrast(x: Float[np.ndarray, "B T D"]) -> Float[np.ndarray, "D D"]:
    """The lag moment at lags 1 to 4, less that at four lags from a quarter to half of the length."""
    length, half = x.shape[1], x.shape[1] // 2
    far = np.linspace(length // 4, half, 4).round().astype(int)
    near, distant = (
        np.mean([x[:, half - d : length - d] for d in lags if d <= half], 0) for lags in (_NEAR, far)
    )
    return np.tensordot(x[:, half:], near - distant, axes=([0, 1], [0, 1])) / (len(x) * (length - half))


def alignment(query: Float[np.ndarray, "D d"], key: Float[np.ndarray, "D d"], contrast: np.ndarray) -> float:
    """The cosine between W_Q W_K^T and the lag contrast. Above 0, the head prefers what is near."""
    size = np.sqrt(np.sum((query.T @ query) * (key.T @ key))) * np.linalg.norm(contrast)
    return float(np.sum(query * (contrast @ key)) / max(size, 1e-30))


def by_head(rows: Rows) -> Rows:
    """Each head's row for its least lag, whose `gap` is the logit there less that at its greatest."""
    first = {(row["run"], row["layer"], row["head"]): row for row in reversed(rows)}
    return list(reversed(first.values()))


def plot(rows: Rows) -> Figure:
    rows = [row | {"panel": f"{row['run']}, layer {row['layer']}"} for row in rows]
    return plots.panels(rows, "panel", "head", "lag", {"gap": "mean logit, less the farthest"}, log=True)


def _by_lag(layer: Captured, lags: np.ndarray) -> Float[np.ndarray, "2 H lags"]:
    """The sum of the visible logits at each lag, and their count."""
    parts = layer.logits(samples.late_queries(layer.inputs.x.shape[1]))
    found = np.concatenate([np.take_along_axis(x, (t[:, None] - lags)[None, None], 3) for t, x in parts], 2)
    is_visible = np.isfinite(found)
    return np.array([found.sum(axis=(0, 2), where=is_visible, dtype=float), is_visible.sum(axis=(0, 2))])


def _projections(layer: Captured) -> tuple[np.ndarray, np.ndarray]:
    """W_Q and W_K for each query head, with the gains of any `model.qk_norm`, as [H, D, head width]."""
    attention: Any = layer.mixer
    width = layer.inputs.q.shape[-1]
    require(isinstance(attention, Projections), "the read-out needs a model with one residual stream")

    def matrices(linear: Any, norm: Any) -> np.ndarray:
        gains = 1 if norm is None else np.resize(np.asarray(norm.scale[...], float), linear.out_features)
        gains += isinstance(norm, variants.OffsetRMSNorm)  # whose gain is 1 + scale
        return (
            (np.asarray(linear.kernel[...], float) * gains)
            .reshape(linear.in_features, -1, width)
            .swapaxes(0, 1)
        )

    queries, keys = (
        matrices(attention.query, attention.query_norm),
        matrices(attention.key, attention.key_norm),
    )
    return queries, np.repeat(keys, len(queries) // len(keys), axis=0)


class Readout(Analysis):
    measure = staticmethod(evaluate)
    view = View(
        {
            "run": "",
            "layer": "d",
            "kind": "",
            "head": "d",
            "gap": "+.2f",
            "alignment": "+.3f",
            "random": ".3f",
        },
        plot,
        Summary(("layer",), (Metric("alignment"), Metric("random", "alignment of random projections"))),
        table_rows=by_head,
    )
