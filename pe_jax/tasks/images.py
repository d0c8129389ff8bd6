"""Classifying images, from a folder that has a folder for each class."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
import optax
from etils import epath
from jaxtyping import Array, PRNGKeyArray

from pe_jax.data import images, prepare, rules, tokenizers
from pe_jax.data.images import Item, Size
from pe_jax.data.prepared import cache
from pe_jax.data.prepared.dataset import Dataset, Split
from pe_jax.data.prepared.writer import Writer
from pe_jax.data.tokenizers import Tokenizer
from pe_jax.errors import UserError, require, require_positive
from pe_jax.models.config import ModelConfig
from pe_jax.models.heads.vision import ImageClassifier
from pe_jax.tasks.base import Batch, Example, Task, TaskConfig

LARGEST = 2**13  # pixels along a side


@dataclasses.dataclass(frozen=True)
class PatchConfig(TaskConfig):
    size: tuple[int, ...] = (32,)  # in pixels: a side, or the height and the width
    patch: int = 4
    class_token: bool = False

    def __post_init__(self) -> None:
        require_positive("task", self, "patch")
        require(
            len(self.size) in (1, 2), f"task.size is a side, or a height and a width, not {list(self.size)}"
        )
        require(
            all(0 < side <= LARGEST and side % self.patch == 0 for side in self.size),
            f"task.size must be a multiple of task.patch={self.patch}, up to {LARGEST:,}, not {list(self.size)}",
        )

    def shares_labels(self, other: object) -> bool:
        return all(getattr(self, key, None) == getattr(other, key, None) for key in ("name", "classes"))

    @property
    def shape(self) -> Size:
        return self.size[0], self.size[-1]


@dataclasses.dataclass(frozen=True)
class ImageConfig(PatchConfig):
    classes: tuple[str, ...] = ()  # by default the folders' names, which a run then stores

    def __post_init__(self) -> None:
        super().__post_init__()
        require(len(set(self.classes)) == len(self.classes), "task.classes has a name twice")


class Images(Task):
    """Images are decoded once, and kept at the training size. Other sizes are read from the source again."""

    Config: ClassVar[type[TaskConfig]] = ImageConfig
    evaluations = ("resolution",)
    unused_keys: ClassVar[tuple[str, ...]] = ("validation_path", "text_field", "parser", "tags")

    @functools.cached_property
    def files(self) -> Sequence[epath.Path]:
        if self.data.corpus is None:
            raise UserError("task=image needs data.path: a folder with a folder of images for each class")
        return images.files(self.data.corpus)

    @property
    def items(self) -> list[Item]:
        """In the order of the numbers that records have, and as the `rules` in force read them."""
        if (version := rules.version()) not in self._items:
            self._items[version] = images.items(self.data.corpus or "", self.files, self.data.hold_out_every)
        return self._items[version]

    @functools.cached_property
    def _items(self) -> dict[int, list[Item]]:
        return {}

    @functools.cached_property
    def classes(self) -> tuple[str, ...]:
        if self.config.classes:
            return self.config.classes
        if self._is_prepared:
            return tuple(self.dataset.manifest["task"]["classes"])
        return tuple(sorted({item.label for item in self.items if item.split == "train"}))

    @property
    def recipe(self) -> object:
        """All that the items depend on besides their files."""
        return self.data.hold_out_every, [(item.split, item.label) for item in self.items]

    def find_dataset(self) -> Dataset:
        data, kind = self.data, "images of {} x {}".format(*self.config.shape)
        if data.tokenizer != prepare.DataConfig.tokenizer:  # as it is in a run that starts from another
            same = tokenizers.supplied(data.tokenizer).content == tokenizers.Bytes().content
            require(same, f"data.tokenizer cannot apply: task={self.config.name} has no use for it")
        prepare.check_vocab_size(data, tokenizers.Bytes())
        if self._is_prepared:
            found = prepare.opened(data, kind)
            same = self.config.classes in ((), tuple(found.manifest["task"]["classes"]))
            require(same, f"task.classes cannot apply: {data.path} was prepared with others")
            return found

        def write(writer: Writer, _: Tokenizer) -> None:
            self._check_classes()
            writer.notes["task"] = {"classes": self.classes} if hasattr(self.config, "classes") else {}
            images.write(writer, self.items, self.classes, self.config.shape)

        recipe, name = (kind, self.classes, self.recipe), data.corpus or f"task={self.config.name}"
        return cache.get(data.cache_dir, name, self.files, recipe, tokenizers.Bytes, write, data.origin(kind))

    def held_out(self, path: str, tokenizer: Tokenizer, split: str = "validation") -> Split:
        raise UserError(f"task={self.config.name} has images, and this needs text")

    def check_size(self, size: Size) -> None:
        """Raises if it has no images of this size."""

    def require_source(self) -> None:
        """Raises unless the images can be read again, as they were."""
        need = "other sizes need the images that the run was trained from"
        require(not self._is_prepared, f"{need}, and {self.data.path} is a prepared set")
        try:
            stored = self.dataset
            with rules.of_version(stored.rules):
                require(self.find_dataset().hash == stored.hash, f"{self.data.path} has changed")
        except UserError as error:
            raise UserError(f"{need}: {error}") from None

    def batch(self, split: str, indices: Sequence[int], size: Size) -> tuple[np.ndarray, np.ndarray]:
        """These records' images, at any size, and their labels."""
        own = self.dataset.splits[split]
        labels, numbers, pixels = zip(
            *(images.opened(own.record(n), self.config.shape) for n in indices), strict=True
        )
        if size != self.config.shape:
            with rules.of_version(self.dataset.rules):
                pixels = tuple(images.decoded([self.items[number] for number in numbers], size))
        return np.stack(pixels), np.array(labels, np.int32)

    def size(self, split: str) -> int:
        return len(self.dataset.splits[split])

    def example(self, split: str, index: int, key: Any = None) -> Example:
        label, _, pixels = images.opened(self.dataset.splits[split].record(index), self.config.shape)
        return {"images": pixels, "labels": np.array(label, np.int32)}

    def example_shapes(self) -> dict[str, jax.ShapeDtypeStruct]:
        pixels = jax.ShapeDtypeStruct((*self.config.shape, 3), jnp.uint8)
        return {"images": pixels, "labels": jax.ShapeDtypeStruct((), jnp.int32)}

    def model(self, config: ModelConfig, key: PRNGKeyArray) -> ImageClassifier:
        own, (height, width) = self.config, self.config.shape
        self.check_size(own.shape)
        count = height * width // own.patch**2
        require(
            self.length == count,
            f"an image of {height} x {width} has {count} patches: set train.length={count}",
        )
        require(len(self.classes) > 1, f"there must be two classes or more, not {list(self.classes)}")
        return ImageClassifier(
            config, own.shape, key, patch=own.patch, classes=len(self.classes), class_token=own.class_token
        )

    def loss(self, model: ImageClassifier, batch: Batch, key: PRNGKeyArray | None) -> tuple[Array, Array]:
        losses = optax.softmax_cross_entropy_with_integer_labels(model(batch["images"], key), batch["labels"])
        return losses.sum(), jnp.float32(len(losses))

    @property
    def _is_prepared(self) -> bool:
        return prepare.is_prepared(self.data.corpus)

    def _check_classes(self) -> None:
        others = sorted({item.label for item in self.items} - set(self.classes))
        cause = "task.classes lacks. Set task.classes=[] to take the folders' names"
        cause = cause if getattr(self.config, "classes", ()) else "its training images lack"
        require(not others, f"{self.data.path} has the classes {others!r:.100}, which {cause}")
