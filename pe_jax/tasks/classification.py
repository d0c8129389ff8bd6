"""Fine-tuning, of an encoder or a decoder: classification and regression, of one text or of a pair."""

import dataclasses
import functools
import logging
from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, PRNGKeyArray

from pe_jax.data import prepare
from pe_jax.data.config import DataConfig
from pe_jax.data.prepared import cache, content, splits, tagging
from pe_jax.data.prepared.dataset import Dataset
from pe_jax.data.prepared.writer import Writer
from pe_jax.data.readers import labelled, parsers, tables
from pe_jax.data.readers.labelled import Item, Layout
from pe_jax.data.tokenizers import Tokenizer
from pe_jax.errors import UserError, require, require_choice
from pe_jax.models.config import ModelConfig
from pe_jax.models.heads.classifier import Classifier
from pe_jax.tasks.base import Batch, Example, Task, TaskConfig

log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class ClassifyConfig(TaskConfig):
    texts: tuple[str, ...] = ("text",)  # one column or two
    label: str = "label"
    classes: tuple[str, ...] = ()  # with none, the label is a number to predict

    def __post_init__(self) -> None:
        require(len(self.texts) in (1, 2), f"task.texts names one column or two, not {list(self.texts)}")
        is_distinct = len({name.lower() for name in self.classes}) == len(self.classes) != 1
        require(is_distinct, f"task.classes needs two or more that differ, not {list(self.classes)}")

    @property
    def layout(self) -> Layout:
        metrics = ("accuracy", "matthews") if self.classes else ("pearson", "spearman")
        return Layout(
            tuple(map(tables.name_of, self.texts)), tables.name_of(self.label), self.classes, metrics
        )


@dataclasses.dataclass(frozen=True)
class GlueConfig(TaskConfig):
    subset: str = "sst-2"

    def __post_init__(self) -> None:
        require_choice("GLUE task", self.subset.lower(), labelled.GLUE)

    @property
    def layout(self) -> Layout:
        return labelled.GLUE[self.subset.lower()]


class Classify(Task):
    """Every nth row of the training file is held out as "validation", so that the dev files can be the test.

    A row that repeats another, or is a phrase of it, is never held out from it.
    """

    Config: ClassVar[type[TaskConfig]] = ClassifyConfig
    evaluations = ("classification",)
    unused_keys = ("validation_path", "text_field")

    def find_dataset(self) -> Dataset:
        data, layout = self.data, self.config.layout
        if (path := data.corpus) is None:
            raise UserError(
                f"task={self.config.name} needs data.path: a folder with a train.tsv and a dev.tsv"
            )
        kind = f"items labelled {' or '.join(layout.classes) or 'with numbers'}"
        if prepare.is_prepared(path):
            return prepare.opened(data, kind)
        files = labelled.files(path)

        @functools.cache
        def divided() -> dict[str, list[Item]]:
            found = {name: list(labelled.read(path, layout)) for name, path in files.items()}
            require(len(found["train"]) > 1, f"{files['train']} needs two rows or more")
            return _divided(found, data)

        identity, tokenizer = prepare.tokenizer_for(
            data, lambda: (t for item in divided()["train"] for t in item.texts)
        )
        parser = parsers.find(data.parser) if data.parser else None
        recipe = layout, data.hold_out_every, identity, parser and parser.recipe
        columns = {"labels": "<f4"} | (tagging.COLUMN if parser else {})

        def write(writer: Writer, made: Tokenizer) -> None:
            _write(divided(), writer, made, tagging.Tagger(made, parser) if parser else None)

        found = cache.get(
            data.cache_dir,
            path,
            list(files.values()),
            recipe,
            tokenizer,
            write,
            data.origin(kind),
            **columns,
        )
        return tagging.control(found, data.tags, data.cache_dir)

    def too_long(self, split: str) -> int:
        """How many of the split's items lose tokens, to fit."""
        require(
            self.length >= 5, f"task={self.config.name} needs a train.length of 5 or more, not {self.length}"
        )
        return int((np.diff(self.dataset.splits[split].offsets) >= self.length).sum())

    def size(self, split: str) -> int:
        return self._training_items if split == "train" else len(self.dataset.splits[split])

    @functools.cached_property
    def _training_items(self) -> int:
        count = len(self.dataset.splits["train"])
        if cut := self.too_long("train"):
            log.warning("%d of %d training items are cut to train.length=%d.", cut, count, self.length)
        return count

    def example(self, split: str, index: int, key: np.random.Generator | None = None) -> Example:
        """A pair that is too long loses the end of its longer text first."""
        own, separator = self.dataset.splits[split].joined(), self.dataset.tokenizer.separator
        record = own.record(index)
        texts = np.split(record, np.flatnonzero(record == separator)[1:])  # each after its separator
        room = self.length - 1
        most = room if len(texts) == 1 else max(room - min(map(len, texts)), room // 2)
        tokens = np.concatenate([*(text[:most] for text in texts), [separator]]).astype(np.int32)
        padding = 0, self.length - len(tokens)
        return {
            "tokens": np.pad(tokens, padding),
            "is_separator": np.pad(tokens == separator, padding),
            "segment_ids": np.pad(np.ones_like(tokens), padding),
            "labels": np.array(own.record(index, "labels")[0]),
        }

    def example_shapes(self) -> dict[str, jax.ShapeDtypeStruct]:
        dtypes = {"tokens": jnp.int32, "is_separator": jnp.bool, "segment_ids": jnp.int32}
        shapes = {name: jax.ShapeDtypeStruct((self.length,), dtype) for name, dtype in dtypes.items()}
        return shapes | {"labels": jax.ShapeDtypeStruct((), jnp.float32)}

    def model(self, config: ModelConfig, key: PRNGKeyArray) -> Classifier:
        return Classifier(config, self.vocab_size, self.length, key, len(self.config.layout.classes) or 1)

    def loss(self, model: Classifier, batch: Batch, key: PRNGKeyArray | None) -> tuple[Array, Array]:
        outputs, labels = (
            model(batch["tokens"], batch["is_separator"], batch["segment_ids"], key),
            batch["labels"],
        )
        if self.config.layout.classes:
            losses = optax.softmax_cross_entropy_with_integer_labels(outputs, labels.astype(jnp.int32))
        else:
            losses = jnp.square(outputs[:, 0] - labels)
        return losses.sum(), jnp.float32(len(labels))


class Glue(Classify):
    Config = GlueConfig


def _divided(files: dict[str, list[Item]], data: DataConfig) -> dict[str, list[Item]]:
    """The dev files stay whole, so that their scores compare with published ones: training rows give way to them."""
    rows, items = (
        files["train"],
        [*files["train"], *(x for name in files if name != "train" for x in files[name])],
    )
    turn, ours = functools.partial(splits.turns, every=data.hold_out_every), np.arange(len(items)) < len(rows)
    places = np.where(ours, turn(np.arange(len(items))), splits.TEST)
    found = content.of_items([item.texts for item in items], phrased=len(rows))
    places = splits.separated(*found, places, ours, turn, whole_test=True)
    splits.require_both(places, data.path)
    return files | {
        splits.NAMES[place]: [rows[n] for n in np.flatnonzero(places == place)]
        for place in (splits.TRAIN, splits.VALIDATION)
    }


def _write(
    divided: dict[str, list[Item]], writer: Writer, tokenizer: Tokenizer, tagger: tagging.Tagger | None
) -> None:
    texts = [text for items in divided.values() for item in items for text in item.texts]
    encoded = iter((tagger or tokenizer).encode_batch(texts))
    for split, items in divided.items():
        for item in items:
            tokens = np.concatenate(
                [part for _ in item.texts for part in ([tokenizer.separator], next(encoded))]
            )
            labels = np.full(len(tokens), item.label)
            writer.start_record(split)
            writer.extend_record(split, tokens, labels=labels)
    if tagger:
        tagger.describe(writer)
