"""Figures of evaluation rows."""

import io
import itertools
import re
import textwrap
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from etils import epath
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from pe_jax import storage, values
from pe_jax.errors import require_choice
from pe_jax.evaluation import statistics
from pe_jax.evaluation.subject import Rows


def length(rows: Rows) -> Figure:
    """Loss by context length, beside each run's control, and loss by position in the longest context."""
    figure = Figure(figsize=(10, 3.8), layout="constrained")
    left, right = figure.subplots(1, 2)
    handles: list[tuple[Any, str]] = []
    for name, group in itertools.groupby(rows, key=lambda row: row["run"]):
        run = list(group)
        lengths = [row["length"] for row in run]
        (line,) = left.plot(lengths, [row["loss"] for row in run], marker="o", color=colour(len(handles)))
        left.plot(lengths, [row["control_loss"] for row in run], ":", color=line.get_color())
        # The band is the gain's interval: where it leaves out the control, the extra context mattered.
        losses, margins = np.array([[row["loss"], row["gain_margin"] or 0] for row in run]).T
        left.fill_between(
            lengths, losses - margins, losses + margins, color=line.get_color(), alpha=0.15, lw=0
        )
        bins = run[-1]["by_position"]
        right.plot([b["stop"] for b in bins], [b["loss"] for b in bins], color=line.get_color())
        handles.append((line, literal(name)))
    handles.append((left.plot([], [], ":", color="grey")[0], "context cut to the training length"))
    left.legend(*zip(*handles, strict=True), frameon=False)

    left.set(
        title="The same targets, with more context", xlabel="context (tokens)", ylabel="loss (nats a token)"
    )
    right.set(title="Along the longest context", xlabel="position")
    for axes in (left, right):
        length_axis(axes, {row["train_length"] for row in rows})
    left.set_xticks(ticks := sorted({row["length"] for row in rows}), map(values.short, ticks))
    return figure


def retrieval(rows: Rows) -> Figure:
    """Exact match on the length x depth grid: a row of maps for each run, and a column for each task."""
    runs, tasks, lengths, depths = (distinct(rows, key) for key in ("run", "task", "length", "depth"))
    size = len(tasks) * (1.1 + 0.5 * max(len(lengths), 3)) + 1, len(runs) * (1.3 + 0.3 * len(depths))
    figure = Figure(figsize=size, layout="constrained")
    cells = {(row["run"], row["task"], row["length"], row["depth"]): row["exact_match"] for row in rows}
    for run, strip in zip(runs, figure.subfigures(len(runs), squeeze=False).flat, strict=True):
        strip.suptitle(literal(run), fontweight="bold", fontsize="medium")
        for task, axes in zip(tasks, strip.subplots(1, len(tasks), squeeze=False).flat, strict=True):
            grid = np.array([[cells.get((run, task, n, depth), np.nan) for n in lengths] for depth in depths])
            image = axes.imshow(grid, vmin=0, vmax=1, aspect="auto")
            for (y, x), share in np.ndenumerate(grid):
                ink = "black" if share > 0.6 else "white"
                axes.text(x, y, f"{share:.0%}", ha="center", va="center", color=ink, fontsize="small")
            axes.set_xticks(range(len(lengths)), map(values.short, lengths))
            axes.set_yticks(range(len(depths)), (f"{depth:.0%}" for depth in depths))
            axes.set(title=task, xlabel="length (tokens)", ylabel="depth" if task == tasks[0] else "")
        strip.colorbar(image, ax=axes, label="exact match")
    return figure


def accuracy(rows: Rows) -> Figure:
    """Exact match on the last of the splits, as a mean over a sweep's seeds. Lengths past training are shaded."""
    rows = [
        row | {"run": re.sub(r"\b(name|seed)=\w+,?", "", row["run"]).strip(",/") or row["run"]}
        for row in rows
        if row["split"] == rows[-1]["split"]
    ]
    means = sorted(statistics.means(rows, ("task", "length"), "accuracy"), key=lambda row: row["length"])
    figure = panels(means, "task", "run", "length", {"accuracy": f"exact match ({rows[0]['split']})"})
    for task, axes in zip(distinct(means, "task"), figure.axes, strict=False):
        axes.set_ylim(-0.03, 1.03)
        if longer := [row["length"] for row in rows if (row["task"], row["lengths"]) == (task, "longer")]:
            axes.axvspan(min(longer) - 0.5, max(longer) + 0.5, color="whitesmoke", zorder=0)
    return figure


def panels(rows: Rows, by: str, line: str, x: str, ys: Mapping[str, str], *, log: bool = False) -> Figure:
    """A column of panels for each `by`, and a row for each key in `ys`, whose value labels it.

    A panel has a curve along `x` for each `line`. Curves that a number names are shaded in its order.
    """
    columns, names = distinct(rows, by), distinct(rows, line)
    across = min(len(columns), 4)
    down = -(-len(columns) // across)
    is_ordered = not isinstance(names[0], str)
    legend = 0.3 if is_ordered else 0.22 * len(names)
    figure = Figure(figsize=(1.5 + 3.4 * across, 2.7 * down * len(ys) + legend), layout="constrained")
    grid, handles = figure.subplots(down * len(ys), across, squeeze=False, sharey="row"), {}
    for axes in grid.flat:
        axes.set_visible(False)
    for (place, column), (level, y) in itertools.product(enumerate(columns), enumerate(ys)):
        axes = grid[place // across * len(ys) + level, place % across]
        for number, name in enumerate(names):
            own = [(row[x], row[y]) for row in rows if row[by] == column and row[line] == name and y in row]
            shade = (
                colormaps["viridis"](0.9 * number / max(len(names) - 1, 1)) if is_ordered else colour(number)
            )
            label = f"{line} {name}" if is_ordered else literal(name)
            if own:
                (handles[label],) = axes.plot(*zip(*own, strict=True), color=shade, marker="o", ms=2.5)
        axes.set(visible=True, xlabel=x, ylabel="" if place % across else ys[y])
        axes.set_title("" if level else textwrap.fill(literal(column), 40), fontsize="medium")
        axes.spines[["top", "right"]].set_visible(False)
        if log:
            length_axis(axes, {row["train_length"] for row in rows if "train_length" in row})
        else:
            axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    shown = list(handles)[:: -(-len(handles) // 8) if is_ordered else 1]
    ncols = min(len(shown), 3 * across + 1) if is_ordered else 1
    figure.legend([handles[k] for k in shown], shown, loc="outside lower center", frameon=False, ncols=ncols)
    return figure


def dots(rows: Rows, key: str | None, value: str, error: str | None, order: Sequence[str] = ()) -> Figure:
    """Each run's `value`, plus and minus its `error`: on one line for each `key`, or else for each run.

    A run's place in `order`, if that is given, fixes its colour.
    """
    runs, lines = distinct(rows, "run"), distinct(rows, key or "run")
    height = 1.2 + len(lines) * max(0.2, 0.08 * len(runs)) + 0.22 * len(runs) * bool(key)
    figure = Figure(figsize=(9, height), layout="constrained")
    axes = figure.subplots()
    handles: list[Any] = []
    for number, run in enumerate(runs):
        own = [row for row in rows if row["run"] == run]
        nudge = 0.7 * ((number + 0.5) / len(runs) - 0.5) if key else 0
        places = [lines.index(row[key or "run"]) + nudge for row in own]
        errors = [row.get(error or "") or 0 for row in own]
        centres, errors = np.nan_to_num([[row[value] for row in own], errors], nan=np.nan, posinf=np.nan)
        shade = colour((order or runs).index(run))
        handles.append(axes.errorbar(centres, places, xerr=errors, fmt="o", ms=4, lw=1, color=shade))
    labels = [literal(run) for run in runs]
    if chance := {lines.index(row[key or "run"]): row["chance"] for row in rows if "chance" in row}:
        middles = np.array(list(chance))
        handles.append(axes.vlines(list(chance.values()), middles - 0.5, middles + 0.5, "grey", ":"))
        labels.append("chance")
    if key:
        figure.legend(handles, labels, loc="outside upper right", frameon=False)
    axes.set_yticks(range(len(lines)), map(literal, lines), fontsize="small")
    axes.set(
        xlabel=(f"{value} \u00b1 {error}" if error else value).replace("_", " "),
        ylim=(len(lines) - 0.5, -0.5),
    )
    axes.grid(axis="y", color="whitesmoke")
    axes.spines[["top", "right"]].set_visible(False)
    return figure


def distinct(rows: Rows, key: str) -> list[Any]:
    """The values under `key`, in the order that they first appear."""
    return list(dict.fromkeys(row[key] for row in rows))


def colour(number: int) -> tuple[float, ...]:
    """Matplotlib's ten usual colours, and then a lighter shade of each."""
    return colormaps["tab20"](2 * number % 20 + number // 10 % 2)


def literal(name: object) -> str:
    """A name that Matplotlib will not read as mathematics."""
    return str(name).replace("$", r"\$")


def check_name(path: epath.Path) -> str:
    """The format that a plot's file name asks for."""
    require_choice("plot format", kind := path.suffix.lower().lstrip("."), ("png", "pdf", "svg"))
    return kind


def save(figure: Figure, path: epath.Path) -> None:
    storage.write(path, render(figure, check_name(path)))


def render(figure: Figure, kind: str) -> bytes:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing|constrained_layout not applied")  # for odd names
        figure.savefig(content := io.BytesIO(), format=kind, dpi=130)
    return content.getvalue()


def length_axis(axes: Axes, train_lengths: set[int]) -> None:
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter(lambda value, _: values.short(int(value)))
    axes.spines[["top", "right"]].set_visible(False)
    for train_length in train_lengths:
        axes.axvline(train_length, color="lightgrey", zorder=0)
