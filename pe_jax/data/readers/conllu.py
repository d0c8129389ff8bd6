"""Sentences with dependency trees, from CoNLL-U."""

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import conllu
from etils import epath

from pe_jax.data import text
from pe_jax.errors import UserError, require

SUFFIXES = ".conllu", ".conll"

_LONGEST = 5000  # lines of one sentence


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
    rows: list[tuple[int, conllu.Token]] = []
    is_new, last = True, 0
    for number, line in text.lines(path):
        is_comment = line.lstrip().startswith("#")
        if rows and (is_comment or (number > last + 1 and re.match(r"\s*(1\b|0\.)", line))):
            yield _sentence(path, rows, is_new)
            rows, is_new = [], False
        last = number
        if is_comment:
            is_new |= re.match(r"\s*#\s*newdoc\b", line) is not None
            continue
        rows.append((number, _token(line, f"{path}, line {number}")))
        require(len(rows) <= _LONGEST, f"{path}, line {number}: the sentence has over {_LONGEST:,} lines")
    require(rows or not is_new, f"{path} holds no sentence")
    if rows:
        yield _sentence(path, rows, is_new)


def depths(heads: Sequence[int]) -> list[int]:
    """How many arcs lie between each word and the root word. One that never reaches it has the sentence's length."""
    depth_of = {0: -1}
    for word in range(1, len(heads) + 1):
        path = []
        while word not in depth_of:
            depth_of[word] = len(heads)  # which stays, if this path comes round to it
            path.append(word)
            word = heads[word - 1]
        depth_of |= {below: min(depth_of[word] + n, len(heads)) for n, below in enumerate(reversed(path), 1)}
    return [depth_of[word] for word in range(1, len(heads) + 1)]


def _token(line: str, where: str) -> conllu.Token:
    fields = [field.strip() for field in line.strip().split("\t")]
    require(len(fields) == 10, f"{where}: expected 10 fields between tabs, not {len(fields)}")
    try:
        return conllu.parse_token_and_metadata("\t".join(fields))[0]
    except (conllu.exceptions.ParseException, ValueError) as error:
        raise UserError(f"{where}: {error!s:.200}") from None


def _sentence(path: epath.Path, rows: list[tuple[int, conllu.Token]], opens_document: bool) -> Sentence:
    words: list[Word] = []
    lines, written = [], ""
    token, covered = (0, 0), 0  # the last token's span, and its last word
    for number, row in rows:
        where, form, head = f"{path}, line {number}", row["form"], row["head"]
        first, kind, last = row["id"] if isinstance(row["id"], tuple) else (row["id"], None, row["id"])
        if kind == ".":
            continue
        require(first == len(words) + 1, f"{where}: expected word {len(words) + 1}, not '{first}'")
        require(form, f"{where}: the word is empty")
        if len(words) >= covered:
            token, covered = (len(written), len(written) + len(form)), last
            written += form + " " * ((row["misc"] or {}).get("SpaceAfter") != "No")
        if kind == "-":
            continue
        require(head is not None and head >= 0, f"{where}: the head must be a word's number or 0")
        start = max(token[0], words[-1].span[1] if words else 0)
        span = (start, start + len(form)) if written[start : token[1]].startswith(form) else token
        features = {key: value for key, value in (row["feats"] or {}).items() if value}
        words.append(Word(span, row["upos"], features, head, row["deprel"]))
        lines.append(where)

    require(words, f"{path}, line {rows[0][0]}: the sentence has no words")
    heads = [word.head for word in words]
    for number, (where, head) in enumerate(zip(lines, heads, strict=True)):
        require(head <= len(words), f"{where}: the head is {head}, and the sentence has {len(words)} words")
        require(head or heads.index(0) == number, f"{where}: the sentence has a second root")
    for where, depth in zip(lines, depths(heads), strict=True):
        require(depth < len(words), f"{where}: this word's heads run in a cycle, and never reach the root")
    return Sentence(written.rstrip(), words, opens_document)
