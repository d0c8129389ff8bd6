"""How much each layer's queries and keys use each frequency of RoPE or PoPE, and PoPE's learned phases."""

import collections
from collections.abc import Iterator
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float
from matplotlib import ticker
from matplotlib.figure import Figure

from pe_jax.encodings import angles, base, compose, pope, rope
from pe_jax.errors import require
from pe_jax.evaluation import plots, statistics
from pe_jax.evaluation.analyses import samples
from pe_jax.evaluation.analyses.samples import Analysis, Sample
from pe_jax.evaluation.base import ModelSource, Progress, View, no_progress
from pe_jax.evaluation.loaded import LoadedModel
from pe_jax.rows import Metric, Rows, Summary

BANDS = "fast", "middle", "slow"  # thirds of the frequencies


def evaluate(loaded: LoadedModel, sample: Sample, progress: Progress = no_progress) -> Rows:
    """One row for each layer and frequency, with the mean size over tokens and heads.

    A size is the length of a pair of channels in RoPE, and a channel's magnitude in PoPE.
    """
    sizes, about = collections.defaultdict(list), {}
    for layer in samples.captured(loaded, sample.tokens, progress):
        if found := next(_rotating(layer.kind.encoding, layer.params), None):
            sizes[layer.number].append([_sizes(found[0], x) for x in (layer.inputs.q, layer.inputs.k)])
            about[layer.number] = found

    rows = []
    for number, (encoding, params) in about.items():
        query, key = np.mean(sizes[number], axis=0, dtype=float)
        if isinstance(encoding, rope.RoPE):
            rates = encoding.frequencies(len(query))
        else:
            rates = angles.geometric(encoding.base, len(query))
        for channel, rate in enumerate(rates):
            row = {"run": loaded.name, "layer": number, "channel": channel, "frequency": float(rate)}
            row |= {"band": BANDS[3 * channel // len(rates)], "query": query[channel], "key": key[channel]}
            if "phase" in params:
                phases = np.asarray(params["phase"], float)[:, channel]
                row |= {"phase": phases.mean(), "phase_by_head": phases.tolist()}
            rows.append(row)
    return rows


def plot(rows: Rows) -> Figure:
    """For each run, layer x frequency maps of how much queries and keys use each, and of the mean phase."""
    runs = plots.distinct(rows, "run")
    titles = {"query": "query size", "key": "key size"}
    if any("phase" in row for row in rows):
        titles["phase"] = "phase (radians)"
    figure = plots.new(3.7 * len(titles), 2.7 * len(runs))
    for run, strip in zip(runs, figure.subfigures(len(runs), squeeze=False).flat, strict=True):
        strip.suptitle(plots.escaped(run), fontweight="bold", fontsize="medium")
        own = [row for row in rows if row["run"] == run]
        for (key, title), axes in zip(titles.items(), strip.subplots(1, len(titles)), strict=True):
            grid = np.full([1 + max(row[index] for row in own) for index in ("layer", "channel")], np.nan)
            for row in own:
                grid[row["layer"], row["channel"]] = row.get(key, np.nan)
            if np.isnan(grid).all():
                axes.set_visible(False)
                continue
            limits: dict[str, Any] = {"cmap": "magma", "vmax": 0} if key == "phase" else {"vmin": 0}
            strip.colorbar(axes.imshow(grid, aspect="auto", origin="lower", **limits), ax=axes)
            axes.set(title=title, xlabel="frequency, from fast to slow", ylabel="layer")
            for axis in (axes.xaxis, axes.yaxis):
                axis.set_major_locator(ticker.MaxNLocator(integer=True, min_n_ticks=1))
    return figure


def _rotating(
    encoding: base.Encoding, params: base.Params
) -> Iterator[tuple[rope.RoPE | pope.PoPE, base.Params]]:
    return (each for each in compose.walk(encoding, params) if isinstance(each[0], rope.RoPE | pope.PoPE))  # type: ignore[misc]


def _sizes(encoding: rope.RoPE | pope.PoPE, x: Float[Array, "B T H D"]) -> Float[np.ndarray, "frequencies"]:
    flat = x.reshape(-1, x.shape[-1]).astype(jnp.float32)
    if isinstance(encoding, pope.PoPE):  # at position 0, a key's first half is its magnitudes
        keys = encoding.key({}, flat, jnp.zeros(1, jnp.int32), base.Context(jnp.int32(0), 1, 1.0, True))
        return np.abs(keys)[:, : x.shape[-1]].mean(axis=0)
    rotated = np.asarray(flat)[:, : int(x.shape[-1] * encoding.fraction)]
    first, second = (
        np.split(rotated, 2, axis=1) if encoding.layout == "half" else (rotated[:, ::2], rotated[:, 1::2])
    )
    return np.hypot(first, second).mean(axis=0)


class Frequencies(Analysis):
    measure = staticmethod(evaluate)
    view = View(
        {"run": "", "layer": "d", "band": "", "query": ".3f", "key": ".3f", "phase": ".3f"},
        plot,
        Summary(("band",), (Metric("query", "query size"), Metric("key", "key size"), Metric("phase"))),
        table_rows=lambda rows: statistics.means(rows, ("layer", "band"), "query", "key", "phase"),
    )

    def check(self, source: ModelSource) -> None:
        require(
            any(next(_rotating(kind.encoding, {}), None) for kind in source.abstract_model().body.pattern),
            f"{source.name} has no frequencies to show: it has neither RoPE nor PoPE",
        )
