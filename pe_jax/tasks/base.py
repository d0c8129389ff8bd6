"""What the training loop needs to know about a problem."""

import abc
import copy
import dataclasses
import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, ClassVar, Self

import jax
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from pe_jax.data import per_token, prepare, rules
from pe_jax.data.config import DataConfig
from pe_jax.data.prepared import mixture
from pe_jax.data.prepared.dataset import Dataset, Split
from pe_jax.data.tokenizers import Tokenizer
from pe_jax.errors import require
from pe_jax.models.base import Model
from pe_jax.models.config import ModelConfig

Example = dict[str, np.ndarray]
Batch = dict[str, Array]


@dataclasses.dataclass(frozen=True)
class TaskConfig:
    """The `task` section of a config. Each task extends it with its own options."""

    name: str = "language"

    def shares_labels(self, other: object) -> bool:
        """Whether a head that was trained with the other config means the same with this one."""
        return self == other


class Task(abc.ABC):
    """Examples, a model with its head, and a loss. A subclass writes either `example` or `examples`.

    Only `dataset`, `held_out`, `size` and the examples may touch the corpus, so that a run can be planned without it.
    """

    Config: ClassVar[type[TaskConfig]] = TaskConfig
    evaluations: ClassVar[tuple[str, ...]] = ()  # names from `evaluation.schedule`
    unused_keys: ClassVar[tuple[str, ...]] = ()  # of the `data` section
    trained_on: ClassVar[str | None] = None  # what a run's `loss` is, if not what its model says
    has_teacher: ClassVar[bool] = False  # whether `loss` finds the body of `init_from` in `batch["teacher"]`
    stored_data: dict[str, Any] | None = None  # the `data` entry of its run's manifest, if the run exists

    def __init__(
        self, config: Any, data: DataConfig, length: int, find: Callable[[], Dataset] | None = None
    ) -> None:
        """`find` takes the place of `find_dataset`, for a stored run that knows where its data is."""
        self.config, self.data, self.length, self._find = config, data, length, find
        self.longest = length  # of the run: the model's tables are made for it
        data.require_unset(f"task={config.name} has no use for it", *self.unused_keys)

    @functools.cached_property
    def dataset(self) -> Dataset:
        if self._find is not None:
            return self._find()
        earlier = rules.earlier(lambda: copy.copy(self).find_dataset(), self.stored_data)
        return (earlier or self.find_dataset()).without_copies()

    def find_dataset(self) -> Dataset:
        """The prepared data, which is made if need be."""
        return mixture.prepared(self.data)

    def corpora(self) -> dict[str, Self]:
        """This task on each corpus of a mixture, by name. One that is not mixed has no name."""
        return {name: self._with(dataset=part) for name, part in self.dataset.parts.items()} or {"": self}

    def at_length(self, length: int) -> Self:
        """This task in an earlier stage of its run, with shorter examples."""
        return self if length == self.length else self._with(length=length)

    @functools.cached_property
    def vocab_size(self) -> int:
        return prepare.vocab_size(self.data)

    @property
    def token_inputs(self) -> tuple[str, ...]:
        """The names of the `per_token` inputs that its examples' tokens have."""
        return tuple(name for name in self.dataset.manifest["columns"] if name in per_token.BITS)

    def held_out(self, path: str, tokenizer: Tokenizer, split: str = "validation") -> Split:
        """What is at `path`, as tokens to evaluate this task's model on. Of published splits, it is only `split`."""
        config = DataConfig(path, text_field=self.data.text_field)
        return prepare.prepare_held_out(config, tokenizer, split).held_out(split)

    @abc.abstractmethod
    def size(self, split: str) -> int:
        """The examples in one epoch."""

    def example(self, split: str, index: int, key: np.random.Generator) -> Example:
        """One example. `key` is seeded by the run's seed and the example's place in the run."""
        return {name: x[0] for name, x in self.examples(split, [index], [key]).items()}

    def examples(self, split: str, indices: Sequence[int], keys: Iterable[np.random.Generator]) -> Example:
        """Several, stacked. A task may make them faster together, and need not take keys that it has no use for."""
        made = [self.example(split, index, key) for index, key in zip(indices, keys, strict=True)]
        return {name: np.stack([example[name] for example in made]) for name in made[0]}

    @abc.abstractmethod
    def example_shapes(self) -> dict[str, jax.ShapeDtypeStruct]:
        """The shapes and dtypes of every example."""

    @abc.abstractmethod
    def model(self, config: ModelConfig, key: PRNGKeyArray) -> Model:
        """A new model."""

    def check_inputs(self, model: ModelConfig) -> None:
        """Raises unless the data has every per-token input that the model reads."""
        require(
            "tags" in self.token_inputs or "tags" not in model.token_inputs,
            f"model.encoding={model.encoding} reads tags, and this task's data has none: "
            "use task=language, masked, classify or glue, with data.parser or CoNLL-U",
        )

    @abc.abstractmethod
    def loss(
        self, model: Any, batch: Batch, key: PRNGKeyArray | None
    ) -> tuple[Float[Array, ""], Float[Array, ""]]:
        """The batch's summed loss, and the weight that it is to be divided by."""

    def _with(self, **attributes: Any) -> Self:
        vars(changed := copy.copy(self)).update(attributes)
        return changed


class Measured(Task):
    """A task whose held-out examples are scored one by one, by the evaluation `loss`."""

    evaluations: ClassVar[tuple[str, ...]] = ("loss",)

    @abc.abstractmethod
    def example(self, split: str, index: int, key: np.random.Generator | None = None) -> Example:
        """One example, in which nothing is random."""

    @abc.abstractmethod
    def measures(self, model: Any, batch: Batch) -> tuple[dict[str, Float[Array, "B"]], Float[Array, "B"]]:
        """Each example's summed loss and scores, and the weight that they are to be divided by."""

    @abc.abstractmethod
    def scored(self, splits: Iterable[str]) -> list[Any]:
        """Integers that say which parts of the data set are scored in these splits."""
