"""Formal languages: is this string a member? Half are. An encoder or a decoder may answer."""

import abc
import collections
import itertools
import random

import jax.numpy as jnp
from jaxtyping import Array, PRNGKeyArray

from pe_jax.data.tokenizers import Symbols
from pe_jax.errors import require
from pe_jax.models.config import ModelConfig
from pe_jax.models.heads.masked import MaskedModel
from pe_jax.models.language import LanguageModel
from pe_jax.models.transformer import Specials
from pe_jax.tasks.algorithms import AlgorithmConfig
from pe_jax.tasks.base import Batch
from pe_jax.tasks.problems import Problem, Problems


class _Formal(Problems):
    """A question is the string and "=", and its answer is "y" or "n"."""

    Config = AlgorithmConfig
    alphabet = "01()=yn"

    @abc.abstractmethod
    def accepts(self, string: str) -> bool: ...

    def candidate(self, rng: random.Random, length: int) -> str:
        return format(rng.getrandbits(length), f"0{length}b")

    def draw(self, rng: random.Random, length: int) -> tuple[str, str]:
        wanted = rng.random() < 0.5
        while self.accepts(string := self.candidate(rng, length)) != wanted:
            pass
        return f"{string}=", "ny"[wanted]

    def most_tokens(self, length: int) -> int:
        return length + 4  # with an encoder's two special tokens

    def asked(self, split: str) -> list[Problem]:
        """As many members as others, at each length. Short strings are so few that the split would not see to that."""
        classes = collections.defaultdict(list)
        for problem in super().asked(split):
            classes[problem.length, problem.tokens[-1]].append(problem)
        yes, no = self.symbols().encode("yn")
        lengths = sorted({length for length, _ in classes})
        return [
            each
            for n in lengths
            for pair in zip(classes[n, yes], classes[n, no], strict=False)
            for each in pair
        ]

    def laid_out(self, tokens: list[int], start: int) -> tuple[list[int], list[int], range]:
        """As an encoder reads it, with the answer masked."""
        specials, size = Specials.after(self.vocab_size), len(tokens)
        inputs = [specials.first, *tokens[1:-1], specials.mask, specials.last]
        return inputs, [*tokens, Symbols.separator], range(size - 1, size)

    def model(self, config: ModelConfig, key: PRNGKeyArray) -> LanguageModel:
        require(not config.special_tokens, f"model.special_tokens cannot apply to task={self.config.name}")
        return (LanguageModel if config.causal else MaskedModel)(config, self.vocab_size, self.reach, key)

    def loss(self, model: LanguageModel, batch: Batch, key: PRNGKeyArray | None) -> tuple[Array, Array]:
        if model.is_causal:  # it has a separator for each special token, and answers one place sooner
            batch = batch | {name: jnp.roll(batch[name], -1, axis=1) for name in ("targets", "weights")}
            batch["tokens"] = jnp.where(batch["tokens"] < self.vocab_size, batch["tokens"], Symbols.separator)
        return super().loss(model, batch, key)


class Parity(_Formal):
    """The ones are odd in number."""

    def accepts(self, string: str) -> bool:
        return string.count("1") % 2 == 1


class ParityOdd(_Formal):
    """The ones at odd positions, counted from 1, are even in number."""

    def accepts(self, string: str) -> bool:
        return string[::2].count("1") % 2 == 0


class First(_Formal):
    """The first symbol is a one."""

    def accepts(self, string: str) -> bool:
        return string[0] == "1"


class Majority(_Formal):
    """There are more ones than zeros."""

    def accepts(self, string: str) -> bool:
        return 2 * string.count("1") > len(string)


class Dyck(_Formal):
    """The brackets match. The length is in pairs: every string has as many of each, so counting is not enough."""

    def accepts(self, string: str) -> bool:
        return min(_depths(string)) >= 0

    def candidate(self, rng: random.Random, length: int) -> str:
        """Turned to start after its lowest point, any such string matches. Half are turned."""
        string = "".join(rng.sample("()" * length, 2 * length))
        depths = _depths(string)
        start = (depths.index(min(depths)) + 1) * rng.getrandbits(1)
        return string[start:] + string[:start]

    def most_tokens(self, length: int) -> int:
        return super().most_tokens(2 * length)


def _depths(brackets: str) -> list[int]:
    return list(itertools.accumulate(1 if each == "(" else -1 for each in brackets))
