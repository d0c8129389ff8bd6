"""From the name of a trained model, whether a run of ours or a public one, to the model and its text."""

import abc
import contextlib
import functools
import logging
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
from pe_jax.data.tokenizers import Tokenizer, Tokens
from pe_jax.encodings import parse
from pe_jax.encodings.base import Encoding
from pe_jax.errors import UserError, require, require_choice
from pe_jax.evaluation.loaded import LoadedModel
from pe_jax.models import assembly, pattern, precision, sharding, weights
from pe_jax.models.checked import with_checked_kernels
from pe_jax.models.config import DTYPES
from pe_jax.models.heads.tagged import MODES, TaggedDecoder
from pe_jax.models.hf import public
from pe_jax.models.language import LanguageModel
from pe_jax.runs import run
from pe_jax.tasks.base import Task

log = logging.getLogger(__name__)


class ModelSource(abc.ABC):
    """A trained model whose weights are not loaded yet."""

    name: str
    train_length: int
    stop_tokens: tuple[int, ...] = ()  # that end a generation, in place of the separator
    stored: run.Run | None = None  # the run that its weights come from
    folder: epath.Path | None = None  # of a run
    code_files: Sequence[str] = ()  # that making the model would import
    variant: str | None = None  # what was changed after training, such as a scaling
    seed: int = 0
    diverged_at: int | None = None  # the step, if that is how a run's training ended
    syntax: dict[str, Any] | None = None  # where the tags of its training data came from

    @property
    def step(self) -> int | None:
        """Of the weights that were last loaded, after any fall-back. Before that, of a run's newest checkpoint."""
        return None if self.stored is None else self.stored.step

    @property
    def checksum(self) -> int | None:
        """Of a run's weights at that step."""
        return None if self.stored is None else self.stored.checksum

    @property
    def results(self) -> epath.Path | None:
        """The folder in which its results are kept, if they are."""
        return None if self.folder is None else self.folder / run.RESULTS

    def name_to_start_from(self) -> str:
        """Its name, for `init_from`. It raises if that would give a new run other weights than these."""
        return self.name

    @abc.abstractmethod
    def tokenizer(self) -> Tokenizer: ...

    @abc.abstractmethod
    def abstract_model(self) -> LanguageModel:
        """The model, with shapes in place of its weights."""

    @abc.abstractmethod
    def model(self, mesh: jax.sharding.Mesh) -> LanguageModel: ...

    def task(self) -> Task | None:
        """What a run was trained on."""
        return None

    def held_out(self, path: str | None, split: str = "validation") -> Split:
        """The text at `path`, as this model's tokens."""
        require(path is not None, f"{self.name} has no held-out text of its own: give some with --data")
        return prepare.prepare_held_out(prepare.DataConfig(path), self.tokenizer(), split).held_out(split)

    def trained_on(self, but: str | None = None) -> list[Fingerprints]:
        """What it and its ancestors are known to have trained on, less its own data if that has the hash `but`."""
        return []

    def parsed(self, path: str | None, split: str = "validation") -> Split:
        """As `held_out`, with tagged tokens."""
        raise UserError(f"{self.name} has no parser")

    def tagger(self) -> tagging.Tagger:
        """What tags other text as the training data was."""
        raise UserError(f"{self.name} has no parser")

    def text(self, path: str | None, split: str = "validation") -> Split:
        """The held-out text as the model is to read it."""
        return (self.parsed if self.abstract_model().given_inputs else self.held_out)(path, split)

    def filler(self, path: str | None) -> Tokens | None:
        """Text to hide a needle in, if there is any."""
        return None if path is None and self.folder is None else self.held_out(path).tokens

    def origin(self) -> str | None:
        """The public model that it is, or whose tokenizer it has."""
        return None

    def stored_dtype(self) -> str:
        """The narrowest that holds its weights exactly."""
        return "float32"

    def in_dtype(self, dtype: str | None) -> "ModelSource":
        """With its weights held in `dtype`, and computing in that."""
        require_choice("dtype", dtype or "float32", DTYPES)
        is_same = dtype is None or precision.is_held_in(self.abstract_model(), dtype)
        return self if is_same else _Cast(self, str(dtype))

    def load(self) -> LoadedModel:
        """The model on the active mesh, or else on every device. It checks each kernel before it trusts it."""
        mesh = jax.sharding.get_mesh()
        model = self.model(sharding.make_mesh(sharding.MeshConfig()) if mesh.empty else mesh)
        model = with_checked_kernels(model)
        tagger = self.tagger if model.given_inputs else None
        return LoadedModel(self.name, model, self.tokenizer(), self.train_length, self.stop_tokens, tagger)


class _Trained(ModelSource):
    stored: run.Run

    def __init__(
        self, folder: epath.Path, trust_code: bool, parser: str | None, objects: Sequence[str] = ()
    ) -> None:
        self.stored, self._parser = run.Run(folder, trust_code=trust_code, given=objects), parser
        self.name, self.folder = os.fspath(folder), folder
        self.train_length = self.stored.config.train.length_at(self.stored.step)
        self.code_files, self.seed = self.stored.config.code_files, self.stored.config.seed
        self.syntax, self.diverged_at = self.stored.manifest["data"]["syntax"], self.stored.diverged_at

    def name_to_start_from(self) -> str:
        newest = run.Run(self.stored.folder)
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
        model, steps = self.stored.model(mesh), self.stored.config.train.steps
        self.train_length = self.stored.config.train.length_at(self.step)  # which may be another step now
        if self.step != steps:
            state = "is unfinished" if self.diverged_at is None else f"diverged at step {self.diverged_at}"
            log.warning("%s %s: these are its weights at step %s of %d.", self.name, state, self.step, steps)
        return model

    def task(self) -> Task:
        return self.stored.task(lambda: self._dataset)

    def origin(self) -> str | None:
        name, seen = self.stored.config.data.tokenizer, set()
        with contextlib.suppress(UserError, OSError):  # what it came from may be gone
            while name not in seen and run.is_run(storage.path(name)):
                seen.add(name)
                name = run.Run(storage.path(name)).config.data.tokenizer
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

    def stored_dtype(self) -> str:
        return self._model.stored_dtype

    def in_dtype(self, dtype: str | None) -> ModelSource:
        """The weights are read straight into it."""
        return self if super().in_dtype(dtype) is self else _Cast(_Public(self.name, dtype), str(dtype))


class Wrapper(ModelSource):
    """Another source's model. Any `variant` names what was changed."""

    def __init__(self, source: ModelSource, variant: str | None) -> None:
        self._source, self.stored = source, source.stored
        self.folder, self.diverged_at = source.folder, source.diverged_at
        self.train_length, self.stop_tokens, self.seed = source.train_length, source.stop_tokens, source.seed
        self.name = f"{source.name} + {variant}" if variant else source.name
        self.variant = " + ".join(filter(None, [source.variant, variant])) or None

    @property
    def results(self) -> epath.Path | None:
        return self._source.results

    def name_to_start_from(self) -> str:
        raise UserError(f"a run cannot start from {self.name}: give its settings the change instead")

    def trained_on(self, but: str | None = None) -> list[Fingerprints]:
        return self._source.trained_on(but)

    def tokenizer(self) -> Tokenizer:
        return self._source.tokenizer()

    def task(self) -> Task | None:
        return self._source.task()

    def held_out(self, path: str | None, split: str = "validation") -> Split:
        return self._source.held_out(path, split)

    def parsed(self, path: str | None, split: str = "validation") -> Split:
        return self._source.parsed(path, split)

    def tagger(self) -> tagging.Tagger:
        return self._source.tagger()

    def origin(self) -> str | None:
        return self._source.origin()

    def stored_dtype(self) -> str:
        return self._source.stored_dtype()

    def abstract_model(self) -> LanguageModel:
        return self._apply(self._source.abstract_model())

    def model(self, mesh: jax.sharding.Mesh) -> LanguageModel:
        model = self._source.model(mesh)
        self.train_length = self._source.train_length
        return self._apply(model)

    def _apply(self, model: LanguageModel) -> LanguageModel:
        return model


class _Cast(Wrapper):
    """In another dtype."""

    def __init__(self, source: ModelSource, dtype: str) -> None:
        super().__init__(source, dtype)
        self._dtype = dtype

    def stored_dtype(self) -> str:
        return self._source.stored_dtype() if self._dtype == "float32" else self._dtype

    def _apply(self, model: LanguageModel) -> LanguageModel:
        return precision.held_in(model, self._dtype)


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

        def new() -> weights.Weights:
            key = jax.random.key(self.seed)
            made = type(like)(like.body.config, like.vocab_size, like.length, key)
            return dict(zip(shapes, jax.tree.leaves(made), strict=True))

        shardings = jax.tree.map(lambda x: x.sharding, sharding.placed(shapes, mesh))
        return structure.merge(jax.jit(new, out_shardings=shardings)())


def find(
    name: str, *, trust_code: bool = False, parser: str | None = None, objects: Sequence[str] = ()
) -> list[ModelSource]:
    """What `name` stands for: `hf:NAME`, a folder in Hugging Face's format, a run, or a sweep's runs.

    `trust_code` allows importing the files that a run names. `parser` says where its parser is, and `objects` has
    the names of the Python objects that the user has passed for it.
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
