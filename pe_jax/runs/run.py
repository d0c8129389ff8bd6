"""A run directory, which describes itself. docs/reference/formats.md lists what it holds."""

import contextlib
import dataclasses
import functools
import importlib.metadata
import platform
from collections.abc import Callable, Collection, Iterator
from typing import Any

import jax
from etils import epath
from flax import nnx
from jax.sharding import Mesh

from pe_jax import __version__, hosts, objects, storage
from pe_jax.config import files, loading
from pe_jax.config.sections import Config, TrainConfig, flatten, is_free_on_resume
from pe_jax.data import chats, prepare, text, tokenizers
from pe_jax.data.prepared import mixture
from pe_jax.data.prepared.dataset import Dataset
from pe_jax.data.readers import parsers
from pe_jax.errors import UserError, require
from pe_jax.models import sharding, weights
from pe_jax.models.hf import public
from pe_jax.run_layout import ADAPTED, CHECKPOINTS, CONFIG, FORMAT, MANIFEST, RESULTS, has_progress, is_run
from pe_jax.runs import checkpoints, code, lock, optimizers, sweeps
from pe_jax.tasks import TASKS
from pe_jax.tasks.base import Task

_ADVICE = "Choose another run_dir."
_PACKAGES = ("jax", "jaxlib", "flax", "optax", "orbax-checkpoint", "grain", "sentencepiece", "numpy")


class Run:
    """A stored run. Opening it changes nothing, and imports no code.

    Args:
        trust_code: Whether making its task or its model may import the files that it names.
        given: The names of the Python objects and of the files that the user has passed for it.

    Attributes:
        written: The config as it is stored.
        config: The same, but that it names the run's own copy of any file that has changed since.
    """

    def __init__(self, folder: epath.Path, *, trust_code: bool = False, given: Collection[str] = ()) -> None:
        require(is_run(folder), f"{folder} is not a run directory: it has no {MANIFEST}")
        self.folder, self._trust_code, self._given = folder, trust_code, given
        self.manifest = storage.read_manifest(folder / MANIFEST, ADAPTED, "data", "parameters")
        self.written = loading.build(files.read(folder / CONFIG))
        self.code = code.Stored(self.written, folder, self.manifest.get("modules"), given)
        self.config = self.code.config()
        self._is_pinned = False

    @functools.cached_property
    def step(self) -> int | None:
        """The step of the weights that `model` last gave. Until then, that of the newest checkpoint, if any."""
        return max(self.kept_steps(), default=None)

    @functools.cached_property
    def checksum(self) -> int | None:
        """Of the weights of `step`. It tells them from others that were later saved at the same step."""
        return checkpoints.checksum(self.folder / CHECKPOINTS, self.step)

    def pin(self) -> None:
        """Has `model` give the weights that are the newest now, however the run is trained afterwards."""
        self._is_pinned = self.checksum is not None

    def kept_steps(self) -> list[int]:
        """The steps that have a checkpoint, oldest first."""
        return checkpoints.steps(self.folder / CHECKPOINTS)

    def at_step(self, step: int) -> "Run":
        """The same run, whose `model` gives the weights of this step and of no other."""
        kept = self.kept_steps()
        listing = ", ".join(map(str, kept[-20:])) or "none"
        require(
            step in kept,
            f"{self.folder} has no checkpoint of step {step}: it has {'..., ' * (len(kept) > 20)}{listing}. "
            "train.keep_every says which steps a run keeps",
        )
        run = Run(self.folder, trust_code=self._trust_code, given=self._given)
        run.step, run._is_pinned = step, True
        return run

    def is_stored(self) -> bool:
        """Whether the folder still has the weights of `step`."""
        return self.checksum == checkpoints.checksum(self.folder / CHECKPOINTS, self.step)

    @property
    def encoding(self) -> str:
        """`model.encoding` with each file as NAME@DIGEST, so that equal text means equal code."""
        return self.code.by_content()["model.encoding"]

    @property
    def extensions(self) -> list[dict[str, int]]:
        """Each change of `train.steps`: up to `step`, the run followed a schedule of `steps` steps."""
        return self.manifest.get("extensions", [])

    @property
    def diverged_at(self) -> int | None:
        """The step at which a number was not finite, if that is how its latest training ended."""
        return self.manifest.get("diverged_at")

    @property
    def is_adapted(self) -> bool:
        """Whether it was trained with LoRA, so that `adapted` must put its model together."""
        return "lora" in self.manifest

    def has_progress(self) -> bool:
        """Whether it has a checkpoint or a result."""
        return self.step is not None or has_progress(self.folder)

    def tokenizer(self) -> tokenizers.Tokenizer:
        return tokenizers.stored(self.folder)

    def task(self, find: Callable[[], Dataset] | None = None) -> Task:
        """The run's task. It prepares its data again, unless `find` gives that."""
        if self.config.task.name not in TASKS:
            self._require_code()
        config = self.config if find else with_stored_tokenizer(self.config, self.folder)
        task = config.make_task(find)
        task.stored_data = self.manifest["data"]
        return task

    def dataset(self) -> Dataset:
        """The data that the run was trained on: from where it was prepared, or else prepared again."""
        known = self.manifest["data"]
        with contextlib.suppress(UserError, OSError):
            if known["prepared"] and (found := mixture.reopened(known["prepared"])).hash == known["hash"]:
                return found
        try:
            require(not parsers.can_run_code(self.config.data.parser), "its prepared set is gone")
            found = self.task().dataset
            require(found.hash == known["hash"], "it has changed")
        except UserError as error:
            raise UserError(
                f"cannot find the data of {self.folder}: {error}. Give other text with --data"
            ) from None
        return found

    def parser(self, name: str | None = None) -> parsers.Parser | None:
        """The parser that made the run's tags, found at `name` if that is given. None if it left only its trees."""
        known = self.manifest["data"]["syntax"]
        is_trusted, name = self._trust_code or name is not None, name or self.config.data.parser
        if name is None:
            return None
        require(
            is_trusted or not parsers.can_run_code(name),
            f"{self.folder} has its parser in {name}, which could run code: pass --parser or --trust-code",
        )
        try:
            found = parsers.find(name)
        except UserError as error:
            raise UserError(
                f"{self.folder} needs its parser: {error}. Say where it is with --parser"
            ) from None
        require(
            found.identity == known["identity"],
            f"{self.folder} was trained on the parses of {known['identity']}, and {name} is {found.identity}",
        )
        return found

    def abstract_model(self) -> Any:
        """The model, with shapes in place of its weights, and with attention left to suit this machine."""
        self._require_code()
        return nnx.clone(self._traced)

    def _require_code(self) -> None:
        """Raises unless the user's code that the run was made with is at hand, and may be run."""
        named = ", ".join(self.config.code_files)
        require(
            self._trust_code or not named,
            f"{self.folder} has its encoding or task in {named}; pass --trust-code to run that",
        )
        self.code.require_whole()
        python = self.manifest.get("versions", {}).get("python")
        given = list(filter(objects.NAME.fullmatch, self._given))
        for name in self.config.objects:
            require(
                name in self._given,
                f"{self.folder} was made with the object {name}, on Python {python}. "
                + f"Those given ({', '.join(given)}) differ. " * bool(given)
                + "Pass the same, unedited, as encoding= or task= to pe.runs.load",
            )
            objects.require_current(name)
        self.code.require_same_modules()

    @functools.cached_property
    def _traced(self) -> Any:
        task, config = self.config.make_task(), dataclasses.replace(self.config.model, attention=None)
        return jax.eval_shape(lambda: task.model(config, jax.random.key(0)))

    def model(self, mesh: Mesh) -> Any:
        """The model of the newest whole checkpoint, or of the pinned one, on `mesh`. `step` then says which."""
        structure, shapes = weights.split(self.abstract_model())
        return structure.merge(self.saved_weights(shapes, mesh))

    def saved_weights(self, shapes: weights.Weights, mesh: Mesh) -> weights.Weights:
        """As `model`, but only the arrays. `shapes` has all those that a checkpoint holds."""
        require(
            not self._is_pinned or self.is_stored(),
            f"{self.folder} no longer has the weights that it had at step {self.step}: open it again",
        )
        like = {"weights": sharding.placed(shapes, mesh)}
        loaded = checkpoints.load_newest(
            self.folder / CHECKPOINTS, like, self.step if self._is_pinned else None
        )
        if loaded is None:
            cause = " yet" if self.diverged_at is None else f": it diverged at step {self.diverged_at}"
            raise UserError(f"{self.folder} has no checkpoint{cause}")
        self.step, items = loaded
        self.checksum = checkpoints.checksum(self.folder / CHECKPOINTS, self.step)
        return items["weights"]


def find(name: str) -> list[epath.Path]:
    """The run of this name, or the runs of the sweep of this name. A run that grew into a sweep is both."""
    folder = storage.path(name)
    require(folder.is_dir(), f"the run directory {name} does not exist")
    return sweeps.in_order(folder, filter(is_run, [folder, *storage.children(folder)])) or [folder]


def with_stored_tokenizer(config: Config, folder: epath.Path) -> Config:
    """The config to prepare a run's data with. It keeps its tokenizer if the same files now prepare text otherwise."""
    if not is_run(folder) or not (folder / tokenizers.HuggingFace.filename).exists():
        return config
    name, begun = config.data.tokenizer, Run(folder)
    is_same_name = begun.written.data.tokenizer in (name, storage.absolute(name))
    if is_same_name and begun.has_progress() and not any(map(prepare.is_prepared, config.data.paths)):
        with contextlib.suppress(UserError, OSError):  # which preparing the data then reports
            named, stored = tokenizers.supplied(name), begun.tokenizer()
            if named != stored and named.has_pieces_of(stored):
                return dataclasses.replace(
                    config, data=dataclasses.replace(config.data, tokenizer=str(folder))
                )
    return config


def resolve(config: Config, dataset: Dataset) -> Config:
    """The config as a run stores it: with absolute paths, and with what the data decided."""
    code.require_current(config)
    paths: dict[str, Any] = {
        key: storage.absolute(getattr(config.data, key)) for key in ("validation_path", "cache_dir")
    }
    corpora = tuple(map(storage.absolute, config.data.paths))
    paths["path"] = corpora if corpora[1:] else next(iter(corpora), None)
    if config.data.tokenizer != "sentencepiece" and storage.path(config.data.tokenizer).exists():
        paths["tokenizer"] = storage.absolute(config.data.tokenizer)
    parser = config.data.parser or (dataset.syntax and dataset.syntax["parser"]) or None
    paths["parser"] = parser if parser is None or parsers.is_package(parser) else storage.absolute(parser)
    data = dataclasses.replace(config.data, **paths, vocab_size=dataset.tokenizer.vocab_size)
    is_named = config.init_from is None or config.init_from.startswith(public.PREFIX)
    init_from = config.init_from if is_named else storage.absolute(config.init_from)
    decided: dict[str, Any] = {
        key: tuple(names) for key, names in dataset.manifest.get("task", {}).items()
    }  # such as classes
    task = dataclasses.replace(config.task, **decided)
    return dataclasses.replace(config, task=task, data=data, init_from=init_from)


def check_folder(folder: epath.Path) -> None:
    """Raises unless the run directory is new, empty, or holds a run. It needs neither a model nor the data."""
    checkpoints.place(folder)
    if not is_run(folder):
        require(not folder.exists() or folder.is_dir(), f"run_dir {folder} is a file")
        others = [path for path in storage.children(folder) if not path.name.startswith(".")]
        was_started = (folder / lock.FILENAME).exists() and not (folder / CHECKPOINTS).exists()
        require(not others or was_started, f"{folder} is not empty, and is not a run. {_ADVICE}")


def check_available(config: Config, dataset: Dataset) -> None:
    """Raises unless the run directory is new, empty, or holds this very run."""
    folder = storage.path(config.run_dir)
    check_folder(folder)
    if not is_run(folder):
        return
    run = Run(folder)
    old, new = (flatten(dataclasses.asdict(c)) for c in (run.written, config))
    has_progress = run.has_progress()  # until then a file may be mended
    changes = [
        f"{key} is {old.get(key)} there and {value} here"
        for key, value in new.items()
        if old.get(key) != value and not is_free_on_resume(key) and not (has_progress and key in code.KEYS)
    ]
    changes += run.code.changes(config) if has_progress else []
    if not changes and run.manifest["data"]["hash"] != dataset.hash:
        changes.append("the corpus, the tokenizer or the parser has changed")
    require(not changes, f"{folder} holds a different run: {'; '.join(changes)}. {_ADVICE}")
    last, steps = run.step or 0, config.train.steps
    require(last <= steps, f"{folder} is at step {last}, past train.steps={steps}")
    require(
        last < steps or steps == old["train.steps"] or {"step": last, "steps": last} in run.extensions,
        f"{folder} is at step {last} of {old['train.steps']}, which is not the end of a run of {steps} steps",
    )


@contextlib.contextmanager
def claim(config: Config, dataset: Dataset) -> Iterator[epath.Path]:
    """Locks the run directory for this trainer."""
    folder = storage.path(config.run_dir)
    with contextlib.ExitStack() as stack:
        with hosts.together():
            check_available(config, dataset)
            if hosts.is_leader():
                stack.enter_context(lock.hold(folder))
                check_available(config, dataset)  # another trainer may have come and gone
                _name_arm(folder, config.arm)
        shared = hosts.gather((folder / lock.FILENAME).exists()).all()
        require(shared, f"{folder} is not the same folder on every host: use a shared disk or a bucket")
        yield folder


def _name_arm(folder: epath.Path, arm: str) -> None:
    """A stored run takes the name that its arm has now, even if it is finished."""
    if arm and is_run(folder) and (stored := Run(folder).written).arm != arm:
        storage.write(folder / CONFIG, files.dump(dataclasses.replace(stored, arm=arm)))


def describe(folder: epath.Path, config: Config, dataset: Dataset, facts: dict[str, Any], start: int) -> None:
    """Readies the folder for training from step `start`, and writes what a reader needs to know."""
    versions = {name: importlib.metadata.version(name) for name in _PACKAGES}
    manifest: dict[str, Any] = {
        "format": FORMAT,
        "data": {
            "hash": dataset.hash,
            "prepared": dataset.prepared,
            "syntax": dataset.syntax,
            "rules": dataset.rules,
        },
        "versions": {"pe_jax": __version__, "python": platform.python_version(), **versions},
        **facts,
    }
    if template := dataset.manifest.get(chats.TEMPLATE):
        manifest["data"][chats.TEMPLATE] = template
    if objects.NAME.fullmatch(config.train.optimizer):
        manifest["optimizer"] = optimizers.describe(objects.find(config.train.optimizer))
    if is_run(folder) and (old := Run(folder)).has_progress():
        recorded = old.manifest.get("modules")  # which go with its copies of the files
        manifest["modules"] = code.store_modules(config, folder) if recorded is None else recorded
        config = old.code.named_in(config)
        _preserve(old, config.train)
        manifest["extensions"] = _extensions(old, config.train.steps, start)
        storage.write_json(folder / MANIFEST, manifest)  # while the config still has the old train.steps
    else:
        manifest["modules"] = code.store_modules(config, folder)
        code.store(config, folder)
    checkpoints.set_aside_after(folder / CHECKPOINTS, start)
    dataset.tokenizer.save(folder)
    dataset.save_trained(folder)
    storage.write(folder / CONFIG, files.dump(config))
    storage.write_json(folder / MANIFEST, manifest)  # last, since it makes the folder a run


def mark_diverged(folder: epath.Path, step: int) -> None:
    """The mark stays until the run is trained again."""
    storage.write_json(folder / MANIFEST, Run(folder).manifest | {"diverged_at": step})


def _preserve(run: Run, new: TrainConfig) -> None:
    """Keeps the checkpoints and results that training on with other settings would replace."""
    old, folder = run.config.train, run.folder
    is_extended = new.steps != old.steps
    kept = [
        step
        for step in checkpoints.steps(folder / CHECKPOINTS)
        if new.keep_checkpoints < old.keep_checkpoints
        or (old.keep_every not in (None, new.keep_every) and step % old.keep_every == 0)
        or (is_extended and step == old.steps)
    ]
    checkpoints.keep(folder / CHECKPOINTS, kept)
    for path in storage.children(folder / RESULTS) if is_extended else ():
        if path.suffix == ".json":
            match text.read_json(path):
                case [{"step": int(step)}, *_]:
                    storage.write(folder / RESULTS / f"step-{step}" / path.name, path.read_bytes())


def _extensions(run: Run, steps: int, start: int) -> list[dict[str, int]]:
    """`Run.extensions` once it goes on from `start` to `steps`. Steps that are trained again do not count."""
    found: list[dict[str, int]] = []
    for each in [*run.extensions, {"step": start, "steps": run.config.train.steps}]:
        if (end := min(each["step"], start)) > (found[-1]["step"] if found else 0):
            found.append(each | {"step": end})
    while found and found[-1]["steps"] == steps:
        found.pop()
    return found
