"""Finds the runs of a sweep that are stored under other names, as they are once it gains a key or its code changes."""

import dataclasses
import logging
from collections.abc import Callable, Collection, Iterator
from typing import Any

from etils import epath

from pe_jax import run_layout, storage
from pe_jax.config import identity, names
from pe_jax.config.sections import Config, TrainConfig, flatten, is_free_on_resume
from pe_jax.config.sweeps import Settings, Sweep
from pe_jax.data.tokenizers import SentencePiece
from pe_jax.errors import UserError
from pe_jax.evaluation import labels
from pe_jax.tasks import TASKS

log = logging.getLogger(__name__)

RATE = "train.learning_rate"

# A run may resume with other values of these, but it is then no stand-in for another.
_TELLING = "train.steps", "train.tokens", "data.path", "data.validation_path", "data.tokenizer"
_PATHS = *names.PATH_KEYS, "data.tokenizer"
_LEFT_TO_THE_DATA = "data.vocab_size", "data.parser", "task.classes"  # when they are empty


def home_of(
    config: Config, folder: epath.Path, label: str, read: Callable[[epath.Path], Config]
) -> epath.Path:
    """The folder of the run that has this label. If that holds a run of other code, the label gains a digest."""
    home = folder / label
    if not ((config.code_files or config.objects) and names.is_run(home) and run_layout.has_progress(home)):
        return home
    old = read(home)
    has_same_names = (old.model.encoding, old.task.name) == (config.model.encoding, config.task.name)
    if not has_same_names or _has_same_code(old, home, config):
        return home
    version = labels.code_version(" ".join(identity.Code.current(config).names().values()))
    beside = folder / ",".join(filter(None, [label, version]))
    log.info("%s was trained with other code, so this run is %s.", home, beside)
    return beside


def placed(
    configs: dict[str, Config], sweep: Sweep, folder: epath.Path, read: Callable[[epath.Path], Config]
) -> dict[str, Config]:
    """The configs, of which each that has no run yet moves to any other run in `folder` with its settings."""
    homes = {label: storage.path(config.run_dir) for label, config in configs.items()}
    new = [label for label, home in homes.items() if not names.is_run(home)]
    free, found = dict(_stored(folder, set(homes.values()), read)) if new else {}, dict(configs)
    for label in new:
        config = configs[label]
        for path, old in free.items():
            is_anothers = old.arm != config.arm and old.arm in sweep.arms
            resumed = _at_rate_of(old, path, config, sweep.points[label])
            if not is_anothers and _is_same(old, path, resumed, sweep.varied):
                log.info("%s is stored already, as %s.", label or "This run", path)
                found[label] = dataclasses.replace(config, run_dir=str(path))
                del free[path]
                break
    return found


def with_stored_rate(config: Config, settings: Settings, read: Callable[[epath.Path], Config]) -> Config:
    """The config, with the learning rate that its stored run took by default, unless `settings` give one."""
    folder = storage.path(config.run_dir)
    if not (config.init_from and names.is_run(folder)):
        return config
    resumed = _at_rate_of(read(folder), folder, config, settings)
    if resumed != config:
        message = "%s keeps the learning rate that it began with, %g. A new run would have %g."
        log.warning(message, folder, resumed.train.learning_rate, config.train.learning_rate)
    return resumed


def can_resume(old: Config, new: Config) -> bool:
    """Whether the settings allow it. Only a trainer, which reads the data and the user's code, can be sure."""
    stored = flatten(dataclasses.asdict(old))
    with_code = {"model.encoding": new.model.code_files, "task.name": new.task_file}
    for key, value in flatten(dataclasses.asdict(new)).items():
        is_loose = is_free_on_resume(key) or (key in _LEFT_TO_THE_DATA and not value) or with_code.get(key)
        if not is_loose and stored.get(key) not in (value, _absolute(value) if key in _PATHS else value):
            return False
    return True


def _at_rate_of(old: Config, path: epath.Path, new: Config, settings: Settings) -> Config:
    """Runs with `init_from` that releases 1 and 2 stored had the default rate of a new model."""
    was_default = old.train.learning_rate == TrainConfig.learning_rate and "learning_rate=" not in path.name
    if RATE in settings or not was_default:
        return new
    return dataclasses.replace(
        new, train=dataclasses.replace(new.train, learning_rate=old.train.learning_rate)
    )


def _stored(
    folder: epath.Path, taken: Collection[epath.Path], read: Callable[[epath.Path], Config]
) -> Iterator[tuple[epath.Path, Config]]:
    for path in (folder, *storage.children(folder)):
        if path not in taken and names.is_run(path):
            try:
                yield path, read(path)
            except UserError as error:
                log.warning("Passing over %s: %s", path, error)


def _is_same(old: Config, path: epath.Path, new: Config, varied: Collection[str]) -> bool:
    named = {word.partition("=")[0] for word in path.name.split(",")} - {
        "arm"
    }  # what the old run was swept over
    stored = flatten(dataclasses.asdict(old))
    for key, value in flatten(dataclasses.asdict(new)).items():
        is_loose = not value if key in _LEFT_TO_THE_DATA else is_free_on_resume(key)
        matters = not is_loose or key in _TELLING or key in varied or key.rpartition(".")[2] in named
        if matters and stored.get(key) not in (value, _absolute(value) if key in _PATHS else value):
            return False
    if (new.code_files or new.objects) and not _has_same_code(old, path, new):
        return False
    is_learned = new.data.vocab_size is None and (path / SentencePiece.filename).exists()
    return not is_learned or new.task.name not in TASKS or old.data.vocab_size == new.make_task().vocab_size


def _has_same_code(old: Config, path: epath.Path, new: Config) -> bool:
    digests = storage.read_manifest(path / run_layout.MANIFEST, run_layout.ADAPTED).get("modules")
    return identity.is_same(new, identity.Code.stored(old, path, digests), digests)


def _absolute(value: Any) -> Any:
    """As a run stores a path."""
    if isinstance(value, tuple):
        return tuple(map(_absolute, value))
    return storage.absolute(value) if isinstance(value, str) else value
