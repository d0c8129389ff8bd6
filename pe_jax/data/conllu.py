"""Sentences with dependency trees, from CoNLL-U."""

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from etils import epath

from pe_jax.data import text
from pe_jax.errors import UserError, require

SUFFIXES = ".conllu", ".conll"

_LONGEST = 5000  # lines of one sentence
_ID = re.compile(r"(\d{1,6})(?:([-.])(\d{1,6}))?")


class Word(NamedTuple):
    span: tuple[int, int]  # of characters, in its sentence's text
    part_of_speech: str
    features: dict[str, str]
    head: int  # counted from 1; 0 for the root
    relation: str


class Sentence(NamedTuple):
    text: str
    words: list[Word]
    opens_document: bool

    @property
    def heads(self) -> list[int]:
        return [word.head for word in self.words]


def is_named(path: epath.Path) -> bool:
    return text.suffix(path) in SUFFIXES


def read(path: epath.Path) -> Iterator[Sentence]:
    """Each sentence, with its text rebuilt from its tokens. Empty nodes are left out.

    The words of a multiword token, such as "don't", each have their part of it if they spell it, and else all of it.
    """
    rows: list[tuple[int, list[str]]] = []
    is_new, last = True, 0
    for number, line in text.lines(path):
        fields = [field.strip() for field in line.strip().split("\t")]
        if (
            rows
            and (number > last + 1 or line.startswith("#"))
            and (line.startswith("#") or re.match(r"1\b|0\.", line))
        ):
            yield _sentence(path, rows, is_new)
            rows, is_new = [], False
        last = number
        if line.startswith("#"):
            is_new |= re.match(r"#\s*newdoc\b", line) is not None
            continue
        require(
            len(fields) == 10, f"{path}, line {number}: expected 10 fields between tabs, not {len(fields)}"
        )
        rows.append((number, fields))
        require(len(rows) <= _LONGEST, f"{path}, line {number}: the sentence has over {_LONGEST:,} lines")
    require(rows or not is_new, f"{path} holds no sentence")
    if rows:
        yield _sentence(path, rows, is_new)


def depths(heads: Sequence[int]) -> list[int]:
    """How many arcs lie between each word and the root word. One that never reaches it has the sentence's length."""
    found = {0: -1}
    for word in range(1, len(heads) + 1):
        path = []
        while word not in found:
            found[word] = len(heads)  # which stays, if this path comes round to it
            path.append(word)
            word = heads[word - 1]
        found |= {each: min(found[word] + n, len(heads)) for n, each in enumerate(reversed(path), 1)}
    return [found[word] for word in range(1, len(heads) + 1)]


def _sentence(path: epath.Path, rows: list[tuple[int, list[str]]], opens_document: bool) -> Sentence:
    words: list[Word] = []
    lines, written, token, covered = (
        [],
        "",
        (0, 0),
        0,
    )  # `token` is the last one's span, up to the word `covered`
    for number, (name, form, _, part, _, features, head, relation, _, notes) in rows:
        where, found = f"{path}, line {number}", _ID.fullmatch(name)
        if found and found[2] == ".":
            continue
        if not found or int(found[1]) != len(words) + 1:
            raise UserError(f"{where}: expected word {len(words) + 1}, not {name!r}")
        require(form, f"{where}: the word is empty")
        if len(words) >= covered:
            token, covered = (len(written), len(written) + len(form)), int(found[3] or found[1])
            written += form + " " * ("SpaceAfter=No" not in notes)
        if found[2]:
            continue
        require(
            re.fullmatch("[0-9]{1,6}", head), f"{where}: the head must be a word's number or 0, not {head!r}"
        )
        start = max(token[0], words[-1].span[1] if words else 0)
        span = (start, start + len(form)) if written[start : token[1]].startswith(form) else token
        pairs = (pair.partition("=") for pair in features.split("|"))
        words.append(Word(span, part, {key: value for key, _, value in pairs if value}, int(head), relation))
        lines.append(where)

    require(words, f"{path}, line {rows[0][0]}: the sentence has no words")
    heads = [word.head for word in words]
    for number, (where, own) in enumerate(zip(lines, heads, strict=True)):
        require(own <= len(words), f"{where}: the head is {own}, and the sentence has {len(words)} words")
        require(own or heads.index(0) == number, f"{where}: the sentence has a second root")
    for where, depth in zip(lines, depths(heads), strict=True):
        require(depth < len(words), f"{where}: this word's heads run in a cycle, and never reach the root")
    return Sentence(written.rstrip(), words, opens_document)
