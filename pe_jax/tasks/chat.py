"""Fine-tuning on conversations, with the loss on the assistant's replies."""

import bisect
import collections
import dataclasses
import functools
import logging
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from pe_jax import storage, values
from pe_jax.data import chats, hub
from pe_jax.data.prepared.dataset import Dataset, Split
from pe_jax.data.tokenizers import chat_template, origin
from pe_jax.errors import require
from pe_jax.models.config import ModelConfig
from pe_jax.models.language import LanguageModel
from pe_jax.tasks.base import Batch, Example, Measured, TaskConfig

log = logging.getLogger(__name__)

Packed = list[
    tuple[int, int]
]  # the number of each conversation in an example, and how many of its tokens are read


def _template(kind: Any, value: Any, key: str) -> str | None:
    name = values.convert(kind, value, key)
    return name if name is None or name.startswith(hub.PREFIX) else storage.absolute(name)


@dataclasses.dataclass(frozen=True)
class ChatConfig(TaskConfig):
    template: str | None = dataclasses.field(default=None, metadata={"convert": _template})


class Chat(Measured):
    """An example is as many conversations as fit. None attends to another, and each starts at position 0."""

    Config = ChatConfig
    trained_on = "the loss on the replies"
    unused_keys = ("text_field", "parser", "tags")

    @functools.cached_property
    def template(self) -> chat_template.Template | None:
        return chat_template.find(self.config.template, origin.model_of(self.data.tokenizer))

    def find_dataset(self) -> Dataset:
        dataset = chats.prepared(self.data, self.template)
        if self.config.template is not None and self.template is not None:
            recorded = chats.recorded_template(dataset.manifest)
            require(
                recorded is not None and recorded.source == self.template.source,
                f"task.template cannot apply: {self.data.path} was prepared with another chat template",
            )
        return dataset

    def size(self, split: str) -> int:
        return len(self._examples(split))

    def example(self, split: str, index: int, key: np.random.Generator | None = None) -> Example:
        conversations = self.dataset.splits[split]
        example = {name: np.zeros(like.shape, like.dtype) for name, like in self.example_shapes().items()}
        start = 0
        for segment, (number, size) in enumerate(self._examples(split)[index], 1):
            tokens, is_reply = conversations.record(number), conversations.record(number, chats.REPLIES)
            place = slice(start, start + size)
            example["tokens"][place] = tokens[:size]
            example["targets"][place] = tokens[1 : size + 1]
            example["weights"][place] = is_reply[1 : size + 1]
            example["segment_ids"][place] = segment
            start += size
        return example

    def example_shapes(self) -> dict[str, jax.ShapeDtypeStruct]:
        dtypes = {"tokens": jnp.int32, "targets": jnp.int32, "segment_ids": jnp.int32, "weights": jnp.float32}
        return {name: jax.ShapeDtypeStruct((self.length,), dtype) for name, dtype in dtypes.items()}

    def model(self, config: ModelConfig, key: PRNGKeyArray) -> LanguageModel:
        return LanguageModel(config, self.vocab_size, self.length, key)

    def loss(self, model: LanguageModel, batch: Batch, key: PRNGKeyArray | None) -> tuple[Array, Array]:
        hidden = model.body(batch["tokens"], segment_ids=batch["segment_ids"], key=key)
        return model.total_loss(hidden, batch["targets"], batch["weights"]), batch["weights"].sum()

    def measures(self, model: Any, batch: Batch) -> tuple[dict[str, Float[Array, "B"]], Float[Array, "B"]]:
        hidden = model.body(batch["tokens"], segment_ids=batch["segment_ids"])
        losses = model.losses(hidden, batch["targets"]) * batch["weights"]
        return {"loss": losses.sum(axis=1)}, batch["weights"].sum(axis=1)

    def scored(self, splits: Iterable[str]) -> list[Any]:
        return [np.concatenate(self._examples(split)) for split in splits]

    @functools.cached_property
    def _packings(self) -> dict[str, list[Packed]]:
        return {}

    def _examples(self, split: str) -> list[Packed]:
        if split not in self._packings:
            sizes = _sizes(self.dataset.splits[split], self.length, split)
            self._packings[split] = _packed(sizes, self.length)
        return self._packings[split]


def _sizes(conversations: Split, length: int, split: str) -> np.ndarray:
    """How many tokens of each conversation are read: all before the last target that fits, or else none."""
    sizes, cut = np.zeros(len(conversations), int), 0
    for number in range(len(conversations)):
        targets = np.flatnonzero(conversations.record(number, chats.REPLIES))
        sizes[number] = targets[targets <= length].max(initial=0)
        cut += sizes[number] < targets.max(initial=0)
    longest = np.diff(conversations.offsets).max() - 1
    require(
        sizes.any(),
        f"no reply of the {split} split starts within train.length={length}: the longest conversation needs {longest}",
    )
    if cut:
        message = "Of %d %s conversations, %d are cut at train.length=%d, which leaves %d with no reply. All fit in %d."
        log.warning(message, len(sizes), split, cut, length, (sizes == 0).sum(), longest)
    return sizes


def _packed(sizes: np.ndarray, length: int) -> list[Packed]:
    """Best-fit decreasing: each conversation, from the longest down, joins the fullest example that has room."""
    shuffled = np.random.default_rng(0).permutation(
        np.flatnonzero(sizes)
    )  # as neighbours in a file are alike
    examples: list[Packed] = []
    with_room: dict[int, list[Packed]] = collections.defaultdict(list)
    rooms: list[int] = []  # the keys of `with_room` that have an example, in order
    for number in shuffled[np.argsort(-sizes[shuffled], kind="stable")].tolist():
        size = int(sizes[number])
        place = bisect.bisect_left(rooms, size)
        if place == len(rooms):
            room, example = length, Packed()
            examples.append(example)
        else:
            room = rooms[place]
            example = with_room[room].pop()
            if not with_room[room]:
                del rooms[place]
        example.append((number, size))
        if not with_room[room - size]:
            bisect.insort(rooms, room - size)
        with_room[room - size].append(example)
    return examples
