"""The PoPE paper's Indirect Indexing (arXiv 2509.10534), and each of its two halves."""

import dataclasses
import random
import string

from pe_jax.errors import require, require_positive
from pe_jax.tasks.problems import Problems, ProblemsConfig

_LETTERS = string.ascii_letters


@dataclasses.dataclass(frozen=True)
class IndexingConfig(ProblemsConfig):
    min_length: int = 20
    max_length: int = 40

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.min_length >= 2, f"task.min_length must be 2 or more, not {self.min_length}")
        require(self.longest <= len(_LETTERS), f"no letter repeats, so 52 is the longest, not {self.longest}")


@dataclasses.dataclass(frozen=True)
class ShiftedConfig(IndexingConfig):
    max_shift: int = 15

    def __post_init__(self) -> None:
        super().__post_init__()
        require_positive("task", self, "max_shift")


class _Indexing(Problems):
    alphabet = _LETTERS + string.digits + ",+-"

    def _reach(self, length: int) -> int:
        return min(self.config.max_shift, length - 1)


class IndirectIndexing(_Indexing):
    """`aKxQmZ,x,+2,` asks for the letter two to the right of x, which is m.

    The paper does not say what becomes of a shift that leaves the string. We draw the shift first, with 0
    written as +0, and then a source letter for which it stays inside.
    """

    Config = ShiftedConfig

    def draw(self, rng: random.Random, length: int) -> tuple[str, str]:
        letters, shift = _string(rng, length), rng.randint(-self._reach(length), self._reach(length))
        source = rng.randrange(max(-shift, 0), length - max(shift, 0))
        return f"{letters},{letters[source]},{shift:+},", letters[source + shift]

    def most_characters(self, length: int) -> int:
        return length + len(f",x,{self._reach(length):+},m")


class PositionIndexing(_Indexing):
    """`aKxQmZ,-2,` asks for the letter two to the left of the last, which is Q. No letter says where to look."""

    Config = ShiftedConfig

    def draw(self, rng: random.Random, length: int) -> tuple[str, str]:
        letters, back = _string(rng, length), rng.randint(0, self._reach(length))
        return f"{letters},-{back},", letters[-1 - back]

    def most_characters(self, length: int) -> int:
        return length + len(f",-{self._reach(length)},Q")


class ContentIndexing(_Indexing):
    """`aKxQmZ,x,` asks for the letter after x, which is Q. No number says where to look."""

    Config = IndexingConfig

    def draw(self, rng: random.Random, length: int) -> tuple[str, str]:
        letters, source = _string(rng, length), rng.randrange(length - 1)
        return f"{letters},{letters[source]},", letters[source + 1]

    def most_characters(self, length: int) -> int:
        return length + len(",x,Q")


def _string(rng: random.Random, length: int) -> str:
    return "".join(rng.sample(_LETTERS, length))
