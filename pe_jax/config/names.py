"""What a run's directory is called, and how one is recognised."""

import collections
import re
from pathlib import Path
from typing import Any

from etils import epath

from pe_jax import storage
from pe_jax.config import files
from pe_jax.config.sections import is_free_on_resume
from pe_jax.data.config import paths
from pe_jax.digests import sha256
from pe_jax.errors import require
from pe_jax.run_layout import ADAPTED, CONFIG, MANIFEST, is_run

PATH_KEYS = ("run_dir", "init_from", "data.path", "data.validation_path", "data.cache_dir", "data.parser")


def of_sweep(points: list[dict[str, Any]]) -> list[str]:
    """A name for each run of a sweep, such as `encoding=rope,seed=1`. Those that would clash say more."""
    forms = [
        (_label(point), whole := _label(point, whole_paths=True), f"{whole}-{sha256(repr(point), 8)}")
        for point in points
    ]
    counts = collections.Counter(name for own in forms for name in set(own))
    found = [next((name for name in own if counts[name] == 1), None) for own in forms]
    require(None not in found, "the sweep lists a value twice")
    return [name or "" for name in found]


def default_folder(source: str, overrides: dict[str, Any], steps: dict[str, int]) -> epath.Path:
    """The folder of runs that were given no `run_dir`. It never holds one that they would extend.

    Args:
        source: The name of the preset or the file.
        overrides: The settings on the command line.
        steps: The `train.steps` of each run, by its name in the folder.
    """
    distinct = {key: value for key, value in overrides.items() if _names_a_run(key)}
    plain, counted = (
        storage.path("runs") / "-".join(filter(None, [source, _label(own)]))
        for own in (distinct, distinct | {"train.steps": next(iter(steps.values()))})
    )
    in_plain, in_counted = (
        [_was_planned_for(folder / name, count) for name, count in steps.items() if is_run(folder / name)]
        for folder in (plain, counted)
    )
    is_counted = "train.steps" in overrides or counted.exists()
    if not in_counted and all(in_plain) and (in_plain or not is_counted):
        return plain
    require(all(in_counted), f"{counted} holds a run with another train.steps: choose a run_dir")
    return counted


def spelt(value: str) -> str:
    """A value as a folder's name has it."""
    return re.sub(r"[^\w.+=-]+", "_", value).strip("_")


def _was_planned_for(folder: epath.Path, steps: int) -> bool:
    was_extended = storage.read_manifest(folder / MANIFEST, ADAPTED).get("extensions")
    return not was_extended and files.read(folder / CONFIG).get("train.steps") == steps


def _names_a_run(key: str) -> bool:
    return key in ("data.path", "data.tokenizer", "data.parser") or not (
        is_free_on_resume(key) or key.partition(".")[0] in ("sweep", "arms")
    )


def _label(settings: dict[str, Any], *, whole_paths: bool = False) -> str:
    def word(key: str, value: Any) -> str:
        is_cut = key in PATH_KEYS and not whole_paths
        value = paths(None, value, key) if key == "data.path" else value
        parts = value if isinstance(value, list | tuple) else [value]
        parts = [Path(str(part)).name if is_cut else part for part in parts]
        return spelt("_".join(map(str, parts)))

    label = ",".join(f"{key.rpartition('.')[2]}={word(key, value)}" for key, value in settings.items())
    return label if len(label) <= 120 else f"{label[:100]}-{sha256(label, 8)}"
