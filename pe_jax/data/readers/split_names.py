"""Which split a file is in, by what people call it or its folders."""

import logging
import os
import re
from collections.abc import Sequence
from typing import Any

from etils import epath

from pe_jax.data import rules, text
from pe_jax.data.prepared.splits import NAMES, NOWHERE, TEST, TRAIN, VALIDATION
from pe_jax.errors import UserError, require

log = logging.getLogger(__name__)

FIELD = "split"  # in which a row may name its split

_WORDS_OF_RULES_2 = "train|training", "validation|valid|val|dev|devel|development", "test|testing"
_WORDS = (
    "train|training|trainval|trn",
    "validation|validate|validating|valid|val|vld|dev|devel|development|eval|evaluation|h[eo]ld[-_ ]?out",
    "test|testing|tst|test[ab]|devtest",
)
_ENDINGS = "sets?|data|dataset|split|images?|files?|texts?|corpus"  # as in testset
_VAGUE = re.compile(r"(?i)eval|h[eo]ld")  # these are the test where another name is the validation split
_CAMEL_CASE = re.compile(r"(?<=[a-z])(?=[A-Z])")
_NUMBERING = re.compile(r"(?i)\d+|(?<![a-z])(of|part|shard|chunk|split|data|set)(?![a-z])|[\W_]")
_DATA = re.compile(  # suffixes
    r"|\.(txt|raw|tokens|text|(nd)?jsonl?|parquet|arrow|feather|bin|npy|conllu?|midi?|fa|fasta|fna|fas|[ct]sv)"
)


def said_by(name: str) -> tuple[int, str]:
    """The split that a name says, or NOWHERE, and the rest of the name less any numbering.

    >>> said_by("wiki.valid"), said_by("heldOut-00001-of-00004"), said_by("contest")
    ((1, 'wiki'), (1, ''), (-1, 'contest'))
    """
    word = _word()
    if rules.version() == rules.LATEST:
        name = _CAMEL_CASE.sub("_", name)
    groups = {match.lastindex or 0 for match in word.finditer(name)}
    if len(groups) != 1:
        return NOWHERE, name
    return groups.pop() - 1, _NUMBERING.sub("", word.sub("", name))


def named(name: str) -> int:
    """The split of which this is the whole name, such as "Val" or "test_set", or else NOWHERE."""
    split, rest = said_by(name)
    return NOWHERE if rest else split


def told_apart(places: Sequence[int], names: Sequence[str]) -> list[int]:
    """The splits that these names say. Beside a plain name for validation, such as "dev", "eval" is the test."""
    is_vague = [
        place == VALIDATION and bool(_VAGUE.search(x)) for place, x in zip(places, names, strict=True)
    ]
    has_plain = any(place == VALIDATION and not vague for place, vague in zip(places, is_vague, strict=True))
    return [TEST if vague and has_plain else place for place, vague in zip(places, is_vague, strict=True)]


def published(files: Sequence[epath.Path]) -> list[int] | None:
    """The split of each file, if the names of the files or of their folders say so.

    A word such as "test" does not by itself make a split: a book may have it in its title. It does if every file has
    such a word, if it is the whole name of a file of data or of its top folder, or if "train" has a name like it.
    """
    if rules.version() == 1:
        return None
    is_latest = rules.version() == rules.LATEST
    depth = len(os.path.commonprefix([file.parent.parts for file in files]))  # noqa: RUF071
    said, rests, names = zip(*(_said_by_path(file.parts[depth:]) for file in files), strict=True)
    places = told_apart(said, names) if is_latest else list(said)
    if len(set(places)) == 1:
        return None
    like_training = {"", *(rest for place, rest in zip(places, rests, strict=True) if place == TRAIN)}
    if NOWHERE in places:
        places = [
            place if rest in like_training and _is_data(file) else NOWHERE
            for file, place, rest in zip(files, places, rests, strict=True)
        ]
    has_held_out = max(places) > TRAIN
    if TRAIN in places and NOWHERE in places:
        unplaced = [file for file, place in zip(files, places, strict=True) if place == NOWHERE]
        training = places.index(TRAIN)
        if has_held_out:
            raise _in_no_split(files[training], unplaced)
        if is_latest and (siblings := [x for x in unplaced if _is_sibling(x, depth, rests[training])]):
            raise _in_no_split(files[training], siblings)
    return [max(place, TRAIN) for place in places] if has_held_out else None


def for_training(files: Sequence[epath.Path]) -> list[int]:
    """The split of each file of a corpus to train on."""
    places = published(files) or [TRAIN] * len(files)
    require(
        TRAIN in places,
        f"{files[0]} and the files beside it are published validation and test splits, with no training split: "
        "to train on one of them, name it alone",
    )
    return places


def for_scoring(files: Sequence[epath.Path], split: str = "validation") -> list[epath.Path]:
    """The files to score: all, or where they have a published training split, those of `split` or else the other."""
    places = published(files)
    if places is None or TRAIN not in places:
        return list(files)
    wanted = NAMES.index(split) if NAMES.index(split) in places else max(places)
    log.info("Of the published splits beside %s, only the %s split is read.", files[0], NAMES[wanted])
    return [file for file, place in zip(files, places, strict=True) if place == wanted]


class OneSplit:
    """Refuses a file whose rows say that they are of different splits, since a file is read as one."""

    def __init__(self) -> None:
        self._first: str | None = None

    @property
    def split(self) -> int:
        """The one that the rows so far have named, if any has."""
        return NOWHERE if self._first is None else named(self._first)

    def check(self, row: Any, where: str) -> None:
        name = row.get(FIELD) if isinstance(row, dict) else None
        if not isinstance(name, str) or name == self._first or rules.version() < rules.LATEST:
            return
        if named(name) == NOWHERE:
            return
        self._first = self._first or name
        require(
            named(name) == named(self._first),
            f"{where}: its {FIELD!r} is {name!r}, and an earlier row's is {self._first!r}. "
            "Save each split in a file of its own name",
        )


def _word() -> re.Pattern:
    words, endings = (_WORDS, _ENDINGS) if rules.version() == rules.LATEST else (_WORDS_OF_RULES_2, "set")
    choices = "|".join(f"({synonyms})" for synonyms in words)
    return re.compile(f"(?i)(?<![a-z])(?:{choices})(?:{endings})?(?![a-z])")


def _is_data(file: epath.Path) -> bool:
    """As source code is not. A suffix may also be a split, or a shard's number."""
    suffix = text.suffix(file)
    return bool(_DATA.fullmatch(suffix) or _word().fullmatch(suffix[1:]) or not _NUMBERING.sub("", suffix))


def _is_sibling(file: epath.Path, depth: int, rest: str) -> bool:
    """Whether a file is named as another split would be, beside training data whose name has this rest."""
    return _is_data(file) and _NUMBERING.sub("", "/".join(file.parts[depth:])).startswith(rest)


def _in_no_split(training: epath.Path, others: Sequence[epath.Path]) -> UserError:
    more = f", nor are {len(others) - 1:,} more" * (len(others) > 1)
    return UserError(
        f"{training} is in a published training split, but {others[0]} is in none{more}: "
        'put "train", "validation" or "test" in its name, move it, or name the files with a glob'
    )


def _said_by_path(parts: Sequence[str]) -> tuple[int, str, str]:
    """The split that the outermost part of a path says, the rest of the path up to there, and that part."""
    *folders, last = parts
    stem, suffix = text.stem(epath.Path(last)), text.suffix(epath.Path(last))
    for depth, part in enumerate([*folders, stem if _DATA.fullmatch(suffix) else stem + suffix]):
        split, rest = said_by(part)
        if split != NOWHERE:
            return split, _NUMBERING.sub("", "/".join(folders[:depth])) + rest, part
    return NOWHERE, last, last
