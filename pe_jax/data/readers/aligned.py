"""Parallel text: two files whose lines are translations of each other, or records that hold both sides."""

import itertools
import logging
from collections.abc import Iterator
from typing import NamedTuple

from etils import epath

from pe_jax import storage
from pe_jax.data import text
from pe_jax.data.prepared import splits
from pe_jax.data.readers import corpus, rows, split_names
from pe_jax.errors import require

log = logging.getLogger(__name__)

Pair = tuple[epath.Path, epath.Path]


class Parallel(NamedTuple):
    """An aligned pair of files or, with the `languages` to take from each record, any number of files."""

    files: tuple[epath.Path, ...]
    languages: tuple[str, str] | None = None

    def read(self) -> Iterator[tuple[str, str]]:
        if self.languages:
            return _of_records(self.files, self.languages)
        return read((self.files[0], self.files[1]))


def for_training(path: str, source: str, target: str) -> list[Parallel]:
    """The training pairs at `path`, and then any published validation pairs."""
    if not (record_files := _records(path, source)):
        return [Parallel(files(path, source, target))]
    split_of = dict(zip(record_files, split_names.for_training(record_files), strict=True))
    return [
        Parallel(tuple(file for file in record_files if split_of[file] == split), (source, target))
        for split in (splits.TRAIN, splits.VALIDATION)
        if split in split_of.values()
    ]


def for_scoring(path: str, source: str, target: str, split: str = "validation") -> Parallel:
    """The pairs at `path`. Of published splits it is only `split`."""
    if record_files := _records(path, source):
        return Parallel(tuple(split_names.for_scoring(record_files, split)), (source, target))
    return Parallel(files(path, source, target))


def files(prefix: str, source: str, target: str) -> Pair:
    """The files PREFIX.SOURCE and PREFIX.TARGET, compressed or not."""
    stem = storage.path(prefix)
    beside = {path.name.lower(): path for path in storage.children(stem.parent)}

    def one(language: str) -> epath.Path:
        names = (f"{stem.name}.{language}{end}".lower() for end in ("", *text.COMPRESSIONS, ".txt"))
        matches = [beside[name] for name in names if name in beside]
        require(
            matches, f"there is no {prefix}.{language}: name the two files of a pair without their languages"
        )
        return matches[0]

    return one(source), one(target)


def read(pair: Pair) -> Iterator[tuple[str, str]]:
    """The sentences, two by two. Blank lines at a file's end do not count, and a pair with a blank side is left out."""
    first, second = (
        max((n for n, line in enumerate(text.aligned_lines(path), 1) if line), default=0) for path in pair
    )
    require(
        first == second,
        f"{pair[0]} has {first:,} lines and {pair[1]} has {second:,}, so they cannot be aligned",
    )
    kept = 0
    for source, target in itertools.islice(zip(*map(text.aligned_lines, pair), strict=False), first):
        if source and target:
            kept += 1
            yield source, target
    require(kept, f"{pair[0]} and {pair[1]} have no pair of sentences")
    if kept < first:
        log.warning(
            "%d lines of %s are left out, as they or their translations are blank.", first - kept, pair[0]
        )


def _records(path: str, source: str) -> list[epath.Path]:
    """The files of records that a file, folder or glob has, unless it is the prefix of an aligned pair."""
    root = storage.path(path)
    is_glob = any(mark in path for mark in "*?[")
    beside = [] if is_glob and not root.parent.exists() else storage.children(root.parent)
    if any(sibling.name.lower().startswith(f"{root.name}.{source}".lower()) for sibling in beside):
        return []
    return list(filter(rows.has_fields, corpus.files(path))) if is_glob or root.exists() else []


def _of_records(paths: tuple[epath.Path, ...], languages: tuple[str, str]) -> Iterator[tuple[str, str]]:
    """The Hub has the two sides in a field named "translation". They may also be fields of their own."""
    kept = blank = 0
    for where, record in (row for path in paths for row in rows.read(path, ["translation", *languages])):
        if isinstance(record, dict) and "translation" in record and "translation" not in languages:
            record = record["translation"]
        keys = zip(languages, ("task.source", "task.target"), strict=True)
        sides = [record[rows.field(record, [language], where, key)] for language, key in keys]
        require(all(isinstance(x, str | None) for x in sides), f"{where}: both sides must be text")
        source, target = (" ".join((side or "").splitlines()).strip() for side in sides)
        if source and target:
            kept += 1
            yield source, target
        else:
            blank += 1
    require(kept, f"{paths[0]} has no pair of sentences")
    if blank:
        log.warning("%d pairs of %s are left out, as a side is blank.", blank, paths[0])
