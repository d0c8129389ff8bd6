"""Figures of evaluation rows."""

import io
import itertools
from typing import Any

from etils import epath
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from pe_jax import storage, values
from pe_jax.errors import require_choice

Rows = list[dict[str, Any]]


def length(rows: Rows) -> Figure:
    """Loss by context length, beside each run's control, and loss by position in the longest context."""
    figure = Figure(figsize=(10, 3.8), layout="constrained")
    left, right = figure.subplots(1, 2)
    handles = []
    for name, group in itertools.groupby(rows, key=lambda row: row["run"]):
        run = list(group)
        lengths = [row["length"] for row in run]
        (line,) = left.plot(lengths, [row["loss"] for row in run], marker="o")
        left.plot(lengths, [row["control_loss"] for row in run], ":", color=line.get_color())
        bins = run[-1]["by_position"]
        right.plot([b["stop"] for b in bins], [b["loss"] for b in bins], color=line.get_color())
        handles.append((line, name.replace("$", r"\$")))
    handles.append((left.plot([], [], ":", color="grey")[0], "context cut to the training length"))
    left.legend(*zip(*handles, strict=True), frameon=False)

    left.set(
        title="The same targets, with more context", xlabel="context (tokens)", ylabel="loss (nats a token)"
    )
    right.set(title="Along the longest context", xlabel="position")
    for axes in (left, right):
        _length_axis(axes, {row["train_length"] for row in rows})
    left.set_xticks(ticks := sorted({row["length"] for row in rows}), map(values.short, ticks))
    return figure


def check_name(path: epath.Path) -> str:
    """The format that a plot's file name asks for."""
    require_choice("plot format", kind := path.suffix.lower().lstrip("."), ("png", "pdf", "svg"))
    return kind


def save(figure: Figure, path: epath.Path) -> None:
    figure.savefig(content := io.BytesIO(), format=check_name(path), dpi=130)
    storage.write(path, content.getvalue())


def _length_axis(axes: Axes, train_lengths: set[int]) -> None:
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter(lambda value, _: values.short(int(value)))
    axes.spines[["top", "right"]].set_visible(False)
    for train_length in train_lengths:
        axes.axvline(train_length, color="lightgrey", zorder=0)
