"""A figure for any table of a report."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from pe_jax.evaluation import plots
from pe_jax.reports.tables import TOKENS, Cell, Table

_MARKERS = "osD^vPX"  # so that lines differ in print too
_ACROSS = 3


def figure(table: Table, groups: Sequence[str]) -> Figure:
    """Lines where the cells run along a number, and otherwise dots. `groups` fixes each one's colour."""
    along = {cell[-1] for cell in table.cells} if table.by else set()
    if len(along) > 1 and not any(isinstance(x, str) for x in along):
        return _lines(table, groups)
    rows = [
        {"run": group, "cell": " ".join(table.words(cell))} | estimates[cell]._asdict()
        for cell in table.cells
        for group, estimates in table.estimates.items()
        if cell in estimates
    ]
    result = plots.dots(rows, "cell" if len(table.cells) > 1 else None, "mean", "spread", groups, width=6.5)
    (axes,) = result.axes
    only = map("{} {}".format, table.by, table.words(table.cells[0])) if len(table.cells) == 1 else ()
    axes.set_xlabel(plots.wrapped("; ".join([_quantity(table), *only]), 50))
    if table.baseline:
        axes.axvline(0, color="black", lw=0.8, zorder=0)
    return result


def _lines(table: Table, groups: Sequence[str]) -> Figure:
    """A panel for each value of the other keys. A band is the table's spread, each way."""
    cells = table.cells
    handles: dict[str, Any] = {}
    panels = list(dict.fromkeys(cell[:-1] for cell in cells))
    across, down = min(len(panels), _ACROSS), math.ceil(len(panels) / _ACROSS)
    result = plots.new(2.4 + 2.6 * across, 0.5 + 2.6 * down)
    has_one_unit = not {"field", "measure", "metric"} & set(table.by)
    grid = result.subplots(down, across, sharey=has_one_unit, squeeze=False)
    for axes in grid.flat[len(panels) :]:
        axes.set_visible(False)
    for panel, axes in zip(panels, grid.flat, strict=False):
        for group, estimates in table.estimates.items():
            points = [cell for cell in cells if cell[:-1] == panel and cell in estimates]
            handles[group] = _line(axes, table, group, points, groups.index(group))
        title = (x if isinstance(x, str) else f"{key} {x}" for key, x in zip(table.by, panel, strict=False))
        axes.set_title(plots.wrapped(", ".join(title), 30), fontsize="medium")
        marks = _axis(axes, table)
    for axes in grid[:, 0]:
        axes.set_ylabel(plots.wrapped(_quantity(table), 32))
    plots.legend(result, [*handles.items(), *marks])
    return result


def _line(axes: Axes, table: Table, group: str, cells: Sequence[Cell], number: int) -> Any:
    estimates, colour = table.estimates[group], plots.colour(number)
    points = [(cell[-1], estimates[cell].mean, estimates[cell].spread or 0) for cell in cells]
    x, mean, spread = np.nan_to_num(points, nan=np.nan, posinf=np.nan, neginf=np.nan).reshape(-1, 3).T
    marker, every = _MARKERS[number % len(_MARKERS)], max(len(x) // 8, 1)
    (line,) = axes.plot(x, mean, color=colour, marker=marker, markevery=every, ms=4, lw=1.3)
    axes.fill_between(x, mean - spread, mean + spread, color=colour, alpha=0.15, lw=0)
    if (chosen := table.chosen.get(group, ())) in cells:
        axes.plot(chosen[-1], estimates[chosen].mean, "o", ms=11, mfc="none", mec=colour)
    return line


def _axis(axes: Axes, table: Table) -> list[tuple[str, Any]]:
    """Scales and labels the horizontal axis, and gives the legend's entries for what it marks."""
    key, marks = table.by[-1], []
    ticks = {cell[-1]: table.words(cell)[-1] for cell in table.cells}
    axes.spines[["top", "right"]].set_visible(False)
    axes.set_xlabel(key.replace("_", " ") + " (tokens)" * (key in ("length", "position")))
    trained = {table.train_lengths.get(group, 0) for group in table.estimates} - {0}
    if key in ("length", "position"):
        marks = plots.length_axis(axes, trained)
    elif key == "size":
        marks = plots.mark(axes, trained, "training size")
    elif key == TOKENS:
        axes.set_xlabel("tokens trained")
        axes.xaxis.set_major_locator(MaxNLocator(5, integer=True))
        axes.xaxis.set_major_formatter(lambda tokens, _: _count(tokens))
    elif table.chosen:
        axes.set_xscale("log" if min(ticks) > 0 else "linear")
        marks = [("chosen", axes.plot([], [], "o", ms=9, mfc="none", mec="grey")[0])]
    else:
        axes.xaxis.set_major_locator(MaxNLocator("auto", integer=True))
    if len(ticks) <= 8 and key != TOKENS:
        plots.ticks(axes, ticks)
    if table.baseline:
        axes.axhline(0, color="black", lw=0.8, zorder=0)
    return marks


def _count(number: float) -> str:
    """
    >>> _count(800), _count(25_000), _count(2.5e9)
    ('800', '25K', '2.5B')
    """
    for size, suffix in (1e12, "T"), (1e9, "B"), (1e6, "M"), (1e3, "K"):
        if number >= size:
            return f"{number / size:g}{suffix}"
    return f"{number:g}"


def _quantity(table: Table) -> str:
    return table.quantity + f", minus that of {table.baseline}" * bool(table.baseline)
