"""Made-up problems with one right answer, where the loss is on the answer alone."""

import abc
import array
import dataclasses
import functools
import hashlib
import itertools
import random
from collections.abc import Callable, Iterable, Sequence
from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray

from pe_jax.data.prepared.dataset import Dataset, Split
from pe_jax.data.prepared.writer import Piece
from pe_jax.data.tokenizers import Symbols, Tokenizer, Tokens
from pe_jax.errors import UserError, require, require_positive
from pe_jax.models.config import ModelConfig
from pe_jax.models.language import LanguageModel
from pe_jax.models.token_info import TokenInfo
from pe_jax.tasks.base import Batch, Example, TaskConfig
from pe_jax.tasks.symbolic import Symbolic

HELD_OUT = "validation", "test"

_DRAWS = 1000
_SAMPLE = 256  # problems of each split, in the prepared set


@dataclasses.dataclass(frozen=True)
class ProblemsConfig(TaskConfig):
    """A problem's length is its task's own measure, such as letters or digits, and not its tokens."""

    min_length: int = 1
    max_length: int = 8
    test_length: int | None = None  # the longest that is held out, if that is to pass `max_length`
    examples: int = 1_000_000  # to train on
    held_out: int = 10_000  # in each of the two other splits

    def __post_init__(self) -> None:
        require_positive("task", self, "min_length", "examples", "held_out")
        require(self.min_length <= self.max_length, "task.min_length cannot be over task.max_length")
        require(self.max_length <= self.longest, "task.test_length cannot be under task.max_length")

    @property
    def longest(self) -> int:
        return self.max_length if self.test_length is None else self.test_length


class Problem(NamedTuple):
    """`tokens[start:]` is the answer. The separator is first."""

    tokens: Tokens
    start: int
    length: int


class Problems(Symbolic):
    """A subclass has an `alphabet` and can `draw`. An example is as many problems as fit, each on its own.

    A hash of its question gives each problem to one split, so training never sees what is held out. Problems
    are made when they are needed; the prepared set has a sample, whose hash shows if `draw` has changed.
    """

    Config: ClassVar[type[ProblemsConfig]] = ProblemsConfig
    evaluations = ("accuracy",)
    unused_keys = (*Symbolic.unused_keys, "path", "hold_out_every")
    alphabet: ClassVar[str | tuple[str, ...]]

    @abc.abstractmethod
    def draw(self, rng: random.Random, length: int) -> tuple[str, str]:
        """A question and its answer."""

    @abc.abstractmethod
    def most_tokens(self, length: int) -> int:
        """In a question of this length and its answer, together."""

    def example_tokens(self) -> int:
        """The least `train.length` that holds every example."""
        return self.most_tokens(self.config.max_length)

    def symbols(self) -> Symbols:
        return _symbols(self.alphabet)

    def split_of(self, question: str, length: int) -> str:
        """The one split that may ask this question."""
        return _split_of(question)

    def problem(self, split: str, index: int, place: int = 0) -> Problem:
        """The one at `place` in an example. It is the same for every seed."""
        tokens, start, length = self._drawn(split, index, place)
        return Problem(np.array(tokens, np.int64), start, length)

    def asked(self, split: str) -> list[Problem]:
        """The problems to evaluate on. One that is drawn twice counts once."""
        drawn = (self.problem(split, index) for index in range(self.size(split)))
        return list({problem.tokens.tobytes(): problem for problem in drawn}.values())

    def find_dataset(self) -> Dataset:
        splits = "train", *HELD_OUT
        sample = [Piece(s, True, self.problem(s, n).tokens[1:]) for s in splits for n in range(_SAMPLE)]
        return self.sampled(sample)

    def held_out(self, path: str, tokenizer: Tokenizer, split: str = "validation") -> Split:
        raise UserError(f"--data cannot apply: task={self.config.name} makes its own problems")

    def size(self, split: str) -> int:
        needed = self.example_tokens()
        require(
            needed <= self.length, f"task={self.config.name} needs train.length={needed}, not {self.length}"
        )
        return self.config.examples if split == "train" else self.config.held_out

    def examples(self, split: str, indices: Sequence[int], keys: Iterable[np.random.Generator]) -> Example:
        least, inputs, outputs = self.most_tokens(self.config.min_length), array.array("i"), array.array("i")
        runs: list[int] = []  # of tokens that are alike: how many, their segment, their weight, and so on
        for index in indices:
            room = self.length
            for place in itertools.count():
                tokens, targets, answer = self.laid_out(*self._drawn(split, index, place)[:2])
                if len(tokens) > room:
                    break
                inputs.fromlist(tokens)
                outputs.fromlist(targets)
                runs += (
                    answer.start,
                    place + 1,
                    0,
                    len(answer),
                    place + 1,
                    1,
                    len(tokens) - answer.stop,
                    place + 1,
                    0,
                )
                if (room := room - len(tokens)) < least:
                    break
            runs += room, 0, 0
        counts, *values = np.array(runs, np.int32).reshape(-1, 3).T
        segment_ids, weights = (np.repeat(x, counts).reshape(-1, self.length) for x in values)
        made = {"tokens": np.zeros_like(segment_ids), "targets": np.zeros_like(segment_ids)}
        made["tokens"][segment_ids > 0], made["targets"][segment_ids > 0] = inputs, outputs
        return made | {"segment_ids": segment_ids, "weights": weights.astype(np.float32)}

    def laid_out(self, tokens: list[int], start: int) -> tuple[list[int], list[int], range]:
        """The inputs and targets of a `Problem`, and which of those are the answer."""
        return tokens[:-1], tokens[1:], range(start - 1, len(tokens) - 1)

    def example_shapes(self) -> dict[str, jax.ShapeDtypeStruct]:
        dtypes = dict.fromkeys(("tokens", "targets", "segment_ids"), jnp.int32) | {"weights": jnp.float32}
        return {name: jax.ShapeDtypeStruct((self.length,), dtype) for name, dtype in dtypes.items()}

    def model(self, config: ModelConfig, key: PRNGKeyArray) -> LanguageModel:
        return LanguageModel(config, self.vocab_size, self.reach, key)

    @property
    def reach(self) -> int:
        """A table of positions gets rows for the longest test too, though training never reaches them."""
        return max(self.length, self.most_tokens(self.config.longest))

    def loss(self, model: LanguageModel, batch: Batch, key: PRNGKeyArray | None) -> tuple[Array, Array]:
        model.body.check_length(self.most_tokens(self.config.max_length))  # a row has several
        info = TokenInfo.from_segments(batch["tokens"], batch["segment_ids"])
        hidden, _ = model.body.run(batch["tokens"], info, key=key)
        return model.total_loss(hidden, batch["targets"], batch["weights"]), batch["weights"].sum()

    def _drawn(self, split: str, index: int, place: int) -> tuple[list[int], int, int]:
        """The fields of a `Problem`. Its tokens are a list, which is quicker than an array for so few."""
        rng, config = random.Random(f"{split} {index} {place}"), self.config
        lengths = range(config.min_length, 1 + (config.max_length if split == "train" else config.longest))
        for _ in range(_DRAWS):
            question, answer = self.draw(rng, length := rng.choice(lengths))
            if self.split_of(question, length) == split:
                asked = self._numbers(question)
                return [Symbols.separator, *asked, *self._numbers(answer)], 1 + len(asked), length
        raise UserError(f"task={self.config.name} has too few different problems to split: allow longer ones")

    @functools.cached_property
    def _numbers(self) -> Callable[[str], list[int]]:
        return self.symbols().numbers


_symbols = functools.cache(Symbols.of)


def _split_of(question: str) -> str:
    """An eighth for each held-out split. A linear hash, such as a CRC, would leave patterns to learn."""
    eighth = hashlib.blake2b(question.encode(), digest_size=1).digest()[0] % 8
    return HELD_OUT[eighth] if eighth < len(HELD_OUT) else "train"
