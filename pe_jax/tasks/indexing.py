"""The PoPE paper's Indirect Indexing (arXiv 2509.10534), and each of its two halves."""

import dataclasses
import functools
import itertools
import random
import string
from collections.abc import Iterable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int, PRNGKeyArray

from pe_jax.data.tokenizers import Symbols
from pe_jax.errors import require, require_choice, require_positive
from pe_jax.models.config import ModelConfig
from pe_jax.models.language import LanguageModel
from pe_jax.models.pattern import LayerKind
from pe_jax.models.token_info import TokenInfo
from pe_jax.tasks.base import Batch, Example
from pe_jax.tasks.problems import Problems, ProblemsConfig

_LETTERS, _LOWER = string.ascii_letters, string.ascii_lowercase
_POOLS = [(size - 1, size.bit_length()) for size in range(len(_LETTERS), 0, -1)]  # as letters are taken out
_STRING = 1  # its segment, in an example with several questions


@dataclasses.dataclass(frozen=True)
class ShiftedConfig(ProblemsConfig):
    min_length: int = 20
    max_length: int = 40
    max_shift: int = 15

    def __post_init__(self) -> None:
        super().__post_init__()
        require_positive("task", self, "max_shift")
        require(self.longest <= len(_LETTERS), f"no letter repeats, so 52 is the longest, not {self.longest}")


@dataclasses.dataclass(frozen=True)
class IndirectConfig(ShiftedConfig):
    questions: int = 1  # about each string that is trained on
    spelling: str = "paper"

    def __post_init__(self) -> None:
        super().__post_init__()
        require_positive("task", self, "questions")
        require_choice("task.spelling", self.spelling, ("paper", "compact"))


@dataclasses.dataclass(frozen=True)
class ContentConfig(ProblemsConfig):
    min_length: int = 8
    max_length: int = 16

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.longest <= len(_LOWER), f"no letter repeats, so 26 is the longest, not {self.longest}")


class _Indexing(Problems):
    Config = ShiftedConfig
    alphabet = _LETTERS + string.digits + ",+-"

    def _reach(self, length: int) -> int:
        return min(self.config.max_shift, length - 1)


class IndirectIndexing(_Indexing):
    """`aKxQmZ,x,+2,` asks for the letter two to the right of x, which is m.

    The paper does not say what becomes of a shift that leaves the string. We draw the shift first, with 0
    written as +0, and then a source letter for which it stays inside. The compact spelling is `aKxQmZx+2`,
    where the shift is one token.

    With several `questions`, an example is one string and then that many questions about it. Each question
    attends only to the string and itself, at the positions that it would have alone. Its loss is therefore that of an
    ordinary problem, and the string is read once for all. Evaluation always asks one question at a time.
    """

    Config = IndirectConfig

    def symbols(self) -> Symbols:
        if self.config.spelling == "paper":
            return super().symbols()
        return Symbols.of([*_LETTERS, *(f"{shift:+}" for shift in self._shifts)])

    def draw(self, rng: random.Random, length: int) -> tuple[str, str]:
        letters, reach = _string(rng, length), self._reach(length)
        shift = rng.randrange(2 * reach + 1) - reach
        source = rng.randrange(length - abs(shift)) - shift * (shift < 0)
        return letters + self._comma + letters[source] + self._spelled(shift), letters[source + shift]

    def most_tokens(self, length: int) -> int:
        return self._string_tokens(length) + self._question_tokens(length)

    def example_tokens(self) -> int:
        length = self.config.max_length
        return self._string_tokens(length) + self.config.questions * self._question_tokens(length)

    def split_of(self, question: str, length: int) -> str:
        """Training may ask anything about a string that it shares among questions, so the string alone decides."""
        return super().split_of(question if self.config.questions == 1 else question[:length], length)

    def check_inputs(self, model: ModelConfig) -> None:
        super().check_inputs(model)
        require(
            self.config.questions == 1 or all(map(_is_plain_attention, model.pattern(self.reach))),
            f"model.encoding={model.encoding} has a window or reads the tokens in order, so the questions "
            "about a string would affect each other: set task.questions=1",
        )

    def examples(self, split: str, indices: Sequence[int], keys: Iterable[np.random.Generator]) -> Example:
        if self.config.questions == 1:
            return super().examples(split, indices, keys)
        rows = [self._string_with_questions(split, index) for index in indices]
        return {name: np.stack([row[name] for row in rows]) for name in rows[0]}

    def loss(self, model: LanguageModel, batch: Batch, key: PRNGKeyArray | None) -> tuple[Array, Array]:
        if self.config.questions == 1:
            return super().loss(model, batch, key)
        model.body.check_length(self.most_tokens(self.config.max_length))
        hidden, _ = model.body.run(batch["tokens"], _shared_string(batch["segment_ids"]), key=key)
        return model.total_loss(hidden, batch["targets"], batch["weights"]), batch["weights"].sum()

    def _string_with_questions(self, split: str, index: int) -> Example:
        """Segment 1 is the string, each later segment is a question, and the padding comes last."""
        problem, count = self.problem(split, index), self.config.questions
        opening = problem.tokens[: self._string_tokens(problem.length)]
        letters, reach = opening[1 : 1 + problem.length], self._reach(problem.length)

        for_shifts, for_sources = np.random.default_rng(index).random((2, count))
        shifts = (for_shifts * (2 * reach + 1)).astype(int) - reach
        sources = (for_sources * (len(letters) - abs(shifts))).astype(int) + np.maximum(-shifts, 0)
        questions = np.column_stack([letters[sources], self._shift_tokens[shifts - self._shifts.start]])
        is_token = questions != Symbols.separator
        sizes = is_token.sum(axis=1)
        ends = len(opening) + sizes.cumsum()

        row = {name: np.zeros(self.length, shape.dtype) for name, shape in self._shapes.items()}
        row["tokens"][: ends[-1]] = np.concatenate([opening, questions[is_token]])
        row["segment_ids"][: len(opening)] = _STRING
        row["segment_ids"][len(opening) : ends[-1]] = np.repeat(_STRING + 1 + np.arange(count), sizes)
        row["targets"][ends - 1] = letters[sources + shifts]
        row["weights"][ends - 1] = 1
        return row

    @functools.cached_property
    def _shapes(self) -> dict[str, jax.ShapeDtypeStruct]:
        return self.example_shapes()

    @functools.cached_property
    def _shift_tokens(self) -> np.ndarray:
        """What follows the source letter, for each of `_shifts`. The shorter rows are padded with separators."""
        spelled = [self._numbers(self._spelled(shift)) for shift in self._shifts]
        return np.array(list(itertools.zip_longest(*spelled, fillvalue=Symbols.separator))).T

    @property
    def _shifts(self) -> range:
        reach = self._reach(len(_LETTERS))
        return range(-reach, reach + 1)

    @property
    def _comma(self) -> str:
        return "," if self.config.spelling == "paper" else ""

    def _spelled(self, shift: int) -> str:
        return f"{self._comma}{shift:+}{self._comma}"

    def _string_tokens(self, length: int) -> int:
        """With the separator that comes before the letters."""
        return 1 + length + len(self._comma)

    def _question_tokens(self, length: int) -> int:
        """The most that a source letter and a shift take."""
        return 1 + len(self._numbers(self._spelled(self._reach(length))))


def _shared_string(segment_ids: Int[Array, "B T"]) -> TokenInfo:
    """Positions and a mask that put each question directly after the string, with no other question in sight."""
    is_string = segment_ids == _STRING
    is_question = segment_ids > _STRING
    positions = TokenInfo.from_segments(segment_ids, segment_ids).positions
    positions = jnp.where(is_question, positions + is_string.sum(axis=1, keepdims=True), positions)
    positions = jnp.where(is_string | is_question, positions, 0)
    mask = is_string[:, None, :] | (segment_ids[:, :, None] == segment_ids[:, None, :])
    return TokenInfo(positions, None, consecutive=False, mask=mask[:, None])


def _is_plain_attention(kind: LayerKind) -> bool:
    """Whether positions and attention's mask are all that the layer knows of the tokens' order."""
    reads_in_order = any(part.has(hook) for part in kind.parts for hook in ("prepare", "visit", "attend"))
    return kind == LayerKind(kind.encoding, window=None) and not reads_in_order


class PositionIndexing(_Indexing):
    """`aKxQmZ,-2,` asks for the letter two to the left of the last, which is Q. No letter says where to look."""

    def draw(self, rng: random.Random, length: int) -> tuple[str, str]:
        letters, back = _string(rng, length), rng.randint(0, self._reach(length))
        return f"{letters},-{back},", letters[-1 - back]

    def most_tokens(self, length: int) -> int:
        return length + len(f",-{self._reach(length)},Q")


class ContentIndexing(Problems):
    """`a3k0x7,k` asks for the digit that goes with k, which is 0.

    A letter and its digit are one token, so that order plays no part.
    """

    Config = ContentConfig
    alphabet = (*_LOWER, *string.digits, ",", *map("".join, itertools.product(_LOWER, string.digits)))

    def draw(self, rng: random.Random, length: int) -> tuple[str, str]:
        pairs = [(letter, rng.choice(string.digits)) for letter in rng.sample(_LOWER, length)]
        letter, digit = rng.choice(pairs)
        return f"{''.join(map(''.join, pairs))},{letter}", digit

    def most_tokens(self, length: int) -> int:
        return length + 3


def _string(rng: random.Random, length: int) -> str:
    """The letters of `rng.sample(_LETTERS, length)`, from the same random bits, in half the time."""
    if length <= 5:  # for which it has another method
        return "".join(rng.sample(_LETTERS, length))
    pool, found, bits = list(_LETTERS), "", rng.getrandbits
    for last, width in _POOLS[:length]:
        while (chosen := bits(width)) > last:
            pass
        found += pool[chosen]
        pool[chosen] = pool[last]
    return found
