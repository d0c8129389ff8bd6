"""The shape of absolute position: its principal components, and their frequencies."""

import collections

import jax.numpy as jnp
import numpy as np
from jaxtyping import Float
from matplotlib import ticker
from matplotlib.figure import Figure
from scipy import fft

from pe_jax.errors import require
from pe_jax.evaluation import plots
from pe_jax.evaluation.analyses import samples
from pe_jax.evaluation.analyses.samples import Analysis, Sample
from pe_jax.evaluation.base import ModelSource, Progress, View, no_progress
from pe_jax.evaluation.loaded import LoadedModel
from pe_jax.models.base import Model
from pe_jax.rows import Metric, Rows, Summary

Matrix = Float[np.ndarray, "rows width"]

_COMPONENTS = 8
_LOW_BINS = 5  # of a cosine transform: up to two cycles over the whole length


def require_table(source: ModelSource) -> None:
    encoding = source.abstract_model().body.pattern[0].encoding
    require(encoding.has("input"), f"{source.name} has no table of positions")


def table(model: Model, length: int) -> Matrix:
    """What the encoding gives each position at the input."""
    body = model.at_length(length).body
    zeros, positions = jnp.zeros((1, length, body.config.width)), jnp.arange(length)[None]
    found = np.asarray(body.pattern[0].encoding.input(body.encoding.get_value(), zeros, positions)[0], float)
    return found[:, body.config.width :] if found.shape[1] > body.config.width else found


def evaluate(loaded: LoadedModel, sample: Sample, progress: Progress = no_progress) -> Rows:
    """One row for each principal component of the table, which is layer 0, and of any position stream after a layer.

    A stream is taken as its mean over the sample, without the two ends, where an encoder has its special tokens.
    """
    means = collections.defaultdict(list, {0: [table(loaded.model, sample.tokens.shape[1])]})
    has_stream = loaded.model.body.pattern[0].encoding.stream_width
    for layer in samples.captured(loaded, sample.tokens, progress) if has_stream else ():
        for number, stream, x in layer.streams():
            if stream == "position" and number:
                means[number].append(x.mean(axis=0)[1:-1])
    about = {"run": loaded.name}
    return [
        about | {"layer": n} | row for n, parts in means.items() for row in components(np.mean(parts, axis=0))
    ]


def components(matrix: Matrix) -> Rows:
    """Each one's share of the variance, its cosine transform's share of power in the lowest bins, and its scores."""
    left, sizes, _ = np.linalg.svd(matrix - matrix.mean(axis=0), full_matrices=False)
    shares, powers = sizes**2 / max((sizes**2).sum(), 1e-30), fft.dct(left, axis=0, norm="ortho") ** 2
    return [
        {"component": n + 1, "variance": float(shares[n]), "cumulative": float(shares[: n + 1].sum())}
        | {"low_frequency": float(powers[:_LOW_BINS, n].sum()), "peak_bin": int(powers[:, n].argmax())}
        | ({"scores": (left[:, n] * sizes[n]).tolist()} if n < 2 else {})
        for n in range(min(_COMPONENTS, len(sizes)))
    ]


def plot(rows: Rows) -> Figure:
    """For each run: variance by component, then the table's leading two: by position, by frequency, and in 2-D."""
    runs = plots.distinct(rows, "run")
    figure = plots.new(13, 3.1 * len(runs))
    for run, strip in zip(runs, figure.subfigures(len(runs), squeeze=False).flat, strict=True):
        strip.suptitle(plots.escaped(run), fontweight="bold", fontsize="medium")
        (shares, curves, powers, picture), own = (
            strip.subplots(1, 4),
            [row for row in rows if row["run"] == run],
        )
        for layer in plots.distinct(own, "layer"):
            points = [(row["component"], row["cumulative"]) for row in own if row["layer"] == layer]
            shares.plot(
                *zip(*points, strict=True), marker="o", ms=3, label=f"layer {layer}" if layer else "table"
            )
        first, second = (row["scores"] for row in own[:2])
        for number, scores in enumerate([first, second], 1):
            curves.plot(scores, label=f"component {number}")
            power = fft.dct(scores, norm="ortho") ** 2
            powers.plot((power / max(power.sum(), 1e-30))[:32], marker="o", ms=3)
        strip.colorbar(picture.scatter(first, second, c=range(len(first)), s=9), ax=picture, label="position")
        shares.set(xlabel="components", ylabel="share of the variance", ylim=(0, 1.03))
        curves.set(xlabel="position", ylabel="score")
        powers.set(xlabel="bin of the cosine transform", ylabel="share of the power")
        picture.set(xlabel="component 1", ylabel="component 2")
        for axes in (shares, curves):
            axes.legend(frameon=False, fontsize="small", loc="lower left", bbox_to_anchor=(0, 1), ncols=3)
            axes.xaxis.set_major_locator(ticker.MaxNLocator(5, integer=True))
    return figure


class Spectrum(Analysis):
    measure = staticmethod(evaluate)
    check = staticmethod(require_table)
    view = View(
        {"run": "", "layer": "d", "component": "d", "variance": ".3f", "cumulative": ".3f"}
        | {"low_frequency": ".3f", "peak_bin": "d"},
        plot,
        Summary(
            ("layer", "component"), (Metric("cumulative", "cumulative variance"), Metric("low_frequency"))
        ),
        table_rows=lambda rows: [row for row in rows if row["component"] <= 3],
    )
