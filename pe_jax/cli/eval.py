"""Runs an evaluation, prints its rows as a table or as JSON, and saves its plot."""

import dataclasses
import logging
from collections.abc import Sequence

from pe_jax import hosts, storage
from pe_jax.api import evaluations
from pe_jax.cli import commands, common
from pe_jax.digests import sha256_of_examples
from pe_jax.evaluation import plots
from pe_jax.evaluation.base import Evaluation, View
from pe_jax.models.hf import public
from pe_jax.rows import Rows

log = logging.getLogger(__name__)


def main(arguments: commands.Eval, evaluation: Evaluation) -> None:
    if arguments.plot:
        plots.check_name(storage.path(arguments.plot))
    rows = evaluations.measure(evaluation, arguments.runs)
    if not hosts.is_leader():
        return
    if arguments.plot:
        picture = plots.Picture(storage.path(arguments.plot))
    else:
        options = dataclasses.asdict(evaluation) | evaluation.recorded() | {"mesh": None, "trust_code": None}
        if options.get("step") is None:
            options.pop("step", None)
        folders = [str(options["out"])] if "out" in options else arguments.runs
        picture = default_picture(folders, evaluation.name(), options)
    show(evaluation.view, rows, picture, as_json=arguments.json)


def show(view: View, rows: Rows, picture: plots.Picture, *, as_json: bool = False) -> None:
    rows = view.compare(rows)
    named = evaluations.with_objects_named(rows)
    if as_json:
        common.print_json(rows)
    else:
        shown = view.table_rows(named)
        common.print_table(shown, {k: v for k, v in view.columns.items() if any(k in row for row in shown)})
        if any("difference" in row for row in rows):
            log.info("Each difference is the run's figure minus that of %s.", named[0]["run"])
    with evaluations.unless_read_only("the plot"):
        picture.save(view.plot(named))
        log.info("Saved the plot to %s", picture.path)


def default_picture(runs: Sequence[str], name: str, options: object) -> plots.Picture:
    """In the one run or sweep that was named, or else here. It replaces only that of the same runs and options."""
    if len(runs) == 1 and not public.is_public(runs[0]):
        return plots.Picture.unused(storage.path(runs[0]), name, sha256_of_examples(options))
    places = [run if run.startswith(public.PREFIX) else storage.absolute(run) for run in runs]
    return plots.Picture.unused(storage.path("."), name, sha256_of_examples(options, places))
