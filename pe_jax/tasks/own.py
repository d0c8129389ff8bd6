"""A user's own task, over their own arrays."""

import abc
import copy
import dataclasses
import functools
import hashlib
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray

from pe_jax.data import prepare, rules, tokenizers
from pe_jax.data.config import DataConfig
from pe_jax.data.prepared import fingerprints
from pe_jax.data.prepared.dataset import Dataset, Split
from pe_jax.data.tokenizers import Symbols, Tokenizer
from pe_jax.encodings import parse
from pe_jax.errors import UserError, require, require_choice
from pe_jax.models.base import Model
from pe_jax.models.config import ModelConfig
from pe_jax.models.heads.masked import MaskedModel
from pe_jax.models.heads.token_classifier import TokenClassifier
from pe_jax.models.language import LanguageModel
from pe_jax.tasks import base
from pe_jax.tasks.base import Batch, Example

__all__ = ["Task"]

_NAME = re.compile(r"(?s)(.+\.py):(\w+)")


@dataclasses.dataclass(frozen=True)
class Config(base.TaskConfig):
    """The `task` section of a user's own task. Its name is FILE.py:CLASS, or stands for an object."""

    token_head: bool = (
        False  # whether a task without `outputs` gets a language model's head, or else a new one
    )

    @property
    def file(self) -> Path | None:
        return Path(found[1]).expanduser().resolve() if (found := _NAME.fullmatch(self.name)) else None


class Task(abc.ABC):
    """Subclass this to train on your own arrays, with no tokenizer and no files.

    Set `vocab_size`, and write `arrays` and `losses`. A subclass may have an `__init__` of its own.

    Attributes:
        vocab_size: Tokens are from 0 to one less than this.
        outputs: The numbers that the model gives for each token. By default there are `vocab_size`, and a run that
            starts from a language model keeps that model's head.
        splits: The names that `arrays` is asked for. All but "train" are held out and scored.
        length: The run's `train.length`, which is set before `arrays` is called.

    Example:
        >>> import numpy as np, optax, pe_jax as pe
        >>> class Sort(pe.Task):
        ...     vocab_size = 10
        ...     def arrays(self, split):
        ...         rng = np.random.default_rng(self.splits.index(split))
        ...         tokens = rng.integers(10, size=(1000, self.length))
        ...         return {"tokens": tokens, "targets": np.sort(tokens)}
        ...     def losses(self, model, batch, key):
        ...         logits = model(batch["tokens"], key)
        ...         return optax.softmax_cross_entropy_with_integer_labels(logits, batch["targets"])
    """

    vocab_size: int
    outputs: int | None = None
    splits: tuple[str, ...] = ("train", "validation")
    length: int

    @abc.abstractmethod
    def arrays(self, split: str) -> Mapping[str, ArrayLike]:
        """Returns the examples of a split. They must be the same each time, so seed whatever is random.

        Args:
            split: One of `splits`.

        Returns:
            Arrays with a row for each example. "tokens" is integers, [examples, length]. "weights", if there is one,
            has the shape of the losses and weighs them. All others are yours.

        Example:
            `return {"tokens": tokens, "targets": np.sort(tokens)}`
        """

    @abc.abstractmethod
    def losses(self, model: Any, batch: Batch, key: PRNGKeyArray | None) -> Float[Array, "B ..."]:
        """Returns the losses whose mean is trained on.

        Args:
            model: `model(tokens, key)` gives float32 [B, T, outputs]. It takes `segment_ids=` too.
            batch: B rows of each array.
            key: For dropout. It is None in evaluation.

        Returns:
            A loss for each example, [B], or for each token, [B, T].

        Example:
            `return (model(batch["tokens"], key)[:, -1, 0] - batch["value"]) ** 2`
        """

    def scores(self, model: Any, batch: Batch) -> dict[str, Array]:
        """Returns other measures of the held-out splits, which are averaged as the losses are.

        Args:
            model: As for `losses`.
            batch: As for `losses`.

        Returns:
            Named arrays, each of the shape of the losses. By default there are none.

        Example:
            `return {"accuracy": model(batch["tokens"]).argmax(-1) == batch["targets"]}`
        """
        return {}


class Bound(base.Measured):
    """A user's task with one run's settings, as the loop needs it. Their object is not changed."""

    Config = Config
    unused_keys = tuple(
        field.name
        for field in dataclasses.fields(DataConfig)
        if field.name not in ("vocab_size", "tokenizer")
    )
    token_inputs = ()

    def __init__(
        self, own: Task | type[Task], config: base.TaskConfig, data: DataConfig, length: int
    ) -> None:
        self._name = (own if isinstance(own, type) else type(own)).__name__
        try:
            own = own() if isinstance(own, type) else own
        except TypeError as error:
            raise UserError(f"cannot make a {self._name}: {error}") from None
        require(isinstance(own, Task), f"a task is a name or a pe.Task, not {own!r:.60}")
        super().__init__(config, data, length)
        self.own = copy.copy(own)
        object.__setattr__(self.own, "length", length)  # even of a frozen dataclass
        self.vocab_size = getattr(own, "vocab_size", 0)
        require(self.vocab_size > 0, f"{self._name} needs a vocab_size")
        require(
            data.vocab_size in (None, self.vocab_size) or self._has_tokenizer,
            f"data.vocab_size cannot apply: {self._name} has its own",
        )
        require(
            "train" in own.splits and len(set(own.splits)) > 1,
            f"{self._name}.splits needs 'train' and another",
        )

    def find_dataset(self) -> Dataset:
        if not self._has_tokenizer:
            return _InMemory(self._arrays, Symbols.of(map(str, range(1, self.vocab_size)), spaced=True))
        tokenizer = tokenizers.supplied(self.data.tokenizer)
        prepare.check_vocab_size(self.data, tokenizer)
        require(
            self.vocab_size >= tokenizer.text_tokens,
            f"{self._name} has a vocab_size of {self.vocab_size:,}, and the tokenizer of {self.data.tokenizer} has "
            f"{tokenizer.vocab_size:,} tokens: give it the same vocabulary",
        )
        return _InMemory(self._arrays, tokenizer)

    def held_out(self, path: str, tokenizer: Tokenizer, split: str = "validation") -> Split:
        require(self._has_tokenizer, f"--data cannot apply: {self._name} has its own arrays")
        return super().held_out(path, tokenizer, split)

    def size(self, split: str) -> int:
        return len(self.dataset.splits[split])

    def example(self, split: str, index: int, key: np.random.Generator | None = None) -> Example:
        (row,) = self.dataset.splits[split].record(index, "rows")
        return {name: np.asarray(x[row]) for name, x in self._arrays[split].items()}

    def example_shapes(self) -> dict[str, jax.ShapeDtypeStruct]:
        return {name: jax.ShapeDtypeStruct(x.shape[1:], x.dtype) for name, x in self._arrays["train"].items()}

    def model(self, config: ModelConfig, key: PRNGKeyArray) -> Model:
        if self.config.token_head and self.own.outputs is None:
            kind = LanguageModel if config.causal else MaskedModel
            return kind(config, self.vocab_size, self.length, key)
        return TokenClassifier(config, self.vocab_size, self.length, key, self.own.outputs or self.vocab_size)

    def loss(self, model: Any, batch: Batch, key: PRNGKeyArray | None) -> tuple[Array, Array]:
        sums, weights = self._weighed({"loss": self.own.losses(model, batch, key)}, batch)
        return sums["loss"].sum(), weights.sum()

    def measures(self, model: Any, batch: Batch) -> tuple[dict[str, Float[Array, "B"]], Float[Array, "B"]]:
        return self._weighed(
            self.own.scores(model, batch) | {"loss": self.own.losses(model, batch, None)}, batch
        )

    def scored(self, splits: Iterable[str]) -> list[Any]:
        return [self.dataset.splits[split].columns["rows"] for split in splits]

    @property
    def _has_tokenizer(self) -> bool:
        return self.data.tokenizer != DataConfig.tokenizer

    def _weighed(self, found: dict[str, Array], batch: Batch) -> tuple[dict[str, Array], Array]:
        size, shape = len(batch["tokens"]), jnp.shape(found["loss"])
        require(
            shape[:1] == (size,), f"{self._name}.losses must give one for each example or token, not {shape}"
        )
        weights = batch.get("weights", jnp.ones(shape)).astype(jnp.float32)
        for name, x in (found | {"weights": weights}).items():
            require(
                jnp.shape(x) == shape,
                f"{self._name} has {name} of shape {jnp.shape(x)}, and losses of {shape}",
            )

        def total(x: Array) -> Array:
            return jnp.where(weights != 0, weights * x.astype(jnp.float32), 0).reshape(size, -1).sum(axis=1)

        return {name: total(x) for name, x in found.items()}, total(jnp.ones(shape))

    @functools.cached_property
    def _arrays(self) -> dict[str, dict[str, np.ndarray]]:
        found = {split: self._checked(split) for split in self.own.splits}
        for split, own in found.items():
            same = own.keys() == found["train"].keys()
            require(same, f"{self._name} has {list(own)} for {split}, and {list(found['train'])} for train")
        width = found["train"]["tokens"].shape[1]
        require(width == self.length, f"{self._name} trains on {width} tokens: set train.length={width}")
        return found

    def _checked(self, split: str) -> dict[str, np.ndarray]:
        """With the 32-bit types that JAX computes in."""
        where, given = f"{self._name}.arrays({split!r})", self.own.arrays(split)
        require(isinstance(given, Mapping) and "tokens" in given, f"{where} must give a dict with 'tokens'")
        found = {name: np.asarray(x) for name, x in given.items()}
        tokens = found["tokens"]
        is_rows = tokens.ndim == 2 and tokens.size and tokens.dtype.kind in "iu"
        require(
            is_rows,
            f"{where}: tokens must be integers, [examples, length], not {tokens.dtype}{list(tokens.shape)}",
        )
        is_known = tokens.min() >= 0 and tokens.max() < self.vocab_size
        require(is_known, f"{where}: tokens must be from 0 to {self.vocab_size - 1}")
        for name, x in found.items():
            is_numbers = x.shape[:1] == tokens.shape[:1] and x.dtype.kind in "biufV"
            require(
                is_numbers, f"{where}: {name} must be numbers, with a row for each of {len(tokens)} examples"
            )
            found[name] = np.ascontiguousarray(
                x, np.int32 if name == "tokens" else jax.dtypes.canonicalize_dtype(x.dtype)
            )
            require(
                x.dtype.kind not in "iu" or (found[name] == x).all(),
                f"{where}: {name} does not fit in 32 bits",
            )
        return found


class _InMemory(Dataset):
    """Stands for a prepared set. A record is the number of a row, and a held-out row is never one of training."""

    def __init__(self, splits: Mapping[str, Mapping[str, np.ndarray]], tokenizer: Tokenizer) -> None:
        self.folder, self.syntax, self.inherited = None, None, None  # type: ignore[assignment]
        self.tokenizer, digest = tokenizer, hashlib.sha256()
        self.splits = {}
        for split, arrays in splits.items():
            named = sorted(arrays.items())
            digest.update(repr([(split, name, x.dtype.name, x.shape) for name, x in named]).encode())
            for _, x in named:
                digest.update(x.reshape(-1).view(np.uint8).data)
            rows = np.arange(len(arrays["tokens"]))
            own, _ = fingerprints.of(([x[row].tobytes() for _, x in named] for row in rows), 0)
            self.splits[split] = Split({"rows": rows}, np.append(rows, len(rows)), lambda own=own: own)  # type: ignore[misc]
        self.hash = digest.hexdigest()
        sizes = {
            split: {"records": len(x["tokens"]), "tokens": x["tokens"].size} for split, x in splits.items()
        }
        self.manifest = {"splits": sizes, "rules": rules.LATEST}
        self.splits = self.without_copies().splits
        self.manifest["separated"] = True


def load(name: str) -> type[Task]:
    """Imports FILE.py, and gives its CLASS."""
    file, own = Config(name).file, name.rpartition(":")[2]
    require(file and file.is_file(), f"the task's file {file} does not exist")
    members = vars(parse.import_file(file)).items()
    known = {key: x for key, x in members if isinstance(x, type) and issubclass(x, Task) and x is not Task}
    require_choice(f"pe.Task in {file}:", own, known)
    return known[own]
