"""The picture of `pe-jax show`: a column for each encoding."""

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from pe_jax import values
from pe_jax.evaluation import plots
from pe_jax.rows import Rows

_ACROSS = 4
_LABELS = {"matching": "logit, matching key", "random": "logit, random key"}


def draw(rows: Rows) -> Figure:
    levels = len(_LABELS) + any(row["wavelengths"] for row in rows)
    across, down, heads = min(len(rows), _ACROSS), -(-len(rows) // _ACROSS), len(rows[0]["matching"])
    figure = plots.new(max(3.1 * across, 5), 2.1 * levels * down + 0.3)
    grid = figure.subplots(levels * down, across, squeeze=False)
    for axes in grid.flat:
        axes.set_visible(False)
    shades = colormaps["viridis"](np.linspace(0, 0.9, heads))
    for place, row in enumerate(rows):
        column = grid[place // across * levels :, place % across][:levels]
        column[0].set_title(plots.wrapped(row["encoding"], 32), fontsize="medium")
        for axes, content in zip(column, _LABELS, strict=False):
            _logits(axes, row, content, shades)
        if row["wavelengths"]:
            _wavelengths(column[-1], row)
    shown = np.unique(np.linspace(0, heads - 1, min(heads, 8)).round().astype(int))
    entries = [(f"head {head}", Line2D([], [], color=shades[head])) for head in shown]
    plots.legend(figure, [*entries, ("training length", Line2D([], [], color="grey", ls=":"))])
    return figure


def _logits(axes: Axes, row: dict, content: str, shades: np.ndarray) -> None:
    for curve, shade in zip(row[content], shades, strict=True):
        axes.plot(row["distances"], curve, color=shade, lw=0.8)
    _tokens_axis(axes, row, "distance")
    # A bias may fall without limit, and a key far below the best gets no weight anyway.
    seen = np.array([row["matching"], row["random"]], float)
    seen = seen[np.isfinite(seen)]
    high, low = max(seen.max(initial=0), 0.5), max(seen.min(initial=0), seen.max(initial=0) - 30)
    axes.set(ylabel=_LABELS[content], ylim=(low - 0.05 * (high - low), high + 0.05 * (high - low)))


def _wavelengths(axes: Axes, row: dict) -> None:
    found = np.array(row["wavelengths"])
    axes.plot(found, np.arange(len(found)), "o", ms=2, color=plots.colour(0))
    _tokens_axis(axes, row, "wavelength")
    longer = (found > row["train_length"]).sum()
    axes.set_ylabel("frequency's rank")
    axes.set_title(f"{longer} of {len(found)} never turn fully in training", fontsize="small")


def _tokens_axis(axes: Axes, row: dict, label: str) -> None:
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter(lambda value, _: values.short(int(value)))
    axes.axvline(row["train_length"], color="grey", ls=":")
    axes.spines[["top", "right"]].set_visible(False)
    axes.set(visible=True, xlabel=label)
