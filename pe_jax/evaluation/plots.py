"""Figures of evaluation rows."""

import contextlib
import io
import itertools
import logging
import math
import textwrap
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from etils import epath
from matplotlib import colormaps, rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from pe_jax import storage, values
from pe_jax.errors import printable, require_choice
from pe_jax.evaluation import labels
from pe_jax.rows import Rows

log = logging.getLogger(__name__)

_MARK = "pe-jax"
_METADATA: dict[str, Any] = {"png": {"Software": _MARK}, "pdf": {"CreationDate": None}}
_MOST_LABELS = 150  # down the side of a plot of dots
_MOST_SHADES = 8  # in a legend


class Style(NamedTuple):
    label: str
    colour: Any


def new(width: float, height: float) -> Figure:
    """An empty figure of so many inches."""
    return Figure(figsize=(width, height), layout="constrained")


def panels(rows: Rows, by: str, line: str, x: str, ys: Mapping[str, str], *, log: bool = False) -> Figure:
    """A column of panels for each `by`, and a row for each key in `ys`, whose value labels it.

    A panel has a curve along `x` for each `line`. Curves that a number names are shaded in its order.
    """
    columns, curves = distinct(rows, by), distinct(rows, line)
    titles = labels.readable(map(str, columns))
    is_ordered = not isinstance(curves[0], str)
    if is_ordered:
        shades = colormaps["viridis"](np.linspace(0, 0.9, len(curves)))
        styles = {curve: Style(f"{line} {curve}", shade) for curve, shade in zip(curves, shades, strict=True)}
    else:
        styles = styles_of(curves)

    across = min(len(columns), 4)
    down = math.ceil(len(columns) / across)
    figure = new(1.5 + 3.4 * across, 2.7 * down * len(ys))
    grid = figure.subplots(down * len(ys), across, squeeze=False, sharey="row")
    for axes in grid.flat:
        axes.set_visible(False)
    handles, marks = {}, []
    for (index, column), (level, y) in itertools.product(enumerate(columns), enumerate(ys)):
        axes = grid[index // across * len(ys) + level, index % across]
        panel_rows = [row for row in rows if row[by] == column and y in row]
        for curve, (label, shade) in styles.items():
            if points := [(row[x], row[y]) for row in panel_rows if row[line] == curve]:
                (handles[label],) = axes.plot(*zip(*points, strict=True), color=shade, marker="o", ms=2.5)
        axes.set(visible=True, xlabel=x, ylabel="" if index % across else ys[y])
        axes.set_title("" if level else wrapped(titles[str(column)], 40), fontsize="medium")
        axes.spines[["top", "right"]].set_visible(False)
        if log:
            marks = length_axis(axes, {row["train_length"] for row in rows if "train_length" in row})
        else:
            axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    stride = math.ceil(len(handles) / _MOST_SHADES) if is_ordered else 1
    legend(figure, [*list(handles.items())[::stride], *marks])
    return figure


def of_panels(
    by: str, line: str, x: str, ys: Mapping[str, str], *, log: bool = False
) -> Callable[[Rows], Figure]:
    """`panels`, as a view's plot."""
    return lambda rows: panels(rows, by, line, x, ys, log=log)


def dots(
    rows: Rows, key: str | None, value: str, error: str | None, order: Sequence[str] = (), width: float = 9
) -> Figure:
    """Each run's `value`, plus and minus its `error`: on one line for each `key`, or else for each run.

    A run's place in `order`, if that is given, fixes its colour. Lines that are too many to name are numbered.
    """
    line_key = key or "run"
    runs, lines = distinct(rows, "run"), distinct(rows, line_key)
    styles = {run: Style(run, colour(number)) for number, run in enumerate(order)} or styles_of(runs)
    texts = lines if key else labels.readable(lines).values()
    names = [wrapped(text, 40) for text in texts] if len(lines) <= _MOST_LABELS else []
    inches = max(0.2, 0.08 * len(runs)) if key else 0.2  # of a line, unless its name needs more
    heights = np.array(
        [max(1, (0.2 + 0.15 * name.count("\n")) / inches) for name in names] or [1] * len(lines)
    )
    middles = dict(zip(lines, heights.cumsum() - heights / 2 - 0.5, strict=True))

    figure = new(width, 1 + inches * heights.sum() if names else 8)
    axes = figure.subplots()
    handles: dict[str, Any] = {}
    for number, run in enumerate(runs):
        run_rows = [row for row in rows if row["run"] == run]
        nudge = 0.7 * ((number + 0.5) / len(runs) - 0.5) if key else 0
        ys = [middles[row[line_key]] + nudge for row in run_rows]
        errors = [row.get(error or "") or 0 for row in run_rows]
        xs, errors = np.nan_to_num([[row[value] for row in run_rows], errors], nan=np.nan, posinf=np.nan)
        label, shade = styles[run]
        handles[label] = axes.errorbar(xs, ys, xerr=errors, fmt="o", ms=4, lw=1, color=shade)
    if chance := {middles[row[line_key]]: row["chance"] for row in rows if "chance" in row}:
        at = np.array(list(chance))
        handles["chance"] = axes.vlines(list(chance.values()), at - 0.5, at + 0.5, "grey", ":")
    if key:
        legend(figure, list(handles.items()))
    if names:
        axes.set_yticks(list(middles.values()), names, fontsize="small")
    axes.set(
        xlabel=(f"{value} \u00b1 {error}" if error else value).replace("_", " "),
        ylabel="" if names else f"{line_key}, by number",
        ylim=(heights.sum() - 0.5, -0.5),
    )
    axes.grid(axis="y", color="whitesmoke")
    axes.set_axisbelow(True)
    axes.spines[["top", "right"]].set_visible(False)
    return figure


def of_dots(key: str | None, value: str, error: str | None) -> Callable[[Rows], Figure]:
    """`dots`, as a view's plot."""
    return lambda rows: dots(rows, key, value, error)


def legend(figure: Figure, entries: Sequence[tuple[str, Any]]) -> None:
    """Puts names and their handles under the plots, in as many columns as fit. The figure grows to hold them."""
    width, height = figure.get_size_inches()
    texts = [wrapped(name, int(11 * width)) for name, _ in entries]
    longest = max(len(line) for text in texts for line in text.split("\n"))
    most_columns = max(int(width / (0.6 + 0.07 * longest)), 1)
    columns = math.ceil(len(texts) / math.ceil(len(texts) / most_columns))  # so that they are evenly filled
    handles = [handle for _, handle in entries]
    made = figure.legend(
        handles, texts, loc="outside lower center", frameon=False, fontsize="small", ncols=columns
    )
    with _drawing():
        box = made.get_window_extent()
    figure.set_size_inches(max(width, box.width / figure.dpi + 0.2), height + box.height / figure.dpi)


def ticks(axes: Axes, names: Mapping[float, str]) -> None:
    """Marks these values on the horizontal axis, and labels those that have room."""
    positions = axes.xaxis.get_transform().transform(np.array(sorted(names), float))
    least_gap = np.ptp(positions) / 9
    texts, last_labelled = [], -np.inf
    for value, position in zip(sorted(names), positions, strict=True):
        has_room = position - last_labelled >= least_gap
        texts.append(names[value] if has_room else "")
        last_labelled = position if has_room else last_labelled
    axes.set_xticks(sorted(names), texts)
    axes.xaxis.minorticks_off()


def distinct(rows: Rows, key: str) -> list[Any]:
    """The values under `key`, in the order that they first appear."""
    return list(dict.fromkeys(row[key] for row in rows))


def colour(number: int) -> tuple[float, ...]:
    """Matplotlib's ten usual colours, and then a lighter shade of each."""
    return colormaps["tab20"](2 * number % 20 + number // 10 % 2)


def styles_of(runs: Sequence[str]) -> dict[str, Style]:
    """Each run's entry in a legend. The seeds of one arm share theirs."""
    arms = labels.arms(runs)
    order = list(dict.fromkeys(arms.values()))
    return {run: Style(arm, colour(order.index(arm))) for run, arm in arms.items()}


def escaped(name: object) -> str:
    """A name that Matplotlib will not read as mathematics."""
    return str(name).replace("$", r"\$")


def wrapped(name: object, width: int) -> str:
    """As `escaped`, in lines of so many characters at most."""
    return escaped(textwrap.fill(printable(str(name)), width, break_on_hyphens=False))


def check_name(path: epath.Path) -> str:
    """The format that a plot's file name asks for."""
    require_choice("plot format", kind := path.suffix.lower().lstrip("."), ("png", "pdf", "svg"))
    return kind


class Picture(NamedTuple):
    """Where a figure is to go. A PNG whose name we chose says what it is of, in its `subject`."""

    path: epath.Path
    subject: str | None = None

    @classmethod
    def unused(cls, folder: epath.Path, name: str, subject: str) -> "Picture":
        """The first of NAME.png, NAME-2.png and so on that is free, or is our earlier picture of this subject."""
        numbered = (folder / f"{name}-{number}.png" for number in itertools.count(2))
        pictures = (cls(path, subject) for path in itertools.chain([folder / f"{name}.png"], numbered))
        return next(picture for picture in pictures if picture._may_be_saved())

    def save(self, figure: Figure) -> None:
        storage.write(self.path, render(figure, check_name(self.path), self.subject))

    def _may_be_saved(self) -> bool:
        if not self.path.exists() or self.path.is_dir():
            return not self.path.exists()
        return f"Software\0{_MARK} ({self.subject})".encode() in self.path.read_bytes()[:256]


def render(figure: Figure, kind: str, subject: str | None = None) -> bytes:
    """A PDF has TrueType fonts, as conferences refuse Matplotlib's usual Type 3."""
    metadata = {"Software": f"{_MARK} ({subject})"} if subject else _METADATA.get(kind)
    with _drawing(), rc_context({"pdf.fonttype": 42}):
        figure.savefig(content := io.BytesIO(), format=kind, dpi=130, metadata=metadata)
    return content.getvalue()


@contextlib.contextmanager
def _drawing() -> Iterator[None]:
    """Gives one warning in place of Matplotlib's for each character that its font lacks."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.filterwarnings("always", "Glyph .* missing")
        warnings.filterwarnings(
            "ignore", "constrained_layout not applied|Matplotlib currently does not support"
        )
        yield
    others = [warning for warning in caught if not str(warning.message).startswith("Glyph")]
    if len(others) < len(caught):
        log.warning(
            "A plot has characters that its font lacks. Add a font to font.family in your matplotlibrc."
        )
    for other in others:
        warnings.warn_explicit(other.message, other.category, other.filename, other.lineno)


def length_axis(axes: Axes, train_lengths: set[int]) -> list[tuple[str, Any]]:
    """Makes the horizontal axis one of lengths, marks those of training, and gives their entry for `legend`."""
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter(lambda value, _: values.short(int(value)))
    axes.spines[["top", "right"]].set_visible(False)
    return mark(axes, train_lengths, "training length")


def mark(axes: Axes, places: set[int], name: str) -> list[tuple[str, Any]]:
    lines = [axes.axvline(place, color="grey", ls="--", lw=1, zorder=0) for place in places]
    return [(name + "s" * (len(lines) > 1), line) for line in lines[:1]]
