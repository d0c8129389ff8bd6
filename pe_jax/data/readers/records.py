"""What the readers share: finding files, splits, and fields whose faults are named by file and line."""

import logging
import re
from collections.abc import Iterator
from typing import Any, NamedTuple, TypeVar

from etils import epath

from pe_jax.data import text
from pe_jax.data.readers import corpus
from pe_jax.errors import require

log = logging.getLogger(__name__)

T = TypeVar("T")

_KINDS = {str: "text", int: "a whole number", list: "a list", dict: "an object"}


class Record(NamedTuple):
    """A JSON value, and where it came from."""

    content: Any
    where: str

    def has(self, key: str) -> bool:
        return isinstance(self.content, dict) and key in self.content

    def get(self, key: str, kind: type[T]) -> T:
        require(self.has(key), f"{self.where}: expected an object with a {key!r} field")
        value = self.content[key]
        if kind is int and re.fullmatch(r"\d{1,9}(\.0*)?", str(value).strip()):
            value = int(float(value))
        require(type(value) is kind, f"{self.where}: {key!r} must be {_KINDS[kind]}, not {value!r:.60}")
        return value

    def words(self, key: str) -> str:
        """A field of text that cannot be blank."""
        require((value := self.get(key, str)).strip(), f"{self.where}: {key!r} is blank")
        return value

    def each(self, key: str) -> list["Record"]:
        """The members of a list that cannot be empty."""
        require(members := self.get(key, list), f"{self.where}: {key!r} is empty")
        return [Record(member, f"{self.where}, {key}[{index}]") for index, member in enumerate(members)]


def files(pattern: str, *suffixes: str) -> list[epath.Path]:
    """The one file that `pattern` names, or those with one of the suffixes in its folder or glob."""
    every, wanted = corpus.files(pattern), " or ".join(suffixes)
    matches = [path for path in every if len(every) == 1 or text.suffix(path) in suffixes]
    require(matches, f"{pattern} holds no {wanted} file")
    kept = set(matches)
    if others := [path.name for path in every if path not in kept]:
        log.info(
            "Reading only the %s files of %s, and not %d more: %.200s",
            wanted,
            pattern,
            len(others),
            ", ".join(others),
        )
    return matches


def json_lines(path: epath.Path) -> list[Record]:
    """See `text.json_records`."""
    records = [Record(content, where) for where, content in text.json_records(path)]
    require(records, f"{path} is empty")
    return records


def lines(path: epath.Path) -> Iterator[tuple[str, str]]:
    return ((f"{path}, line {number}", line) for number, line in text.lines(path))
