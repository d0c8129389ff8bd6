"""The shape of absolute position: its principal components, their frequencies, and its angles with meaning."""

import collections

import jax.numpy as jnp
import numpy as np
from jaxtyping import Float
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from scipy import fft, linalg

from pe_jax.errors import require
from pe_jax.evaluation import plots
from pe_jax.evaluation.analyses import samples
from pe_jax.evaluation.analyses.samples import Sample
from pe_jax.evaluation.subject import Progress, Rows, Subject, unwatched
from pe_jax.models.base import Model

Matrix = Float[np.ndarray, "rows width"]

_COMPONENTS = 8
_LOW_BINS = 5  # of a cosine transform: up to two cycles over the whole length
_MEANINGS = 16  # the most dimensions of a semantic subspace


def check(name: str, model: Model) -> None:
    require(model.body.pattern[0].encoding.has("input"), f"{name} has no table of positions")


def table(model: Model, length: int) -> Matrix:
    """What the encoding gives each position at the input."""
    body = model.at_length(length).body
    zeros, positions = jnp.zeros((1, length, body.config.width)), jnp.arange(length)[None]
    found = np.asarray(body.pattern[0].encoding.input(body.encoding.get_value(), zeros, positions)[0], float)
    return found[:, body.config.width :] if found.shape[1] > body.config.width else found


def spectrum(subject: Subject, sample: Sample, progress: Progress = unwatched) -> Rows:
    """One row for each principal component of the table, which is layer 0, and of any position stream after a layer.

    A stream is taken as its mean over the sample, without the two ends, where an encoder has its special tokens.
    """
    means = collections.defaultdict(list, {0: [table(subject.model, sample.tokens.shape[1])]})
    for layer in samples.captured(subject, sample.tokens, progress):
        for number, stream, x in layer.streams():
            if stream == "position" and number:
                means[number].append(x.mean(axis=0)[1:-1])
    about = {"run": subject.name}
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


def subspaces(subject: Subject, sample: Sample, progress: Progress = unwatched) -> Rows:
    """The principal angles, in degrees, between the leading directions of position and of meaning, for each layer.

    At layer 0 those come from the two tables. After a layer, position is the stream's mean over the sample at each
    place, and meaning is what that leaves. `random` is the same angle for subspaces of those sizes that are random.
    """
    body, sums = subject.model.body, collections.defaultdict(list)
    require(
        body.width == body.config.width == table(subject.model, 4).shape[1],
        f"{subject.name} keeps position apart",
    )
    for layer in samples.captured(subject, sample.tokens, progress):
        x = np.asarray(layer.after, np.float32)[:, 1:-1]  # the first token's state is unlike all others'
        sums[layer.number + 1].append((x.mean(axis=0), np.tensordot(x, x, ([0, 1], [0, 1])) / x[..., 0].size))

    words = np.asarray(body.embed.embedding[...], float)[: subject.model.vocab_size]
    pairs = {0: (np.cov(table(subject.model, sample.tokens.shape[1]).T), np.cov(words.T))}
    for number, parts in sums.items():
        means, moment = (np.mean(each, axis=0, dtype=float) for each in zip(*parts, strict=True))
        pairs[number] = np.cov(means.T), moment - means.T @ means / len(means)
    width = body.config.width
    sizes, rng = (min(2, width // 4), min(_MEANINGS, width // 4)), np.random.default_rng(0)
    random = np.mean([_angles(*(rng.standard_normal((width, n)) for n in sizes)) for _ in range(16)], axis=0)
    return [
        {"run": subject.name, "layer": number, "angle": f"{n + 1}", "degrees": degrees, "random": random[n]}
        for number, pair in pairs.items()
        for n, degrees in enumerate(
            _angles(*(np.linalg.eigh(c)[1][:, -k:] for c, k in zip(pair, sizes, strict=True)))
        )
    ]


def plot_spectrum(rows: Rows) -> Figure:
    """For each run: variance by component, then the table's leading two: by position, by frequency, and in 2-D."""
    runs = plots.distinct(rows, "run")
    figure = Figure(figsize=(13, 3.1 * len(runs)), layout="constrained")
    for run, strip in zip(runs, figure.subfigures(len(runs), squeeze=False).flat, strict=True):
        strip.suptitle(plots.literal(run), fontweight="bold", fontsize="medium")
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
            axes.legend(frameon=False, fontsize="small")
            axes.xaxis.set_major_locator(MaxNLocator(5, integer=True))
    return figure


def plot_subspaces(rows: Rows) -> Figure:
    random = [
        row | {"run": "random subspaces", "degrees": row["random"]}
        for row in rows
        if row["run"] == rows[0]["run"]
    ]
    titled = [row | {"angle": f"principal angle {row['angle']}"} for row in rows + random]
    return plots.panels(titled, "angle", "run", "layer", {"degrees": "degrees"})


def _angles(first: Matrix, second: Matrix) -> np.ndarray:
    return np.degrees(linalg.subspace_angles(first, second))[::-1]
