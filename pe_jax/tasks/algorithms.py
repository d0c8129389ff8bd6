"""The length-generalisation tasks of Kazemnejad et al. (arXiv 2305.19466), in notations of our own.

A question ends in "=", and an answer in ".", so that a model must also know when to stop.
"""

import dataclasses
import itertools
import random
import string
from collections.abc import Callable, Iterable
from typing import ClassVar

from pe_jax.errors import require
from pe_jax.tasks.problems import Problems, ProblemsConfig

_LETTERS = string.ascii_lowercase


@dataclasses.dataclass(frozen=True)
class AlgorithmConfig(ProblemsConfig):
    @property
    def longest(self) -> int:
        """By default the test goes to twice the length of training."""
        return 2 * self.max_length if self.test_length is None else self.test_length


@dataclasses.dataclass(frozen=True)
class CopyConfig(AlgorithmConfig):
    max_length: int = 20


@dataclasses.dataclass(frozen=True)
class LegoConfig(AlgorithmConfig):
    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.longest <= len(_LETTERS), f"lego has names for 26 variables, not {self.longest}")


class _Algorithm(Problems):
    Config: ClassVar[type[ProblemsConfig]] = AlgorithmConfig
    alphabet = _LETTERS + string.digits + "+-,@=."


class Copy(_Algorithm):
    """`tide=tide.`"""

    Config = CopyConfig
    arranged: Callable[..., Iterable[str]] = list

    def draw(self, rng: random.Random, length: int) -> tuple[str, str]:
        letters = rng.choices(_LETTERS, k=length)
        return "".join(letters) + "=", "".join(self.arranged(letters)) + "."

    def most_tokens(self, length: int) -> int:
        return 2 * length + 2


class Reverse(Copy):
    """`tide=edit.`"""

    arranged = reversed


class Sorting(Copy):
    """`tide=deit.`"""

    Config = AlgorithmConfig  # type: ignore[assignment]
    arranged = sorted


class Addition(_Algorithm):
    """`537+92=629.` The length is the digits of the longer number."""

    def draw(self, rng: random.Random, length: int) -> tuple[str, str]:
        sizes = rng.sample([length, rng.randint(1, length)], 2)
        first, second = (rng.randrange(10 ** (size - 1) * (size > 1), 10**size) for size in sizes)
        return f"{first}+{second}=", f"{first + second}."

    def most_tokens(self, length: int) -> int:
        return 3 * length + 4


class Polynomial(_Algorithm):
    """`+3x2-1x0@-2=1.` is 3x^2 - 1 at x = -2, modulo 10. The length is the number of terms."""

    def draw(self, rng: random.Random, length: int) -> tuple[str, str]:
        x, terms = rng.randint(-2, 2), [(rng.randint(-3, 3), rng.randint(0, 3)) for _ in range(length)]
        written = "".join(f"{factor:+}x{power}" for factor, power in terms)
        return f"{written}@{x:+}=", f"{sum(factor * x**power for factor, power in terms) % 10}."

    def most_tokens(self, length: int) -> int:
        return 4 * length + 6


class Summation(_Algorithm):
    """`4+9+1=4.` is the sum modulo 10."""

    def draw(self, rng: random.Random, length: int) -> tuple[str, str]:
        digits = rng.choices(range(1, 10), k=length)
        return "+".join(map(str, digits)) + "=", f"{sum(digits) % 10}."

    def most_tokens(self, length: int) -> int:
        return 2 * length + 2


class Lego(_Algorithm):
    """`a-1,k-a,c+k,k=+.` sets a to -1, k to -a and c to +k, and asks for the sign of one in the later half."""

    Config = LegoConfig

    def draw(self, rng: random.Random, length: int) -> tuple[str, str]:
        names, signs = rng.sample(_LETTERS, length), rng.choices("+-", k=length)
        links = zip(signs, itertools.pairwise(["1", *names]), strict=True)
        asked = rng.randrange(length // 2, length)
        question = "".join(f"{name}{sign}{source}," for sign, (source, name) in links)
        return f"{question}{names[asked]}=", "+-"[signs[: asked + 1].count("-") % 2] + "."

    def most_tokens(self, length: int) -> int:
        return 4 * length + 4
