"""Trains a model, or each run of a sweep, and compares them. The same command resumes."""

from collections.abc import Sequence

from etils import epath

from pe_jax import hosts
from pe_jax.api import training
from pe_jax.cli import commands
from pe_jax.cli.eval import show
from pe_jax.config import loading
from pe_jax.data import text
from pe_jax.evaluation import EVALUATIONS, named, plots
from pe_jax.runs import Trained, run, sweeps


def main(arguments: commands.Train) -> None:
    experiment = loading.load(arguments.settings, resuming=True)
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
