"""What every trained model offers before its weights are loaded, wherever it comes from."""

import abc
from collections.abc import Sequence
from typing import Any

import jax
from etils import epath

from pe_jax import waiting
from pe_jax.data import prepare
from pe_jax.data.prepared import tagging
from pe_jax.data.prepared.dataset import Split
from pe_jax.data.prepared.fingerprints import Fingerprints
from pe_jax.data.tokenizers import Tokenizer, Tokens
from pe_jax.errors import UserError, require, require_choice
from pe_jax.evaluation.loaded import LoadedModel
from pe_jax.models import precision, sharding
from pe_jax.models.checked import with_checked_kernels
from pe_jax.models.config import DTYPES
from pe_jax.models.language import LanguageModel
from pe_jax.runs import run
from pe_jax.tasks.base import Task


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

    def at_step(self, step: int) -> "ModelSource":
        """With the weights of the checkpoint that its run has kept of that step."""
        raise UserError(f"{self.name} has no checkpoints, so a step cannot be chosen")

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

    def revision(self) -> str | None:
        """The commit of a model from the Hub."""
        return None

    def stored_dtype(self) -> str:
        """The narrowest that holds its weights exactly."""
        return "float32"

    def in_dtype(self, dtype: str | None) -> "ModelSource":
        """With its weights held in `dtype`, and computing in that."""
        require_choice("dtype", dtype or "float32", DTYPES)
        is_same = dtype is None or precision.is_held_in(self.abstract_model(), dtype)
        return self if is_same else Cast(self, str(dtype))

    def load(self) -> LoadedModel:
        """The model on the active mesh, or else on every device. It checks each kernel before it trusts it."""
        mesh = jax.sharding.get_mesh()
        with waiting.on(f"loading {self.name}"):
            model = self.model(sharding.make_mesh(sharding.MeshConfig()) if mesh.empty else mesh)
        model = with_checked_kernels(model)
        tagger = self.tagger if model.given_inputs else None
        return LoadedModel(self.name, model, self.tokenizer(), self.train_length, self.stop_tokens, tagger)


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


class Cast(Wrapper):
    """In another dtype."""

    def __init__(self, source: ModelSource, dtype: str) -> None:
        super().__init__(source, dtype)
        self._dtype = dtype

    def stored_dtype(self) -> str:
        return self._source.stored_dtype() if self._dtype == "float32" else self._dtype

    def _apply(self, model: LanguageModel) -> LanguageModel:
        return precision.held_in(model, self._dtype)
