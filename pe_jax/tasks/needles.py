"""Retrieval problems: a needle somewhere in filler text, and at the end a question that only it answers."""

import functools
import string
import zlib
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from pe_jax.data.tokenizers import Tokenizer, Tokens
from pe_jax.errors import UserError

_NUMBERS = range(10_000, 100_000)
_NAMES = 26 * 25 * 24
_KEYS = 4  # in a multi-key problem
_CHAINS = 2  # in a problem of variable tracking
_CUE = 4  # the tokens of a span that are shown again, and also those that must follow them
_DRAWS = 20  # a draw's size in tokens varies, so one that does not fit is not the last word


class Parts(NamedTuple):
    needle: Tokens
    distractors: list[Tokens]
    question: Tokens
    answer: Tokens
    chance: float  # of a guess that has the answer's form
    others: Sequence[tuple[Tokens, Tokens]] = ()  # the questions that the distractors answer, and the answers

    @property
    def size(self) -> int:
        return sum(map(len, [self.needle, *self.distractors, self.question, self.answer]))

    @property
    def floor(self) -> float:
        """The exact match of a model that does not solve the task: it guesses, or copies any of several facts."""
        return 1 / (1 + len(self.others)) if self.others else self.chance


class Problem(NamedTuple):
    """`tokens[start:]` is the answer, and `tokens[needle]` holds it too."""

    tokens: Tokens
    start: int
    needle: slice
    question: int  # where it starts
    chance: float
    floor: float
    earlier: Sequence[slice] = ()  # the answers to any questions before the last


def _passkey(tokenizer: Tokenizer, rng: np.random.Generator, held_out: bool) -> Parts:
    number = rng.choice(_numbers(held_out))
    question, answer = _ask(tokenizer, " What is the pass key? The pass key is", number)
    return Parts(_state(tokenizer, " The pass key is", number), [], question, answer, 1 / len(_NUMBERS))


def _multikey(tokenizer: Tokenizer, rng: np.random.Generator, held_out: bool) -> Parts:
    names, numbers = _names(rng, _KEYS), rng.choice(_numbers(held_out), _KEYS, replace=False)
    facts = [(f" Key {name} is", number) for name, number in zip(names, numbers, strict=True)]
    needle, *others = (_state(tokenizer, *fact) for fact in facts)
    asked = [_ask(tokenizer, *fact) for fact in facts]
    return Parts(needle, others, *asked[0], 1 / len(_NUMBERS), asked[1:])


def _variable(tokenizer: Tokenizer, rng: np.random.Generator, held_out: bool) -> Parts:
    """The name that is asked for leads to the number only through another name. The answer gives both steps."""
    names, numbers = _names(rng, 2 * _CHAINS), rng.choice(_numbers(held_out), _CHAINS, replace=False)
    facts = zip(names, [*numbers, *names[:_CHAINS]], strict=True)
    needle, *others = (_state(tokenizer, f" Var {name} is", value) for name, value in facts)
    chains = zip(names[_CHAINS:], names[:_CHAINS], numbers, strict=True)
    asked = [_ask(tokenizer, f" Var {last} is", f"{first} is {number}") for last, first, number in chains]
    return Parts(needle, others, *asked[0], 1 / (_NAMES * len(_NUMBERS)), asked[1:])


def _span(tokenizer: Tokenizer, rng: np.random.Generator, held_out: bool) -> Parts:
    """Random tokens, which are too many to have been seen before."""
    ordinary = np.flatnonzero(tokenizer.byte_lengths)
    span = rng.choice(ordinary[ordinary != tokenizer.separator], 2 * _CUE)
    return Parts(span, [], span[:_CUE], span[_CUE:], float(len(ordinary)) ** -_CUE)


KINDS: dict[str, Callable[[Tokenizer, np.random.Generator, bool], Parts]] = {
    "passkey": _passkey,
    "multikey": _multikey,
    "span": _span,
    "variable": _variable,
}


def size(kind: str, tokenizer: Tokenizer) -> int:
    """A length that nearly every problem of this kind fits."""
    return max(KINDS[kind](tokenizer, np.random.default_rng(seed), False).size for seed in range(_DRAWS))


def problem(
    kind: str,
    tokenizer: Tokenizer,
    filler: Tokens,
    rng: np.random.Generator,
    *,
    length: int,
    depth: float,
    held_out: bool,
    questions: int = 1,
) -> Problem:
    """A document of `length` inputs and one more target. The needle is first at depth 0, and last at 1.

    The filler is read from a random place in `filler`, and round again if need be. Numbers that are
    `held_out` never appear in the problems that are not. A problem with distractors has up to
    `questions` questions, as many as fit, and the last is about the needle.
    """
    for _ in range(_DRAWS):
        parts = KINDS[kind](tokenizer, rng, held_out)
        if parts.size <= length:
            break
    else:
        raise UserError(
            f"a {kind} problem takes about {parts.size} of this tokenizer's tokens, over {length}"
        )

    quiz, answers = _quiz(parts, tokenizer, rng, questions - 1, room=length - parts.size)
    room = length - parts.size - len(quiz)
    hay = np.asarray(filler[(rng.integers(len(filler)) + np.arange(room)) % len(filler)], np.int32)
    hay[hay == tokenizer.separator] = [tokenizer.separator + 1, *tokenizer.encode_within("\n")][
        -1
    ]  # symbols have no "\n"
    needles = [parts.needle, *parts.distractors]
    cuts = np.array([round(depth * room), *rng.integers(room + 1, size=len(parts.distractors))])
    order = np.lexsort((rng.random(len(cuts)), cuts))
    pieces, first = [np.array([tokenizer.separator])], 0
    for index, before in zip(order, np.split(hay, cuts[order]), strict=False):
        if index == 0:
            first = sum(map(len, pieces)) + len(before)
        pieces += [before, needles[index]]
    text = np.concatenate([*pieces, hay[cuts.max() :]])
    tokens = np.concatenate([text, quiz, parts.question, parts.answer]).astype(np.int32)
    return Problem(
        tokens,
        start=len(tokens) - len(parts.answer),
        needle=slice(first, first + len(parts.needle)),
        question=len(text) + len(quiz),
        chance=parts.chance,
        floor=parts.floor,
        earlier=[slice(len(text) + each.start, len(text) + each.stop) for each in answers],
    )


def _quiz(
    parts: Parts, tokenizer: Tokenizer, rng: np.random.Generator, count: int, room: int
) -> tuple[list[int], list[slice]]:
    """Up to `count` questions with their answers, and where those are.

    A question may come again. If none did, the last answer would be the one that is left.
    """
    pairs = [(parts.question, parts.answer), *parts.others]
    tokens, answers = list[int](), []
    for _ in range(count if parts.others else 0):
        question, answer = pairs[rng.integers(len(pairs))]
        longer = [*tokens, *question, *answer, *tokenizer.encode_within(".")]
        if len(longer) > room:
            break
        start = len(tokens) + len(question)
        answers.append(slice(start, start + len(answer)))
        tokens = longer
    return tokens, answers


def _names(rng: np.random.Generator, count: int) -> list[str]:
    """Of three letters each. No two share a letter."""
    return list(map("".join, rng.choice(list(string.ascii_lowercase), (count, 3), replace=False)))


def _state(tokenizer: Tokenizer, opening: str, value: int | str) -> Tokens:
    """The full stop is tokenised apart, or it could join the last digit and change the answer's tokens."""
    return np.append(tokenizer.encode_within(f"{opening} {value}"), tokenizer.encode_within("."))


def _ask(tokenizer: Tokenizer, question: str, answer: int | str) -> tuple[Tokens, Tokens]:
    """The question and the answer, tokenised as one text, as the needle is."""
    alone, whole = map(tokenizer.encode_within, [question, f"{question} {answer}"])
    return whole[: len(alone)], whole[len(alone) :]


@functools.cache
def _numbers(held_out: bool) -> np.ndarray:
    """One in ten is held out, by a hash that leaves a model no pattern to learn."""
    return np.array([n for n in _NUMBERS if (zlib.crc32(str(n).encode()) % 10 == 0) == held_out])
