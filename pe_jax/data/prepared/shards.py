"""Cuts a corpus into shards, and has the two jobs that read one: fingerprinting it, and tokenising it.

A shard is a span of a large file, a whole file, or a few small ones. The cuts depend on the files alone, and a result
is named by all that it depends on. So any number of workers make the same results, and each is made only once.
"""

import dataclasses
import functools
import itertools
import threading
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from etils import epath

from pe_jax import storage
from pe_jax.data import rules
from pe_jax.data.prepared import content, parts, spool
from pe_jax.data.prepared.workers import Job, Result, Workers
from pe_jax.data.readers import corpus, rows, split_names, tokenised
from pe_jax.data.readers.spans import Span
from pe_jax.data.tokenizers import Tokenizer
from pe_jax.digests import sha256
from pe_jax.errors import UserError, require

FOLDER = "shards"  # in the cache

_LAYOUT = 1  # of a shard's results; it is part of their names
_SMALLEST, _LARGEST = 1 << 22, 1 << 26  # bytes of a span
_SPANS = 32  # of a file, if those sizes allow it
_BATCH = 1 << 19  # characters that are tokenised at once


class File(NamedTuple):
    path: epath.Path
    split: int
    size: int
    stamp: tuple


@dataclasses.dataclass(frozen=True)
class Portable:
    """A tokenizer as it is sent to a worker, which builds it only once."""

    kind: type[Tokenizer]
    content: bytes

    @classmethod
    def of(cls, tokenizer: Tokenizer) -> "Portable":
        _tokenizers.clear()
        _tokenizers[portable := cls(type(tokenizer), tokenizer.content)] = tokenizer
        return portable

    @functools.cached_property
    def digest(self) -> str:
        return sha256(self.content)

    def get(self, _: object = None) -> Tokenizer:
        if self not in _tokenizers:
            _tokenizers[self] = self.kind(self.content)
        return _tokenizers[self]


_tokenizers: dict[Portable, Tokenizer] = {}


@dataclasses.dataclass(frozen=True)
class Shard:
    """Some files of one split, or a span of one. `tokenizer` made any ids that they hold."""

    files: tuple[File, ...]
    span: Span | None
    field: str
    tokenizer: Portable | None

    def documents(self, one_split: split_names.OneSplit | None = None) -> Iterator[corpus.Document]:
        tokenizer = self.tokenizer.get if self.tokenizer else corpus.no_tokenizer
        if self.span is None:
            return corpus.documents([file.path for file in self.files], self.field, tokenizer)
        return corpus.of_span(self.files[0].path, self.span, self.field, tokenizer, one_split)

    def file_of(self, document: int) -> epath.Path:
        """The file that has one of its documents."""
        for file in self.files[:-1]:
            document -= sum(1 for _ in dataclasses.replace(self, files=(file,)).documents())
            if document < 0:
                return file.path
        return self.files[-1].path

    def name(self, *job: object) -> str:
        """For the result of a job on this shard."""
        stamps, tokenizer = [file.stamp for file in self.files], self.tokenizer and self.tokenizer.digest
        return sha256(repr((_LAYOUT, rules.version(), stamps, self.span, self.field, tokenizer, job)), 32)

    def require_unchanged(self) -> None:
        for file in self.files:
            is_same = _stamp(file.path) == file.stamp
            require(is_same, f"{file.path} changed while it was being prepared: run again")


class Scanned(NamedTuple):
    """A shard, and what its fingerprinting found."""

    shard: Shard
    fingerprints: spool.Shard
    pieces: np.ndarray  # how many each document has
    lengths: np.ndarray  # of each piece, in characters or ids
    starts: np.ndarray  # of each document of a flat file of ids, in that file

    def document_lengths(self) -> np.ndarray:
        return np.diff(np.append(0, np.cumsum(self.lengths))[np.append(0, np.cumsum(self.pieces))])

    def lengths_of(self, document: int) -> tuple[int, np.ndarray]:
        """The number of a document's first piece, and the lengths of its pieces."""
        first = int(self.pieces[:document].sum())
        return first, self.lengths[first : first + self.pieces[document]]


class Cut(NamedTuple):
    """Where a document is parted in two: after so many characters or ids of a piece of its shard."""

    piece: int
    place: int


def listed(files: Sequence[tuple[epath.Path, int]]) -> list[File]:
    """Each file and its split, as the file is now."""

    def describe(path: epath.Path) -> tuple[int, tuple]:
        return path.stat().length, _stamp(path)

    described = storage.at_once(describe, [path for path, _ in files])
    return [File(*file, *description) for file, description in zip(files, described, strict=True)]


def scan(files: Sequence[File], field: str, tokenizer: Portable | None, workers: Workers) -> list[Scanned]:
    """Fingerprints the corpus, and so finds its documents."""
    groups = [Shard(group, None, field, tokenizer) for group in _groups(files)]

    def scan_all(cut_groups: list[list[Shard]]) -> list[list[tuple[Shard, Result]]]:
        jobs = [_scan_job(shard, workers.folder) for group in cut_groups for shard in group]
        results = iter(workers.keep("Fingerprinting", jobs))
        return [[(shard, next(results)) for shard in group] for group in cut_groups]

    paths = [group.files[0].path for group in groups]
    by_path = dict(zip(paths, groups, strict=True))
    spans = storage.at_once(lambda path: _spans(by_path[path].files[0]), paths)
    cut_groups = [
        [dataclasses.replace(group, span=span) for span in of_group] or [group]
        for group, of_group in zip(groups, spans, strict=True)
    ]
    scanned = scan_all(cut_groups)
    # A span cannot tell which line is at fault, or in what code page a file is. Its file is then read from the start.
    if failed := [n for n, group in enumerate(scanned) if not _are_sound([result for _, result in group])]:
        workers.map("Looking for a fault", [functools.partial(_read_through, groups[n]) for n in failed])
        for number, whole in zip(failed, scan_all([[groups[n]] for n in failed]), strict=True):
            scanned[number] = whole
    return [
        Scanned(shard, spool.Shard.of(workers.folder, result), *map(result.__getitem__, Scanned._fields[2:]))
        for group in scanned
        for shard, result in group
    ]


def scan_in_two(shard: Shard, document: int, edge: int, workers: Workers) -> spool.Shard:
    """The fingerprints of a shard's document as two documents: before its `edge`, and after."""
    name = shard.name("scan in two", document, edge)
    job = functools.partial(_scan_in_two, shard, document, edge, workers.folder, name)
    return spool.Shard.of(workers.folder, workers.keep("Fingerprinting", [(name, job)])[0])


def in_two(shard: Shard, document: int, edge: int) -> Iterator[corpus.Document]:
    """A shard's document as two: its first `edge` characters or ids, and the rest."""

    def pieces() -> Iterator[tuple[int, corpus.Piece]]:  # each after the characters, or ids, that precede it
        start = 0
        for piece in next(itertools.islice(shard.documents(), document, None)):
            yield start, piece
            start += len(piece)

    # A piece is sliced only if it must be, since a slice would lose a sentence's tree.
    yield (x if start + len(x) <= edge else x[: edge - start] for start, x in pieces() if start < edge)
    yield (x if start >= edge else x[edge - start :] for start, x in pieces() if start + len(x) > edge)


def tokenise(
    scanned: Sequence[Scanned], cuts: dict[int, Cut], tokenizer: Tokenizer, dtype: np.dtype, workers: Workers
) -> tuple[parts.Files, np.ndarray]:
    """The tokens of every document, each after a separator, and the place at which each document starts or ends.

    `cuts` has, by the number of its shard, any place at which a document is to be made into two.
    """
    portable, jobs = Portable.of(tokenizer), list[tuple[str, Job]]()
    for number, (shard, _, _, lengths, _) in enumerate(scanned):
        for pieces in _chunks(shard, lengths):
            cut = cuts[number] if number in cuts and cuts[number].piece in pieces else None
            name = shard.name("tokenise", portable.digest, pieces, cut)
            jobs.append(
                (
                    name,
                    functools.partial(_tokenise, shard, pieces, cut, portable, dtype, workers.folder, name),
                )
            )
    try:
        results = workers.keep("Tokenising", jobs)
    finally:
        vars(_cursor).clear()
    tokens = parts.Files(workers.folder, list(map(parts.Part.of, results)), dtype)
    before = np.cumsum([0, *(part.length for part in tokens.parts)])
    starts = [result["starts"] + offset for result, offset in zip(results, before, strict=False)]
    return tokens, np.concatenate([*starts, before[-1:]])


def _stamp(path: epath.Path) -> tuple:
    return tuple(map(storage.stamp, [path, *tokenised.indexes([path])]))


def _groups(files: Sequence[File]) -> Iterator[tuple[File, ...]]:
    """Small files are joined. Whether one ends its group depends on itself alone, so a new file changes one group."""

    def is_alone(file: File) -> bool:
        return file.size >= _SMALLEST // 4 or tokenised.is_flat(file.path)

    group: list[File] = []
    for file in files:
        if group and (is_alone(file) or file.split != group[0].split):
            yield tuple(group)
            group = []
        group.append(file)
        if is_alone(file) or int(sha256(ascii(file.path.name), 8), 16) / 16**8 < file.size / _SMALLEST:
            yield tuple(group)
            group = []
    if group:
        yield tuple(group)


def _span_size(file: File) -> int:
    return min(max(file.size // _SPANS, _SMALLEST), _LARGEST)


def _spans(file: File) -> list[Span]:
    """Or none, if the file is read whole."""
    count = file.size // _span_size(file)
    if count < 2 or not corpus.has_spans(file.path):
        return []
    edges = [file.size * number // count for number in range(count + 1)]
    return [Span(start, stop, file.size) for start, stop in itertools.pairwise(edges)]


def _chunks(shard: Shard, lengths: np.ndarray) -> list[range]:
    """The pieces of each job that tokenises a shard. Only one that could not be cut into spans needs several."""
    ends = np.cumsum(lengths)
    total = int(lengths.sum())
    count = max(total // (2 * _span_size(shard.files[0])), 1)
    edges = np.unique([0, *ends.searchsorted(np.arange(1, count) * total // count), len(lengths)])
    return list(itertools.starmap(range, itertools.pairwise(edges.tolist())))


def _scan_job(shard: Shard, folder: epath.Path) -> tuple[str, Job]:
    name = shard.name("scan")
    return name, functools.partial(_scan, shard, folder, name)


def _scan(shard: Shard, folder: epath.Path, name: str) -> Result:
    pieces, lengths, starts = list[int](), list[int](), list[int]()

    def measured(document: corpus.Document) -> Iterator[corpus.Piece]:
        pieces.append(0)
        for piece in document:
            if not pieces[-1] and isinstance(piece, tokenised.Ids) and piece.file:
                starts.append(piece.start)
            pieces[-1] += 1
            lengths.append(len(piece))
            yield piece

    one_split = split_names.OneSplit()
    try:
        result = spool.write(folder, name, content.scan_pieces(map(measured, shard.documents(one_split))))
    except UserError:
        shard.require_unchanged()
        if shard.span is None or not rows.has_fields(shard.files[0].path):
            raise
        return {"failed": np.array(True)}
    shard.require_unchanged()
    counts = {"pieces": pieces, "lengths": lengths, "starts": starts, "split": one_split.split}
    return result | {key: np.array(values, np.int64) for key, values in counts.items()}


def _are_sound(results: Sequence[Result]) -> bool:
    """Whether every span of a file was read, and their rows do not name different splits."""
    if any("failed" in result for result in results):
        return False
    return len({int(result["split"]) for result in results} - {split_names.NOWHERE}) < 2


def _read_through(shard: Shard) -> Result:
    for _ in shard.documents():
        pass
    return {}


def _scan_in_two(shard: Shard, document: int, edge: int, folder: epath.Path, name: str) -> Result:
    result = spool.write(folder, name, content.scan_pieces(in_two(shard, document, edge)))
    shard.require_unchanged()
    return result


_cursor = threading.local()  # the shard that this worker last tokenised, and how far it has read


def _pieces(shard: Shard, wanted: range) -> Iterator[tuple[int, bool, corpus.Piece]]:
    """Each after its number, and whether it opens a document. It reads on from the last call's, if it can."""
    name = shard.name()
    if getattr(_cursor, "name", None) != name or _cursor.place > wanted.start:
        pieces = ((n == 0, piece) for document in shard.documents() for n, piece in enumerate(document))
        _cursor.name, _cursor.place, _cursor.pieces = name, 0, pieces
    skipped, _cursor.place = wanted.start - _cursor.place, wanted.stop
    for number, (opens, piece) in zip(wanted, itertools.islice(_cursor.pieces, skipped, None), strict=False):
        yield number, opens, piece


def _tokenise(
    shard: Shard,
    wanted: range,
    cut: Cut | None,
    portable: Portable,
    dtype: np.dtype,
    folder: epath.Path,
    name: str,
) -> Result:
    tokenizer, starts = portable.get(), list[int]()
    separator = np.array([tokenizer.separator])

    def pieces() -> Iterator[tuple[bool, corpus.Piece]]:
        for number, opens, piece in _pieces(shard, wanted):
            if cut is not None and number == cut.piece:
                if cut.place:
                    yield opens, piece[: cut.place]
                opens, piece = True, piece[cut.place :]
            yield opens, piece

    def arrays() -> Iterator[np.ndarray]:
        length = 0
        for batch in parts.batches(pieces(), _BATCH, lambda pair: len(pair[1])):
            encoded = iter(tokenizer.encode_batch([piece for _, piece in batch if isinstance(piece, str)]))
            tokens = []
            for opens, piece in batch:
                if opens:
                    starts.append(length)
                    tokens.append(separator)
                tokens.append(next(encoded) if isinstance(piece, str) else piece.tokens)
                length += opens + len(tokens[-1])
            yield np.concatenate(tokens, dtype=dtype, casting="unsafe")

    part = parts.write(folder, name, arrays())
    shard.require_unchanged()
    return part.as_result() | {"starts": np.array(starts, np.int64)}
