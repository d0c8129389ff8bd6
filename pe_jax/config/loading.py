"""From a YAML file or a preset, and `key=value` settings, to the config of each run."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from etils import epath

from pe_jax import objects, storage, values
from pe_jax.config import files, names, reuse, sweeps
from pe_jax.config.sections import Config, TrainConfig, flatten, quantity
from pe_jax.config.sweeps import in_full
from pe_jax.data.config import paths
from pe_jax.data.prepared import dataset
from pe_jax.data.readers import parsers
from pe_jax.errors import UserError, require, unknown
from pe_jax.evaluation import listed
from pe_jax.models import pattern
from pe_jax.models.hf import public
from pe_jax.tasks import TASKS

PRESETS = Path(__file__).parent.parent / "presets"

_WARMUP = "train.warmup_steps"
_FINE_TUNING_RATE, _LORA_RATE = 3e-5, 3e-4


class Experiment(NamedTuple):
    """One run, or a sweep's runs and the folder that holds them."""

    folder: epath.Path
    runs: list[Config]
    varied: list[set[str]]  # for each run, the keys that its arm and the sweep set


class _Warmup(NamedTuple):
    """A warm-up that the user did not choose, and the steps of the run that it was chosen for."""

    steps: int = TrainConfig.warmup_steps
    of: int = TrainConfig.steps

    def fitted(self, steps: int) -> int:
        """In a shorter run it takes at most a tenth, or its own share if that is more."""
        return min(self.steps, max(steps // 10, steps * self.steps // self.of))


def presets() -> list[str]:
    return sorted(path.stem for path in PRESETS.glob("*.yaml"))


def load(arguments: Sequence[str], *, resuming: bool = False) -> Experiment:
    """Reads a command line: perhaps a file or a preset's name, then settings. See `experiment`."""
    source = arguments[0] if arguments and _is_source(arguments[0]) else None
    return experiment(source, dict(map(_override, arguments[source is not None :])), resuming=resuming)


def experiment(source: str | None, overrides: dict[str, Any], *, resuming: bool = False) -> Experiment:
    """The runs of a file or a preset, with dotted keys that take precedence.

    With `resuming`, a run that is stored already keeps its folder, and its warm-up unless the user gives one.
    """
    name, settings = ("default", {}) if source is None else _source(source)
    for key in overrides:
        require(f"sweep.{key}" not in overrides, f"{key} is both set and swept")
    settings = _over(settings, {key: files.literal(value) for key, value in overrides.items()})
    try:
        sweep = sweeps.expand(settings, overrides)
        runs = {label: configure(own) for label, own in sweep.points.items()}
    except UserError as error:
        key = str(error).partition(" ")[0]
        is_in_file = source is not None and key in settings.keys() - overrides
        if is_in_file and (path := storage.path(source or "")).exists() and not path.is_dir():
            raise UserError(f"{files.place_of(key, path)}: {error}") from None
        raise

    if "run_dir" in settings:
        folders = [storage.path(run.run_dir) for run in runs.values()]
    else:
        steps = {label: run.train.steps for label, run in runs.items()}
        folders = [names.default_folder(name, overrides, steps)] * len(runs)
    for folder, (label, run) in zip(folders, runs.items(), strict=True):
        is_chosen = "run_dir" in settings and not label  # the user has named this very folder
        home = reuse.home_of(run, folder, label, _stored) if resuming and not is_chosen else folder / label
        run = dataclasses.replace(run, run_dir=str(home))
        is_unset = isinstance(sweep.points[label].get(_WARMUP, _Warmup()), _Warmup)
        if resuming and is_unset and names.is_run(home):
            run = _with_warmup(run, _stored(home).train.warmup_steps)
        runs[label] = run
    if resuming and len(set(folders)) == 1:
        runs = reuse.placed(runs, sweep, folders[0], _stored)
    if resuming:
        runs = {
            label: reuse.with_stored_rate(run, sweep.points[label], _stored) for label, run in runs.items()
        }
    return Experiment(folders[0], list(runs.values()), [sweep.varied_in[label] for label in runs])


def configure(settings: dict[str, Any]) -> Config:
    """One new run, from dotted keys: as `build`, with what `init_from` passes on and a warm-up that fits."""
    if not isinstance(warmup := settings.get(_WARMUP, _Warmup()), _Warmup):
        return build(_inherit(settings))
    config = build(_inherit({key: value for key, value in settings.items() if key != _WARMUP}))
    return _with_warmup(config, warmup.fitted(config.train.steps))


def build(settings: dict[str, Any]) -> Config:
    """The config for these dotted keys. Unset keys take their defaults."""
    is_twice = "train.steps" in settings and str(settings.get("train.tokens")).lower() not in ("none", "null")
    require(not is_twice, "train.tokens takes the place of train.steps: give only one of them")
    tree: dict[str, Any] = {}
    known = values.keys(Config)
    for key, value in settings.items():
        if isinstance(value, UserError):
            raise value
        # Looked up among all keys, so that one in the wrong section finds its own.
        if not any(
            key == name or name.startswith(f"{key}.") or key.startswith(f"{name}.")
            for name in [*known, "task"]
        ):
            raise unknown(
                "key", key, [name for name in known if name.endswith("." + key.rpartition(".")[2])] or known
            )
        *sections, last = key.split(".")
        node = tree
        for depth, section in enumerate(sections, 1):
            if node.get(section) in (None, {}):  # an empty section gets a dict of this run's own
                node[section] = {}
            node = node[section]
            require(
                isinstance(node, dict), f"cannot set {key}: {'.'.join(sections[:depth])} is not a section"
            )
        node[last] = value
    return values.build(Config, tree)


def _stored(folder: epath.Path) -> Config:
    return build(files.read(folder / names.CONFIG))


def _with_warmup(config: Config, steps: int) -> Config:
    return dataclasses.replace(config, train=dataclasses.replace(config.train, warmup_steps=steps))


def _is_source(argument: str) -> bool:
    """Whether the first argument names a config. A file's path may have a `=`, as a run's often does."""
    before, equals, after = argument.partition("=")
    return not equals or "://" in before or ("://" not in after and storage.path(argument).exists())


def _source(name: str, extending: tuple[epath.Path, ...] = ()) -> tuple[str, dict[str, Any]]:
    """A file's or a preset's settings, over those of the one that it `extends`."""
    path = extending[-1].parent / name if extending else storage.path(name)
    if not path.exists() or path.is_dir():
        require(not path.suffix and "/" not in name, f"the config file {name} does not exist")
        if name not in presets():
            raise unknown("preset", name, presets())
        path = epath.Path(PRESETS, f"{name}.yaml")
    require(storage.resolved(path) not in extending, f"{path} extends itself")
    if path.name == names.CONFIG and names.is_run(path.parent):
        return path.stem, {key: files.literal(value) for key, value in _of_run(path.parent).items()}
    own = {in_full(key): value for key, value in files.read(path).items()}
    if path.parent == PRESETS and _WARMUP in own:
        own[_WARMUP] = _Warmup(own[_WARMUP], own["train.steps"])
    parent = values.convert(
        str | None, files.resolved(own, own.keys() & {"extends"}).get("extends"), "extends"
    )
    own.pop("extends", None)
    inherited = {} if parent is None else _source(parent, (*extending, storage.resolved(path)))[1]
    return path.stem, _over(inherited, own)


def _over(below: dict[str, Any], above: dict[str, Any]) -> dict[str, Any]:
    """Both, but that a key above takes the place of one below that sets or sweeps the same, in the same arm."""

    def meaning(key: str) -> tuple[str, str]:
        arm, own = files.of_arm(key) if key.startswith("arms.") else ("", key)
        return arm, quantity(own)

    def stays(key: str) -> bool:  # a `${...}` may need a value that is swept above
        return key in above or f"sweep.{key}" in above or meaning(key) not in taken

    taken = set(map(meaning, above))
    return {key: value for key, value in below.items() if stays(key)} | above


def _of_run(folder: epath.Path) -> dict[str, Any]:
    """A stored run's settings. One that could run code is an error, until the user's own takes its place."""
    stored = files.read(folder / names.CONFIG)
    config = build(stored)
    risky = {
        "model.encoding": config.model.code_files or objects.NAME.search(config.model.encoding),
        "task.name": config.task.name not in TASKS,
        "train.optimizer": objects.NAME.search(config.train.optimizer),
        "data.parser": parsers.can_run_code(config.data.parser),
    }
    risky |= {
        key: value not in (None, "false")
        for key, value in stored.items()
        if key.startswith(f"{listed.KEY}.") and key.endswith(listed.RISKY_OPTIONS)
    }
    return stored | {
        key: UserError(f"{folder} uses {stored[key]}, which could run code: name that in {key} to allow it")
        for key in filter(risky.get, risky)
    }


def _inherit(settings: dict[str, Any]) -> dict[str, Any]:
    """With `init_from`, the model and the tokenizer default to that model's, and so do a run's data and task.

    The learning rate defaults to one for fine-tuning.
    """
    name = values.convert(str | None, settings.get("init_from"), "init_from")
    if name is None:
        return settings
    if public.is_public(name):
        source = public.PublicModel(name)
        inherited = flatten({"model": dataclasses.asdict(source.family.config)})
        inherited |= {"data.tokenizer": source.tokenizer_name} if source.family.reads_text else {}
        own = source.family.inherited()
        inherited |= (
            own
            if str(settings.get("task.name", own.get("task.name"))).lower() == own.get("task.name")
            else {}
        )
        predicts_tokens = source.family.reads_text
    else:
        stored = storage.path(name) / names.CONFIG
        require(
            stored.parent.is_dir() and stored.exists(), f"init_from={name} is not a run or a public model"
        )
        theirs = _of_run(stored.parent)
        corpora = [_corpora(own) for own in (theirs, theirs | settings)]
        same_task = "task.name" not in settings or str(settings["task.name"]).lower() == theirs["task.name"]
        kept = {"model": True, "task": same_task, "data": corpora[0] == corpora[1]}
        inherited = {k: x for k, x in theirs.items() if kept.get(k.partition(".")[0])}
        train = _stored(stored.parent).train
        inherited["train.length"] = train.length_at()
        encoding = theirs["model.encoding"]
        if isinstance(encoding, str):
            inherited["model.encoding"] = pattern.trained_at(encoding, train.length_at())
        if (
            isinstance(encoding, UserError)
            or build({k: x for k, x in theirs.items() if "model." in k}).model.token_inputs
        ):
            inherited |= {key: theirs[key] for key in ("data.parser", "data.tags")}
        inherited |= {
            "data.tokenizer": storage.absolute(name),
            "data.vocab_size": None,
            "model.attention": None,
        }
        predicts_tokens = theirs.get("task.token_head", theirs["task.name"] in TASKS)
    if str(settings.get("task.name", "language")).lower() not in TASKS:  # a user's task brings its data
        tokenizer = {"data.tokenizer": inherited["data.tokenizer"]} if predicts_tokens else {}
        inherited = {key: x for key, x in inherited.items() if not key.startswith("data.")}
        inherited |= tokenizer | {"task.token_head": predicts_tokens}
    has_adapters = values.convert(int | None, settings.get("train.lora"), "train.lora") is not None
    inherited[reuse.RATE] = _LORA_RATE if has_adapters else _FINE_TUNING_RATE
    is_prepared = [dataset.exists(storage.path(path)) for path in _corpora(inherited | settings)]
    if is_prepared and all(is_prepared):  # which has its own tokens and tags
        inherited = {key: x for key, x in inherited.items() if key not in ("data.tokenizer", "data.parser")}
    return inherited | settings


def _corpora(settings: dict[str, Any]) -> list[str]:
    found = paths(None, settings.get("data.path"), "data.path") or ()
    return [storage.absolute(path) or "" for path in ([found] if isinstance(found, str) else found)]


def _override(argument: str) -> tuple[str, Any]:
    """Values stay text, for their key's type to read, so that a path may hold any character."""
    key, equals, value = argument.partition("=")
    require(key and equals, f"expected key=value, not {argument!r}")
    is_list = key not in names.PATH_KEYS and value.startswith("[") and value.endswith("]")
    if not is_list:
        return in_full(key), value
    values.refuse_grouped(value, key)
    return in_full(key), values.split(value[1:-1]) if value[1:-1].strip() else []
