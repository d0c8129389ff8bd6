"""How an evaluation's rows are shown: as a table or JSON, and as a plot."""

import argparse
import contextlib
import dataclasses
import logging
from collections.abc import Callable, Iterator, Mapping

from etils import epath
from matplotlib.figure import Figure

from pe_jax import storage
from pe_jax.cli import common
from pe_jax.evaluation import plots
from pe_jax.evaluation.report.tables import Summary
from pe_jax.evaluation.subject import Rows
from pe_jax.models import public

log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class View:
    """How an evaluation's rows are shown.

    Attributes:
        columns: The keys that the table has, each with its format. One that no row has is left out.
        summary: How `pe-jax report` tabulates them.
        compare: Adds what needs the rows of all runs at once.
        condense: Makes the table's rows, where the JSON and the plot have too many for one.
    """

    name: str
    columns: Mapping[str, str]
    plot: Callable[[Rows], Figure]
    summary: Summary
    compare: Callable[[Rows], Rows] = list
    condense: Callable[[Rows], Rows] = list

    def show(self, rows: Rows, plot: epath.Path, *, as_json: bool = False) -> None:
        rows = self.compare(rows)
        if as_json:
            common.print_json(rows)
        else:
            shown = self.condense(rows)
            common.print_table(
                shown, {k: v for k, v in self.columns.items() if any(k in row for row in shown)}
            )
        with unless_read_only("the plot"):
            plots.save(self.plot(rows), plot)
            log.info("Saved the plot to %s", plot)


def show(arguments: argparse.Namespace, view: View, rows: Rows) -> None:
    """Shows rows that belong to no run."""
    about = {"evaluation": view.name, "settings": ""}
    view.show([row | about for row in rows], plot_path(arguments, view.name), as_json=arguments.json)


def plot_path(arguments: argparse.Namespace, name: str) -> epath.Path:
    """Where the plot goes: with the one run or sweep that was named, and otherwise here."""
    if arguments.plot:
        return storage.path(arguments.plot)
    is_ours = len(arguments.runs) == 1 and not public.is_public(arguments.runs[0])
    return storage.path(arguments.runs[0] if is_ours else ".") / f"{name}.png"


@contextlib.contextmanager
def unless_read_only(what: str) -> Iterator[None]:
    """A folder that cannot be written to does not cost the figures."""
    try:
        yield
    except OSError as error:
        log.warning("Cannot save %s: %s", what, error)
