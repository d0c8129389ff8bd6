"""Do the heads read lag out of the residual stream? (Dawes et al., arXiv 2609.38109)

With no encoding, a head's mean logit at lag d is the inner product of W_Q W_K^T with the lag moment
G(d) = mean of x_t x_(t-d)^T, times the scale. We know only a summary of the paper, so the details are ours.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float
from matplotlib.figure import Figure

from pe_jax import options
from pe_jax.errors import require
from pe_jax.evaluation import plots
from pe_jax.evaluation.analyses import samples
from pe_jax.evaluation.analyses.samples import Analysis, Sample
from pe_jax.evaluation.base import ModelSource, Progress, View, no_progress
from pe_jax.evaluation.loaded import LoadedModel
from pe_jax.models import lora, variants
from pe_jax.models.capture import Captured
from pe_jax.models.mixers.attention import Projections
from pe_jax.rows import Metric, Rows, Summary

_NEAR = (1, 2, 3, 4)


@dataclasses.dataclass
class _Sums:
    """One layer's figures, summed over the batches so far."""

    kind: str
    lags: np.ndarray
    logits: Any = 0.0  # [2, heads, lags]: the sum of the visible logits, and their count
    contrast: Any = 0.0  # [width, width]
    overlaps: Any = 0.0  # [heads]: the inner product of W_Q W_K^T with the contrast
    sizes: Any = 0.0  # [heads]: the norm of W_Q W_K^T, which is the same for every batch

    def add(self, layer: Captured) -> None:
        require(isinstance(layer.mixer, Projections), "the read-out needs a model with one residual stream")
        self.logits += _by_lag(layer, self.lags)
        contrast, overlaps, self.sizes = jax.device_get(_against_contrast(layer.mixer, layer.inputs.x))
        self.contrast += contrast
        self.overlaps += overlaps


def evaluate(loaded: LoadedModel, sample: Sample, progress: Progress = no_progress) -> Rows:
    """One row for each layer, head and lag that the layer sees. All but `logit` are the head's.

    `alignment` is the cosine between W_Q W_K^T and the lag contrast. Above 0, the head prefers what is near.
    """
    length = sample.tokens.shape[1]
    layers: dict[int, _Sums] = {}
    for layer in samples.attending(loaded, sample.tokens, progress):
        farthest = max(min(length // 2, (layer.kind.window or length) - 1), 1)
        layers.setdefault(layer.number, _Sums(str(layer.kind), samples.log_spaced(farthest))).add(layer)

    rows = []
    for number, sums in layers.items():
        contrast_size = np.sqrt(np.square(sums.contrast).sum())
        alignments = sums.overlaps / np.maximum(sums.sizes * contrast_size, 1e-30)
        # Gaussian projections favour no direction among the width^2, so their mean square cosine is 1 / width^2.
        random = 1 / len(sums.contrast)
        for head, (totals, counts) in enumerate(zip(*sums.logits, strict=True)):
            means = {int(lag): s / n for lag, s, n in zip(sums.lags, totals, counts, strict=True) if n}
            about = {"run": loaded.name, "layer": number, "kind": sums.kind, "head": head}
            about |= {"alignment": float(alignments[head]), "random": random}
            rows += [
                about | {"lag": lag, "logit": x, "gap": x - means[max(means)]} for lag, x in means.items()
            ]
    return rows


def lag_contrast(x: Float[Array, "B T D"]) -> Float[Array, "D D"]:
    """The lag moment at lags 1 to 4, less that at four lags from a quarter to half of the length."""
    length, half = x.shape[1], x.shape[1] // 2

    def mean_earlier_state(lags: Any) -> Array:
        return jnp.stack([x[:, half - lag : length - lag] for lag in lags if lag <= half]).mean(axis=0)

    far = np.linspace(length // 4, half, 4).round().astype(int)
    difference = mean_earlier_state(_NEAR) - mean_earlier_state(far)
    return jnp.einsum("bti,btj->ij", x[:, half:], difference) / (len(x) * (length - half))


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


@jax.jit
def _against_contrast(attention: Projections, x: Float[Array, "B T D"]) -> tuple[Array, Array, Array]:
    """The lag contrast, each head's inner product of W_Q W_K^T with it, and each head's norm of W_Q W_K^T."""
    config, width = attention.config, x.shape[-1]
    queries = _kernel(attention.query, attention.query_norm)
    queries = queries.reshape(
        width, config.num_kv_heads, -1, config.head_width
    )  # by the keys that they share
    keys = _kernel(attention.key, attention.key_norm).reshape(width, config.num_kv_heads, config.head_width)
    with jax.default_matmul_precision("highest"):
        contrast = lag_contrast(x.astype(jnp.float32))
        overlaps = jnp.einsum("ikgd,ikd->kg", queries, jnp.einsum("ij,jkd->ikd", contrast, keys))
        query_grams = jnp.einsum("ikgd,ikge->kgde", queries, queries)
        key_grams = jnp.einsum("ikd,ike->kde", keys, keys)
        sizes = jnp.sqrt(jnp.einsum("kgde,kde->kg", query_grams, key_grams))
    return contrast, overlaps.ravel(), sizes.ravel()


def _kernel(linear: Any, norm: Any) -> Float[Array, "D features"]:
    """W_Q or W_K, with the gains of any `model.qk_norm`."""
    kernel = lora.kernel_of(linear)
    if norm is None:
        return kernel
    gains = norm.scale[...].astype(jnp.float32) + isinstance(
        norm, variants.OffsetRMSNorm
    )  # its gain is 1 + scale
    return kernel * jnp.resize(gains, (1, linear.out_features))


class Readout(Analysis):
    shuffled: bool = options.option("shuffle each sequence's tokens, as a control", False)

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

    def sample(self, source: ModelSource) -> Sample:
        """Shuffling takes away the text's own likeness of near tokens, and leaves what the model's mixing adds."""
        sample = super().sample(source)
        if not self.shuffled:
            return sample
        return sample._replace(tokens=np.random.default_rng(0).permuted(sample.tokens, axis=1))
