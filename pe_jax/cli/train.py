"""Trains a model, or each run of a sweep, and compares them. The same command resumes."""

import logging
from collections.abc import Sequence

from etils import epath

from pe_jax import hosts, storage
from pe_jax.api import training
from pe_jax.cli import commands, common
from pe_jax.cli.eval import show
from pe_jax.config import loading
from pe_jax.data import text
from pe_jax.errors import require
from pe_jax.evaluation import EVALUATIONS, named, plots
from pe_jax.rows import Rows
from pe_jax.runs import Trained, progress, run, sweeps

log = logging.getLogger(__name__)


def main(arguments: commands.Train) -> None:
    require(arguments.index is None or not arguments.list, "give either --list or --index")
    require(arguments.list or not arguments.json, "--json applies only to --list")
    experiment = loading.load(arguments.settings, resuming=True)
    if arguments.list:
        _print_listing(training.listing(experiment.runs), as_json=arguments.json)
    elif arguments.index is None:
        _train_all(experiment)
    else:
        finished = training.run_all(experiment.runs, folder=experiment.folder, index=arguments.index)
        # The sweep's own plot is left alone, as the other tasks of a job array would overwrite it.
        _compare(finished, storage.path(experiment.runs[arguments.index].run_dir))


def _print_listing(rows: Rows, *, as_json: bool) -> None:
    if as_json:
        common.print_json(rows)
        return
    common.print_table(rows, {"index": "d", "state": "", "run": ""})
    waiting = [row["index"] for row in rows if row["state"] in (progress.NOT_STARTED, progress.STOPPED)]
    if waiting:
        log.info("To start or resume what is left as a job array: --array=%s", _ranges(waiting))


def _ranges(indices: Sequence[int]) -> str:
    """Rising indices, as `sbatch --array` takes them.

    >>> _ranges([0, 2, 3, 4])
    '0,2-4'
    """
    firsts = sorted(set(indices) - {index + 1 for index in indices})
    lasts = sorted(set(indices) - {index - 1 for index in indices})
    pairs = zip(firsts, lasts, strict=True)
    return ",".join(str(first) if first == last else f"{first}-{last}" for first, last in pairs)


def _train_all(experiment: loading.Experiment) -> None:
    try:
        finished = training.run_all(experiment.runs, folder=experiment.folder)
    except training.RunsDiverged as error:
        _compare(error.finished, experiment.folder)
        hosts.exchange(topic="comparing runs")  # the first host to fail would end the leader
        raise
    _compare(finished, experiment.folder)


def _compare(runs: Sequence[Trained], folder: epath.Path) -> None:
    """Shows the runs' final evaluations side by side."""
    if not hosts.is_leader():
        return
    directories = sweeps.in_order(folder, [trained.directory for trained in runs if trained.directory])
    for name in EVALUATIONS:
        paths = [directory / run.RESULTS / f"{name}.json" for directory in directories]
        if rows := [row for path in paths if path.exists() for row in text.read_json(path)]:
            view = named(name).view
            columns = {key: view.columns[key] for key in view.after_training or view.columns}
            show(view._replace(columns=columns), rows, plots.Picture.unused(folder, name, subject="training"))
