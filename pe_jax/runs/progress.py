"""How far each run has come, read from its small files. Nothing here imports JAX, so that it suits a login node."""

import logging
import os
import statistics
from collections.abc import Iterable
from typing import Any

import yaml
from etils import epath

from pe_jax import run_layout, storage
from pe_jax.errors import UserError, require
from pe_jax.rows import Row, Rows
from pe_jax.runs import heartbeat, metrics, sweeps

log = logging.getLogger(__name__)

NOT_STARTED, RUNNING, STOPPED, FINISHED = "not started", "running", "stopped", "finished"
DIVERGED, UNREADABLE = "diverged", "unreadable"

_FIGURES = "step", "steps", "saved_step", "loss", "tokens_per_second", "seconds_left"
_RECENT_ROWS = 10  # whose throughput gives the time that a stopped run still needs


def status(folders: str | os.PathLike | Iterable[str | os.PathLike]) -> Rows:
    """Says how far each run has come, as `pe-jax status` does. It changes nothing, and does not load JAX.

    Args:
        folders: A run's directory, a sweep's, or a folder of those; or a list of such.

    Returns:
        A row for each run, with its folder as `run`. Its `state` is "not started", "running", "stopped", "finished",
        "diverged" or "unreadable". `step` is the last logged step of `steps`, with its `loss` and its
        `tokens_per_second`. `saved_step` is that of the newest checkpoint, and `seconds_left` is an estimate.
        A figure that is not known is None.

    Example:
        unfinished = [row["run"] for row in pe.status("runs/sweep") if row["state"] != "finished"]
    """
    names = [folders] if isinstance(folders, str | os.PathLike) else list(folders)
    runs: list[epath.Path] = []
    for name in names:
        folder = storage.path(name)
        require(folder.is_dir(), f"the folder {name} does not exist")
        inside = _runs_in(folder)
        require(inside, f"{name} has no runs. A run appears there once its data is prepared")
        runs += inside
    return [of_run(run) for run in dict.fromkeys(runs)]


def of_run(folder: epath.Path) -> Row:
    """One row of `status`. A damaged run gives a warning, so that it does not hide the others."""
    row = {"run": str(folder), "state": NOT_STARTED} | dict.fromkeys(_FIGURES)
    if not run_layout.is_run(folder):
        return row
    try:
        return row | _read(folder)
    except (UserError, OSError) as error:
        log.warning("%s", error)
        return row | {"state": UNREADABLE}


def _runs_in(folder: epath.Path) -> list[epath.Path]:
    """The runs of a run's or a sweep's folder, or else those of each folder inside it."""
    if run_layout.is_run(folder) or sweeps.recorded(folder):
        return _runs_of_sweep(folder)
    return [run for child in storage.children(folder) if child.is_dir() for run in _runs_of_sweep(child)]


def _runs_of_sweep(folder: epath.Path) -> list[epath.Path]:
    """The runs that the sweep has planned, started or not, and then any others that are stored there."""
    planned = [folder if name == "." else folder / name for name in sweeps.recorded(folder)]
    stored = filter(run_layout.is_run, [folder, *storage.children(folder)])
    return list(dict.fromkeys([*planned, *stored]))


def _read(folder: epath.Path) -> Row:
    beat = heartbeat.read(folder)  # first, or a run that finishes meanwhile would seem to have stopped
    manifest = storage.read_manifest(folder / run_layout.MANIFEST, run_layout.ADAPTED)
    config = _config(folder / run_layout.CONFIG)
    steps = config["train"]["steps"]
    saved_step = max(run_layout.saved_steps(folder / run_layout.CHECKPOINTS), default=None)
    logged = metrics.read(folder / run_layout.METRICS)
    latest = beat or (logged[-1] if logged else {"step": 0})
    row = {key: latest.get(key) for key in _FIGURES} | {"steps": steps, "saved_step": saved_step}

    if beat is not None:
        if row["seconds_left"] is None:
            row["seconds_left"] = _seconds_for(steps - beat["step"], config, [*logged, beat])
        return row | {"state": RUNNING}
    if "diverged_at" in manifest:
        return row | {"state": DIVERGED}
    resumes_at = saved_step or 0
    unscored = metrics.unscored(config.get("eval", {}).get("also") or (), latest)
    if resumes_at >= steps and not unscored:
        return row | {"state": FINISHED, "seconds_left": 0}
    return row | {"state": STOPPED, "seconds_left": _seconds_for(steps - resumes_at, config, logged)}


def _config(path: epath.Path) -> dict[str, Any]:
    """A run's stored config as plain YAML, since its typed sections need JAX."""
    try:
        config = yaml.safe_load(path.read_bytes())
        sizes = [config["train"][key] for key in ("steps", "batch_size", "length")]
    except (yaml.YAMLError, KeyError, TypeError) as error:
        raise UserError(f"{path} is damaged: {error!r:.200}") from None
    require(all(isinstance(size, int) for size in sizes), f"{path} is damaged: its sizes are {sizes!r:.60}")
    return config


def _seconds_for(steps: int, config: dict[str, Any], logged: Rows) -> float | None:
    """The time that so many steps take at the latest throughput, if any was logged."""
    rates = [row["tokens_per_second"] for row in logged[-_RECENT_ROWS:] if row.get("tokens_per_second")]
    tokens = steps * config["train"]["batch_size"] * config["train"]["length"]
    return tokens / statistics.median(rates) if rates else None
