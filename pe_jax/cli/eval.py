"""Runs an evaluation, prints its rows as a table or as JSON, and saves its plot."""

import argparse
import dataclasses
import logging

from pe_jax import hosts, storage
from pe_jax.api import evaluations
from pe_jax.cli import common
from pe_jax.evaluation import plots
from pe_jax.evaluation.base import View, digest
from pe_jax.models.hf import public
from pe_jax.rows import Rows

log = logging.getLogger(__name__)


def main(arguments: argparse.Namespace) -> None:
    kind, names = arguments.evaluation, getattr(arguments, "runs", [])
    evaluation = kind.of({name: getattr(arguments, name) for name in kind.declared()})
    if arguments.plot:
        plots.check_name(storage.path(arguments.plot))
    rows = evaluations.measure(evaluation, names)
    if not hosts.is_leader():
        return
    if arguments.plot:
        picture = plots.Picture(storage.path(arguments.plot))
    else:
        options = dataclasses.asdict(evaluation) | evaluation.recorded() | {"mesh": None, "trust_code": None}
        picture = default_picture([arguments.out] if "out" in arguments else names, kind.name(), options)
    show(kind.view, rows, picture, as_json=arguments.json)


def show(view: View, rows: Rows, picture: plots.Picture, *, as_json: bool = False) -> None:
    rows = view.compare(rows)
    if as_json:
        common.print_json(rows)
    else:
        shown = view.table_rows(rows)
        common.print_table(shown, {k: v for k, v in view.columns.items() if any(k in row for row in shown)})
        if any("difference" in row for row in rows):
            log.info("Each difference is the run's figure minus that of %s.", rows[0]["run"])
    with evaluations.unless_read_only("the plot"):
        picture.save(view.plot(rows))
        log.info("Saved the plot to %s", picture.path)


def default_picture(runs: list[str], name: str, options: object) -> plots.Picture:
    """In the one run or sweep that was named, or else here. It replaces only that of the same runs and options."""
    if len(runs) == 1 and not public.is_public(runs[0]):
        return plots.Picture.unused(storage.path(runs[0]), name, digest(options))
    places = [run if run.startswith(public.PREFIX) else storage.absolute(run) for run in runs]
    return plots.Picture.unused(storage.path("."), name, digest(options, places))
