"""Training from Python: one run, or a sweep."""

import dataclasses
import logging
import os
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import optax
from etils import epath

from pe_jax import compilation, hosts, objects, storage, waiting
from pe_jax.config import loading, reuse
from pe_jax.config.sections import Config, leaves
from pe_jax.encodings import parse
from pe_jax.encodings.base import Encoding
from pe_jax.errors import RunError, require
from pe_jax.rows import Rows
from pe_jax.runs import Trained, progress, sources, sweeps
from pe_jax.runs.run import Run
from pe_jax.tasks.own import Task
from pe_jax.training.loop import Diverged
from pe_jax.training.optimizer import REPLACED
from pe_jax.training.trackers import OnMetrics
from pe_jax.training.trainer import Trainer

log = logging.getLogger(__name__)


def train(
    config: str | os.PathLike | None = None,
    settings: Mapping[str, Any] | None = None,
    *,
    task: Task | type[Task] | str | None = None,
    optimizer: optax.GradientTransformation | None = None,
    on_metrics: OnMetrics | None = None,
) -> Trained:
    """Trains one model, as `pe-jax train` does. The same call resumes it, or returns it at once if it is finished.

    Args:
        config: A preset's name or a YAML file. With None, every key has its default.
        settings: Dotted keys, which take precedence. `model.encoding` may be an `Encoding` or a list of them.
        task: Your own `Task`, or a task's name.
        optimizer: Any Optax transformation. It replaces the config's optimiser, schedule and clipping.
        on_metrics: Is called with each row of `metrics.jsonl` as it is logged.

    Returns:
        The trained run. Its weights are read when they are first used.

    Example:
        run = pe.train("lm_tiny", {"model.encoding": pe.PoPE(), "train.steps": 20}, on_metrics=print)
        last_loss = run.metrics[-1]["loss"]
    """
    experiment = _experiment(config, settings, task, optimizer)
    count = len(experiment.runs)
    require(count == 1, f"this is a sweep of {count} runs: use pe.sweep, or give each swept key one value")
    return run_all(experiment.runs, on_metrics)[0]


def sweep(
    config: str | os.PathLike | None = None,
    settings: Mapping[str, Any] | None = None,
    *,
    task: Task | type[Task] | str | None = None,
    optimizer: optax.GradientTransformation | None = None,
    on_metrics: OnMetrics | None = None,
    index: int | None = None,
) -> list[Trained]:
    """Trains each run of a sweep in turn. All are checked before the first one trains.

    If a run diverges, the others are still trained. A `RuntimeError` is then raised, whose `finished` has those.

    Args:
        config: As for `train`.
        settings: As for `train`. `sweep.KEY` lists the values of KEY, which may be objects too. `arms` maps
            names to settings, and each arm is crossed with the sweep.
        task: As for `train`.
        optimizer: As for `train`.
        on_metrics: As for `train`. It gets one run's rows after another's.
        index: Trains only the run that has this index in `list_runs`, in the folder that the whole sweep gives it.
            Several processes may each train one at the same time.

    Returns:
        The runs, arm by arm, in the order of the product of the lists.

    Example:
        runs = pe.sweep("lm_tiny", {"sweep.model.encoding": [pe.RoPE(), pe.PoPE()], "sweep.seed": [0, 1]})
        rows = pe.evaluate("length", runs, lengths=[128, 1024])
    """
    experiment = _experiment(config, settings, task, optimizer)
    return run_all(experiment.runs, on_metrics, folder=experiment.folder, index=index)


def list_runs(
    config: str | os.PathLike | None = None,
    settings: Mapping[str, Any] | None = None,
    *,
    task: Task | type[Task] | str | None = None,
    optimizer: optax.GradientTransformation | None = None,
) -> Rows:
    """Lists the runs of a sweep, as `pe-jax train --list` does. It trains nothing, and writes nothing.

    Args:
        config: As for `sweep`.
        settings: As for `sweep`.
        task: As for `sweep`.
        optimizer: As for `sweep`.

    Returns:
        A row for each run, with its `index`, its folder as `run`, and its `state`. The states are those of `status`,
        and "other settings" for a folder that holds a different run.

    Example:
        settings = {"sweep.seed": [0, 1, 2]}
        for row in pe.list_runs("lm_tiny", settings):
            if row["state"] == "not started":
                pe.sweep("lm_tiny", settings, index=row["index"])
    """
    return listing(_experiment(config, settings, task, optimizer).runs)


def listing(configs: Sequence[Config]) -> Rows:
    """The rows of `list_runs`."""
    return [
        {"index": index, "run": config.run_dir, "state": _state(config)}
        for index, config in enumerate(configs)
    ]


def _state(config: Config) -> str:
    """The state of the run that `config` asks for, which may be longer than the stored one, or another run."""
    folder = storage.path(config.run_dir)
    stored = progress.of_run(folder)
    if stored["state"] in (progress.NOT_STARTED, progress.UNREADABLE):
        return stored["state"]
    is_past_the_end = (stored["saved_step"] or 0) > config.train.steps
    if is_past_the_end or not reuse.can_resume(Run(folder).written, config):
        return "other settings"
    is_extended = stored["state"] == progress.FINISHED and stored["steps"] < config.train.steps
    return progress.STOPPED if is_extended else stored["state"]


class RunsDiverged(RunError):
    """Some runs of a sweep diverged. `finished` has the others."""

    def __init__(self, message: str, finished: list[Trained]) -> None:
        super().__init__(message)
        self.finished = finished


@compilation.cached()
def run_all(
    configs: Sequence[Config],
    on_metrics: OnMetrics | None = None,
    *,
    folder: epath.Path | None = None,
    index: int | None = None,
) -> list[Trained]:
    """Trains each run. One that diverges does not stop the others: `RunsDiverged` is raised after the last.

    All trainers are made first, so that a mistake in any shows before the first one trains. The sweep's `folder`
    keeps the order of all the runs, even if `index` picks one of them to train.
    """
    directories = [storage.path(config.run_dir) for config in configs]
    if index is not None:
        is_known = isinstance(index, int | np.integer) and 0 <= index < len(configs)
        require(is_known, f"no run has the index {index!r}: this sweep's go from 0 to {len(configs) - 1}")
        configs = [configs[index]]
    with waiting.on("checking the settings and preparing the data"):
        trainers = [Trainer(config, _own_optimizer(config), on_metrics) for config in configs]
    if folder is not None:
        with hosts.together():
            if hosts.is_leader():
                sweeps.record_order(folder, directories)
    finished, failures = [], []
    with waiting.on("training") as wait:
        for number, (config, trainer) in enumerate(zip(configs, trainers, strict=True), 1):
            wait.label = f"run {number} of {len(configs)}"
            try:
                trainer.train()
            except Diverged as error:
                if len(configs) == 1:
                    raise
                log.error("In %s, %s. The sweep goes on.", config.run_dir, error)
                failures.append(f"{config.run_dir} at step {error.step}")
            else:
                finished.append(Trained(sources.pinned(config.run_dir, config.objects)))
            wait.advance(number / len(configs))
    if failures:
        raise RunsDiverged(
            f"{len(failures)} of {len(configs)} runs diverged: {'; '.join(failures)}", finished
        )
    return finished


def _own_optimizer(config: Config) -> optax.GradientTransformation | None:
    name = config.train.optimizer
    return objects.find(name) if objects.NAME.fullmatch(name) else None


def _experiment(config: Any, settings: Any, task: Any, optimizer: Any) -> loading.Experiment:
    is_source = isinstance(config, str | os.PathLike | None)
    require(is_source, f"config is a preset's name or a file, not {config!r:.60}. Give keys as settings=")
    require(isinstance(settings, Mapping | None), f"settings is a dict of dotted keys, not {settings!r:.60}")
    given = {loading.in_full(key): value for key, value in leaves(dict(settings or {}))}
    require(
        isinstance(optimizer, optax.GradientTransformation | None),
        f"optimizer= takes an Optax transformation, such as optax.adam(1e-3), and not {optimizer!r:.80}",
    )
    chosen = [optimizer, given.get("train.optimizer"), *given.get("sweep.train.optimizer", ())]
    if any(isinstance(each, optax.GradientTransformation) for each in chosen):
        for key in given:
            require(key.removeprefix("sweep.") not in REPLACED, f"{key} cannot apply: optimizer= replaces it")
    for key, value in {"task.name": task, "train.optimizer": optimizer}.items():
        if value is not None:
            require(key not in given, f"{key} is given twice: in settings, and as an argument")
            given[key] = value
    overrides = {key: _plain(value, key) for key, value in given.items()}
    experiment = loading.experiment(config and os.fspath(config), overrides, resuming=True)
    for run, varied in zip(experiment.runs, experiment.varied, strict=True):
        if _own_optimizer(run) is not None:
            _require_not_replaced(varied)
    return experiment


def _require_not_replaced(varied: set[str]) -> None:
    """Runs that differ only in a key which their optimiser replaces would be one run under several names."""
    replaced = sorted(varied & REPLACED)
    require(
        not replaced,
        f"{', '.join(replaced)} cannot be swept, or set by an arm, where optimizer= replaces it: "
        "give sweep.train.optimizer a list of transformations",
    )


def _plain(value: Any, key: str) -> Any:
    """A value as a config file could have it."""
    if isinstance(value, Encoding):
        return parse.text_of(value)
    if isinstance(value, Task) or (isinstance(value, type) and issubclass(value, Task)):
        return objects.name(value)
    if isinstance(value, optax.GradientTransformation):
        return objects.name(value, "optax")
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    if isinstance(value, list | tuple | range):
        return [_plain(each, key) for each in value]
    if isinstance(value, Trained):
        return value._current().name_to_start_from()
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, dict) and (
        key.startswith(("arms.", "eval.also")) or key.endswith("length_schedule")
    ):
        return value
    hint = ": make an instance of it" * dataclasses.is_dataclass(value) * isinstance(value, type)
    require(isinstance(value, str | int | float | None), f"{key} cannot be {value!r:.60}{hint}")
    return value
