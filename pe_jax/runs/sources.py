"""From the name of a trained model, whether a run of ours or a public one, to the model and its text."""

import contextlib
import copy
import functools
import logging
import math
import os
from collections.abc import Sequence
from typing import Any

import jax
from etils import epath

from pe_jax import storage
from pe_jax.data import prepare, tokenizers
from pe_jax.data.prepared import dataset, tagging
from pe_jax.data.prepared.dataset import Dataset, Split
from pe_jax.data.prepared.fingerprints import Fingerprints
from pe_jax.data.readers import parsers
from pe_jax.data.tokenizers import Tokenizer, origin
from pe_jax.encodings import parse
from pe_jax.encodings.base import Encoding
from pe_jax.errors import UserError, require
from pe_jax.models import assembly, pattern, sharding, weights
from pe_jax.models.heads.tagged import MODES, TaggedDecoder
from pe_jax.models.hf import public
from pe_jax.models.language import LanguageModel
from pe_jax.runs import adapted, run
from pe_jax.runs.model_source import Cast, ModelSource, Wrapper
from pe_jax.tasks.base import Task

log = logging.getLogger(__name__)

_DRAWN_AT_ONCE = 2**28  # weights of an untrained model


class _Trained(ModelSource):
    stored: run.Run
    _is_step_chosen = False

    def __init__(
        self, folder: epath.Path, trust_code: bool, parser: str | None, objects: Sequence[str] = ()
    ) -> None:
        self.stored, self._parser = run.Run(folder, trust_code=trust_code, given=objects), parser
        self.name, self.folder = os.fspath(folder), folder
        self.train_length = self.stored.config.train.length_at(self.stored.step)
        self.seed, self._trust_code, self._objects = self.stored.config.seed, trust_code, objects
        self.syntax, self.diverged_at = self.stored.manifest["data"]["syntax"], self.stored.diverged_at

    def at_step(self, step: int) -> ModelSource:
        chosen = copy.copy(self)
        chosen.stored, chosen._is_step_chosen = self.stored.at_step(step), True
        chosen.train_length = self.stored.config.train.length_at(step)
        return chosen

    @functools.cached_property
    def code_files(self) -> Sequence[str]:  # type: ignore[override]
        return [*self.stored.config.code_files, *(self._base().code_files if self.stored.is_adapted else ())]

    def name_to_start_from(self) -> str:
        newest = run.Run(self.stored.folder)
        require(
            not self._is_step_chosen or newest.step == self.step,
            f"a run can start only from the newest checkpoint of {self.stored.folder}, not from step {self.step}",
        )
        require(
            (newest.step, newest.checksum) == (self.step, self.checksum),
            f"{self.name} has been trained since it was opened at step {self.step}: open it again",
        )
        return self.name

    def tokenizer(self) -> Tokenizer:
        return self.stored.tokenizer()

    def abstract_model(self) -> LanguageModel:
        return self.stored.abstract_model()

    def model(self, mesh: jax.sharding.Mesh) -> LanguageModel:
        stored, steps = self.stored, self.stored.config.train.steps
        model = adapted.merged(stored, self._base(), mesh) if stored.is_adapted else stored.model(mesh)
        self.train_length = self.stored.config.train.length_at(self.step)  # which may be another step now
        if self.step != steps and not self._is_step_chosen:
            state = "is unfinished" if self.diverged_at is None else f"diverged at step {self.diverged_at}"
            log.warning("%s %s: these are its weights at step %s of %d.", self.name, state, self.step, steps)
        return model

    def task(self) -> Task:
        return self.stored.task(lambda: self._dataset)

    def origin(self) -> str | None:
        with contextlib.suppress(UserError, OSError):  # what it came from may be gone
            name = origin.first_name(self.stored.config.data.tokenizer)
            if name.endswith(f"/{public.CONFIG}") and tokenizers.supplied(name).has_pieces_of(
                self.tokenizer()
            ):
                return name.rpartition("/")[0]
        return None

    def held_out(self, path: str | None, split: str = "validation") -> Split:
        """The run's own `split`, if `path` is None or its unchanged corpus. Else all there that is not trained on."""
        if path is not None and not self._is_own(path):
            documents = self.task().held_out(path, self.tokenizer(), split)
            return documents.unseen(self.trained_on(), path, self.name)
        missing = self._dataset.unscored or f"the data of {self.name} has no {split} split"
        require(split in self._dataset.splits, missing)
        is_text = "tokens" in self._dataset.splits[split].columns
        require(
            is_text, f"{self.name} was trained on arrays, and has no held-out text: give some with --data"
        )
        return self._dataset.splits[split]

    def trained_on(self, but: str | None = None) -> list[Fingerprints]:
        own = None if but == self.stored.manifest["data"]["hash"] else self._trained_fingerprints()
        return [each for each in (own, self._inherited()) if each is not None]

    def parsed(self, path: str | None, split: str = "validation") -> Split:
        if self._is_own(path):
            return self.held_out(None, split).joined()
        tagger, field = self.tagger(), self.stored.config.data.text_field
        config = prepare.DataConfig(
            path, text_field=field, parser=tagger.parser.name if tagger.parser else None, tags=tagger.form
        )
        found = prepare.prepare_held_out(config, tagger.tokenizer, split)
        identity = self.syntax and self.syntax["identity"]
        require(
            found.syntax and found.syntax["identity"] == identity,
            f"{self.name} needs the parses of {identity}, and {path} does not have them",
        )
        return found.held_out(split).unseen(self.trained_on(), str(path), self.name).joined()

    def tagger(self) -> tagging.Tagger:
        parser = self.stored.parser(self._parser)
        return _tagger(self.tokenizer(), parser, self.stored.config.data.tags)

    def _base(self) -> ModelSource:
        """The model that has the frozen weights of a LoRA run."""
        name = str(self.stored.config.init_from)
        require(
            public.is_public(name) or run.is_run(storage.path(name)),
            f"{self.name} holds adapters for {name}, which is gone. "
            f"Name its new place as init_from in {self.stored.folder / run.CONFIG}",
        )
        return one(name, trust_code=self._trust_code, objects=self._objects)

    @functools.cached_property
    def _dataset(self) -> Dataset:
        found, inherited = self.stored.dataset().without_copies(), self._inherited()
        return found if inherited is None else found.after(inherited, str(self.stored.config.init_from))

    def _is_own(self, path: str | None) -> bool:
        """Whether `path` is the run's corpus, and still gives the data that the run had."""
        config, known = self.stored.config, self.stored.manifest["data"]
        if path is None or not isinstance(config.data.path, str):
            return path is None
        ours, theirs = (storage.resolved(storage.path(each)) for each in (config.data.path, path))
        if ours == theirs and not parsers.can_run_code(config.data.parser):
            with contextlib.suppress(UserError, OSError):
                return self.stored.task().dataset.hash == known["hash"]
        return False

    def _trained_fingerprints(self) -> Fingerprints | None:
        """A run keeps only a summary of a large corpus's, and one of release 1 keeps none. Its data has them all."""
        path = self.stored.folder / dataset.TRAINED
        kept = Fingerprints.read(path) if path.exists() else None
        if kept is not None and kept.is_complete:
            return kept
        try:
            return self.stored.dataset().splits["train"].fingerprints()
        except UserError:
            _warn_of_lost_data(self.name, kept)
            return kept

    def _inherited(self) -> Fingerprints | None:
        path = self.stored.folder / dataset.INHERITED
        if not path.exists():
            return None if (self.stored.folder / dataset.TRAINED).exists() else self._parents_fingerprints()
        kept = Fingerprints.read(path)
        if kept.is_complete:
            return kept
        parents = self._parents_fingerprints()
        if parents is not None and len(parents) == len(kept):
            return parents
        _warn_of_lost_data(str(self.stored.config.init_from), kept)
        return kept

    def _parents_fingerprints(self) -> Fingerprints | None:
        folder, parent = self.stored.folder, self.stored.config.init_from
        if parent is None or public.is_public(parent):
            return None
        if not run.is_run(path := storage.path(parent)) or storage.resolved(path) == storage.resolved(folder):
            return None
        found = _Trained(path, False, None).trained_on(but=self.stored.manifest["data"]["hash"])
        return Fingerprints.joined(found) if found else None


def _warn_of_lost_data(name: str, summary: Fingerprints | None) -> None:
    if summary is None:
        log.warning("The data of %s is gone, so other data cannot be checked against it.", name)
    else:
        log.warning(
            "The data of %s is gone, so only exact copies are found of documents under some %d characters.",
            name,
            summary.shortest,
        )


_tagger = functools.lru_cache(maxsize=2)(tagging.Tagger)  # so that a sweep's runs share its parses


class _Public(ModelSource):
    def __init__(self, name: str, dtype: str | None = None) -> None:
        self._model = public.PublicModel(name, dtype)
        self.name, self.train_length = name, self._model.family.train_length
        self.stop_tokens = self._model.family.stop_tokens

    def tokenizer(self) -> Tokenizer:
        return self._model.tokenizer()

    def abstract_model(self) -> LanguageModel:
        return self._model.abstract_model()

    def model(self, mesh: jax.sharding.Mesh) -> LanguageModel:
        return self._model.model(mesh)

    def origin(self) -> str:
        return self.name

    def revision(self) -> str | None:
        return self._model.config_file.parent.name if self.name.startswith(public.PREFIX) else None

    def stored_dtype(self) -> str:
        return self._model.stored_dtype

    def in_dtype(self, dtype: str | None) -> ModelSource:
        """The weights are read straight into it."""
        return self if super().in_dtype(dtype) is self else Cast(_Public(self.name, dtype), str(dtype))


class Scoring(Wrapper):
    """A model that reads tags, in one of the ways to score it."""

    def __init__(self, source: ModelSource, mode: str) -> None:
        super().__init__(source, MODES[mode])
        self._mode = mode

    def _apply(self, model: LanguageModel) -> LanguageModel:
        return model.in_mode(self._mode) if isinstance(model, TaggedDecoder) else model


class Scaled(Wrapper):
    """With a scaling in each RoPE, such as "yarn(factor=4)", or on the logits of each global layer."""

    def __init__(self, source: ModelSource, scaling: str) -> None:
        super().__init__(source, scaling)
        self._scaling = scaling

    def changes_model(self) -> bool:
        return self.abstract_model().body.pattern != self._source.abstract_model().body.pattern

    def _apply(self, model: LanguageModel) -> LanguageModel:
        change = parse.adaptation(self._scaling, self.train_length)
        for each in model.transformers:
            if isinstance(change, Encoding):
                assembly.add_to_global_layers(each, change)
            elif change is not None:
                each.pattern = pattern.scaled(each.pattern, change)
        return model


class Untrained(Wrapper):
    """The same architecture with new random weights: the control for what training did."""

    def __init__(self, source: ModelSource) -> None:
        super().__init__(source, "untrained")

    def model(self, mesh: jax.sharding.Mesh) -> LanguageModel:
        like = self.abstract_model()
        structure, shapes = weights.split(like)

        def new(names: Sequence[str]) -> weights.Weights:
            key = jax.random.key(self.seed)
            made = type(like)(like.body.config, like.vocab_size, like.length, key)
            named = dict(zip(shapes, jax.tree.leaves(made), strict=True))
            return {name: named[name].astype(shapes[name].dtype) for name in names}

        # A program holds all of its random bits at once, so a large model is drawn by several.
        programs = min(math.ceil(sum(x.size for x in shapes.values()) / _DRAWN_AT_ONCE), len(shapes))
        placed = sharding.placed(shapes, mesh)
        arrays: weights.Weights = {}
        for first in range(programs):
            shardings = {name: placed[name].sharding for name in list(shapes)[first::programs]}
            draw = jax.jit(functools.partial(new, list(shardings)), out_shardings=shardings)
            arrays |= jax.block_until_ready(draw())
        return structure.merge(arrays)


def find(
    name: str, *, trust_code: bool = False, parser: str | None = None, objects: Sequence[str] = ()
) -> list[ModelSource]:
    """What `name` stands for: `hf:NAME`, a folder in Hugging Face's format, a run, or a sweep's runs.

    `trust_code` allows importing the files that a run names. `parser` says where its parser is, and `objects` has
    the names of the Python objects and of the files that the user has passed for it.
    """
    if public.is_public(name):
        return [_Public(name)]
    return [_Trained(folder, trust_code, parser, objects) for folder in run.find(name)]


def pinned(name: str, objects: Sequence[str]) -> ModelSource:
    """A run that this process has just trained. Its weights are these, whenever they come to be read."""
    source = _Trained(storage.path(name), True, None, objects)
    source.stored.pin()
    return source


def one(name: str, **options: Any) -> ModelSource:
    """As `find`, where a sweep will not do."""
    first, *others = find(name, **options)
    if others and first.folder != storage.path(name):
        raise UserError(f"{name} is a sweep of {1 + len(others)} runs: name one, such as {first.name}")
    return first
