"""Next-token prediction on packed documents."""

import dataclasses
from collections.abc import Iterable, Sequence
from typing import ClassVar, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray

from pe_jax.errors import require
from pe_jax.models.config import ModelConfig
from pe_jax.models.heads.tagged import TaggedDecoder
from pe_jax.models.language import LanguageModel
from pe_jax.tasks.base import Batch, Example, Task, TaskConfig

M = TypeVar("M", bound=LanguageModel)


@dataclasses.dataclass(frozen=True)
class LanguageConfig(TaskConfig):
    isolate_documents: bool = True  # whether attention stops, and positions restart, at a document's start


class Language(Task):
    """Cuts the stream of documents into windows, so that every token is a target once an epoch.

    A document's last target is the separator, so the model learns where documents end. It is never asked
    to predict one document's text from another's.
    """

    Config = LanguageConfig
    evaluations: ClassVar[tuple[str, ...]] = ("length",)

    def size(self, split: str) -> int:
        count = len(self.dataset.splits[split].tokens)
        require(
            count > self.length,
            f"the {split} split has {count} tokens, too few for train.length={self.length}",
        )
        return (count - 1) // self.length

    def windows(self, split: str, indices: Sequence[int], keys: Iterable[np.random.Generator]) -> np.ndarray:
        """The inputs of each example, and its last target."""
        return self._windows_from(split, [index * self.length for index in indices])

    def random_windows(
        self, split: str, indices: Sequence[int], keys: Iterable[np.random.Generator]
    ) -> np.ndarray:
        """As `windows`, but each from anywhere up to the start of the next."""
        length, count = self.length, len(self.dataset.splits[split].tokens)
        starts = (
            index * length + int(key.integers(length)) for index, key in zip(indices, keys, strict=True)
        )
        return self._windows_from(split, [min(start, count - length - 1) for start in starts])

    def examples(self, split: str, indices: Sequence[int], keys: Iterable[np.random.Generator]) -> Example:
        windows = self.windows(split, indices, keys)
        made = {"tokens": windows[:, :-1].copy(), "targets": windows[:, 1:].copy()}
        if self.config.isolate_documents:
            made["segment_ids"] = _segments(made["tokens"] == self.dataset.tokenizer.separator)
        return made

    def example_shapes(self) -> dict[str, jax.ShapeDtypeStruct]:
        names = (
            ["tokens", "targets", "segment_ids"] if self.config.isolate_documents else ["tokens", "targets"]
        )
        return dict.fromkeys(names, jax.ShapeDtypeStruct((self.length,), jnp.int32))

    def model(self, config: ModelConfig, key: PRNGKeyArray) -> LanguageModel:
        return self._made(TaggedDecoder if "tags" in config.token_inputs else LanguageModel, config, key)

    def loss(self, model: LanguageModel, batch: Batch, key: PRNGKeyArray | None) -> tuple[Array, Array]:
        places = {name: batch[name] for name in ("segment_ids", "positions") if name in batch}
        hidden = model.body(batch["tokens"], **places, key=key)
        weights = jnp.ones(batch["targets"].shape, jnp.float32)
        return model.objective(hidden, batch["targets"], weights), jnp.float32(weights.size)

    def _made(self, kind: type[M], config: ModelConfig, key: PRNGKeyArray) -> M:
        """A short stage has the weights of the longest, and scales positions as an evaluation at its length does."""
        model = kind(config, self.vocab_size, self.longest, key)
        return model if self.length == self.longest else model.at_length(self.length)

    def _windows_from(self, split: str, starts: Sequence[int]) -> np.ndarray:
        tokens, size = self.dataset.splits[split].joined().tokens, self.length + 1
        return np.concatenate([tokens[n : n + size] for n in starts], dtype=np.int32).reshape(-1, size)


def _segments(opens: np.ndarray) -> np.ndarray:
    """1 + the cumulative sum of each row. It is made by the run, since documents are far fewer than tokens."""
    rows, length = opens.shape
    is_edge = opens.copy()
    is_edge[:, 0] = True
    edges = np.flatnonzero(is_edge)
    owners, numbers = edges // length, np.arange(len(edges), dtype=np.int32)
    numbers += (1 + opens[:, 0] - numbers[edges % length == 0])[owners]
    return np.repeat(numbers, np.diff(edges, append=opens.size)).reshape(rows, length)
