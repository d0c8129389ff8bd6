"""RULER's eleven synthetic tasks (Hsieh et al. 2024, arXiv 2404.06654), in our own words and at any length."""

import functools
import itertools
import math
import string
import uuid
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from pe_jax.errors import require

Rng = np.random.Generator
Draw = Callable[[Rng], str]

_ADJECTIVES = """amber ancient bitter bright broken calm careful cold crooked curious damp dark distant dusty eager
empty faint famous fierce frozen gentle golden heavy hidden hollow humble lazy lonely loud lucky narrow noble
pale patient plain proud quiet rapid rough rusty sharp silent sleepy smooth sour steep sweet tender tidy wild"""
_NOUNS = """anchor apple arrow badger barrel basket bridge candle canyon castle cellar chimney cloud compass desert
eagle engine falcon feather forest garden hammer harbour island kettle ladder lantern lemon meadow mirror needle
orchard otter pebble pepper pillow rabbit river saddle shadow spider temple thunder tiger tower valley wagon
walnut willow window"""
_NOISE = "The tide comes in. The tide goes out. The gulls fly over. The boats are home. Nothing else happens."
_SYLLABLES = [a + b for a in "bdfgklmnprstvz" for b in "aeiou"]


class Item(NamedTuple):
    prompt: str  # which ends with the opening of the answer
    answers: list[str]

    def score(self, output: str) -> float:
        """The share of the answers that the output holds, in any case. Anything more costs nothing."""
        return sum(answer.lower() in output.lower() for answer in self.answers) / len(self.answers)


class Task(NamedTuple):
    make: Callable[
        [Rng, int, Sequence[str]], Item
    ]  # from a seed, an amount of filler, and the words of a text
    new_tokens: int
    needs_text: bool = False
    counts_words: bool = False  # so that no other words may be added


def _name(rng: Rng) -> str:
    adjectives, nouns = _ADJECTIVES.split(), _NOUNS.split()
    return f"{adjectives[rng.integers(len(adjectives))]}-{nouns[rng.integers(len(nouns))]}"


def _number(rng: Rng) -> str:
    return str(rng.integers(10**6, 10**7))


def _uuid(rng: Rng) -> str:
    return str(uuid.UUID(bytes=rng.bytes(16), version=4))


def _joined(parts: Sequence[str], count: int) -> Draw:
    return lambda rng: "".join(parts[n] for n in rng.integers(len(parts), size=count))


def _distinct(rng: Rng, draw: Draw, count: int) -> list[str]:
    found: dict[str, None] = {}
    while len(found) < count:
        found[draw(rng)] = None
    return list(found)


def _hidden(rng: Rng, needles: Sequence[str], hay: Sequence[str]) -> list[str]:
    """The needles, in order, each after a random one of the sentences that the words or lines of `hay` make."""
    ends = [0, *(n for n, piece in enumerate(hay, 1) if piece.endswith((".", "?", "!")))]
    places = np.sort(rng.random(len(needles)))
    cuts = [0, *(ends[int(place * len(ends))] for place in places), len(hay)]
    parts = (
        [*hay[a:b], needle] for (a, b), needle in zip(itertools.pairwise(cuts), [*needles, ""], strict=True)
    )
    return list(itertools.chain(*parts))[:-1]


def _needles(
    rng: Rng,
    amount: int,
    words: Sequence[str],
    *,
    hay: str = "text",
    key: Draw = _name,
    value: Draw = _number,
    keys: int = 1,
    values: int = 1,
    asked: int = 1,
) -> Item:
    names = _distinct(rng, key, keys)
    facts = list(zip(np.repeat(names, values).tolist(), _distinct(rng, value, keys * values), strict=True))
    needles = ["A code for {} is: {}.".format(*facts[n]) for n in rng.permutation(len(facts))]
    own, rng = rng.spawn(2)  # so that the amount of filler does not move the needles
    if hay == "text":
        start = int(own.integers(len(words)))
        body = " ".join(_hidden(rng, needles, [words[(start + n) % len(words)] for n in range(amount)]))
    else:
        others = ((key(own), value(own)) for _ in itertools.count())
        decoys = ("A code for {} is: {}.".format(*fact) for fact in others if fact[0] not in names)
        lines = [_NOISE] * amount if hay == "noise" else list(itertools.islice(decoys, amount))
        body = "\n".join(_hidden(rng, needles, lines))
    subject, answers = " and ".join(names[:asked]), [code for _, code in facts[: asked * values]]
    noun, verb = ("code", "is") if len(answers) == 1 else ("codes", "are")
    question = f"What {verb} the {noun} for {subject}? The {noun} for {subject} {verb}:"
    return Item(f"Remember the codes in this text.\n{body}\n{question}", answers)


def _chain(rng: Rng, amount: int, number: int) -> Item:
    names = _distinct(rng, _joined(string.ascii_uppercase, 5), 5)
    steps = [f"VAR {a} = {b}." for a, b in zip(names, [number, *(f"VAR {x}" for x in names)], strict=False)]
    body = "\n".join(_hidden(rng, steps, [_NOISE] * amount))
    return Item(f"{body}\nWhich variables equal {number}? The 5 variables that equal {number} are:", names)


def _variables(rng: Rng, amount: int, words: Sequence[str]) -> Item:
    shown, hidden = rng.choice(90_000, 2, replace=False) + 10_000
    example, item = _chain(rng, 0, shown), _chain(rng, amount, hidden)
    opening = f"Follow the assignments.\n{example.prompt} {' '.join(example.answers)}"
    return item._replace(prompt=f"{opening}\n\n{item.prompt}")


def _common_words(rng: Rng, amount: int, words: Sequence[str]) -> Item:
    """The list has about 70 + `amount` entries, whichever counts it takes."""
    entries = 70 + amount
    common, rare = (30, 3) if entries >= 400 else (6, 1)
    distinct = 10 + (entries - 10 * common) // rare
    require(distinct < len(_SYLLABLES) ** 3 * 0.9, "cwe has too few words for this length")
    drawn = _distinct(rng, _joined(_SYLLABLES, 3), distinct)
    listed = rng.permutation(drawn[:10] * common + drawn[10:] * rare)
    body = " ".join(f"{n}. {word}" for n, word in enumerate(listed, 1))
    question = "Which 10 words are the most common? The 10 most common words are:"
    return Item(f"Count the words in this list.\n{body}\n{question}", drawn[:10])


def _frequent_words(rng: Rng, amount: int, words: Sequence[str]) -> Item:
    """The word of rank k occurs in proportion to 1 / k^2, and the first is an ellipsis."""
    total = (80 + amount) * 6 / math.pi**2  # enough that no two of the first five ranks tie
    drawn = ["...", *_distinct(rng, _joined(string.ascii_lowercase, 6), int(total**0.5) - 1)]
    body = " ".join(rng.permutation([x for k, x in enumerate(drawn, 1) for _ in range(int(total / k**2))]))
    question = "Which 3 words are the most frequent, other than the dots? The 3 most frequent words are:"
    return Item(f"Count the words in this text.\n{body}\n{question}", drawn[1:4])


def _niah(**options: object) -> Task:
    return Task(functools.partial(_needles, **options), 128, "hay" not in options)  # type: ignore[arg-type]


TASKS = {
    "niah_single_1": _niah(hay="noise"),
    "niah_single_2": _niah(),
    "niah_single_3": _niah(value=_uuid),
    "niah_multikey_1": _niah(keys=4),
    "niah_multikey_2": _niah(hay="needles"),
    "niah_multikey_3": _niah(hay="needles", key=_uuid, value=_uuid),
    "niah_multivalue": _niah(values=4),
    "niah_multiquery": _niah(keys=4, asked=4),
    "vt": Task(_variables, 30),
    "cwe": Task(_common_words, 120, counts_words=True),
    "fwe": Task(_frequent_words, 50, counts_words=True),
}


def topped_up(item: Item, amount: int) -> Item:
    """The item with so many words of noise before its question, for a gap that is too small for its own filler."""
    if not amount:
        return item
    body, question = item.prompt.rsplit("\n", 1)
    noise = " ".join(itertools.islice(itertools.cycle(_NOISE.split()), amount))
    return item._replace(prompt=f"{body}\n{noise}\n{question}")


def filled(task: Task, make: Callable[[int], Item], size: Callable[[Item], int], room: int) -> Item | None:
    """The item that comes nearest to filling `room`. None if it does not fit even with no filler."""
    item = fitted(make, size, room)
    if item is None or task.counts_words:
        return item
    return fitted(functools.partial(topped_up, item), size, room)


def fitted(make: Callable[[int], Item], size: Callable[[Item], int], room: int) -> Item | None:
    """The item with as much filler as `room` allows, to within 0.5%. None if it does not fit even with none."""
    low, used, best = 0, size(item := make(0)), item
    if used > room:
        return None
    high, excess = None, 0
    while used < 0.995 * room and (high is None or high - low > 1):
        # Sizes are nearly linear in the amount, so interpolating needs few tries.
        share = (room - used) / (room - used + excess)
        guess = (
            max(4 * low, 16) if high is None else min(max(low + int(share * (high - low)), low + 1), high - 1)
        )
        if (needed := size(item := make(guess))) <= room:
            low, used, best = guess, needed, item
        else:
            high, excess = guess, needed - room
    return best
