"""Fingerprints, by which every task knows a document from its content, whatever its file and its layout.

A document has a hash of its whole content, and the hashes of one in 32 of its passages. Whether a passage is among
those depends on its hash alone, so two documents that share it both have it, wherever it starts in each.
"""

import dataclasses
import hashlib
import itertools
import string
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from etils import epath
from jaxtyping import Bool, Float, UInt64

from pe_jax.errors import require

COPY = 0.75  # a document repeats others that have this share of its passages
SEEN = 0.2  # a document is not held out if training has this share of them

# What a hash stands for. A name, such as the hash of the whole, is enough to know a document by. A phrase is the
# name of another document, that lies within this one.
NAME, PASSAGE, PHRASE = range(3)

ENTRY = np.dtype([("hash", "<u8"), ("document", "<u4"), ("kind", "u1")])
_OPAQUE = np.dtype((np.void, ENTRY.itemsize))
CEILING = 2**64 // 32  # a passage is fingerprinted if its hash is under this
SUMMARY = 1 << 22  # the most passages in a summary

_FEWEST = 8  # a document counts as having so many passages or more, so that one in common proves nothing
_AT_ONCE = 1 << 15  # symbols, or documents
# Stored fingerprints depend on this seed.
_FACTORS = np.frombuffer(hashlib.shake_128(b"prints").digest(80), "<u8") | np.uint64(1)
_WHITE_SPACE = string.whitespace.encode()
_TYPED = {"\u2018": "'", "\u2019": "'", "\u201c": '"', "\u201d": '"', "\u2013": "-", "\u2014": "--"}

Mask = Bool[np.ndarray, "documents"]
Hashes = UInt64[np.ndarray, "hashes"]


class Batch(NamedTuple):
    """The next fingerprints of a stream of documents, and the sizes of the documents that have ended."""

    entries: np.ndarray
    sizes: list[int]


@dataclasses.dataclass(frozen=True)
class Fingerprints:
    """The fingerprints of `count` documents, sorted by hash.

    Those of a large training split do not fit in memory. `entries` is then a summary, which has only the passages
    under a lower `ceiling`, and `stored` streams all the hashes from a disk.
    """

    entries: np.ndarray
    count: int
    ceiling: int = CEILING
    stored: Callable[[], Iterator[Hashes]] | None = None

    @classmethod
    def joined(cls, parts: Sequence["Fingerprints"]) -> "Fingerprints":
        """The documents of each part in turn."""
        ceiling = min((part.ceiling for part in parts), default=CEILING)
        starts = np.cumsum([0, *map(len, parts)]).tolist()
        entries = [under(part.entries, ceiling) for part in parts]
        for part_entries, start in zip(entries, starts, strict=False):
            part_entries["document"] += start

        def stored() -> Iterator[Hashes]:
            return itertools.chain.from_iterable(part.hashes() for part in parts)

        can_stream = ceiling < CEILING and all(part.is_complete for part in parts)
        return cls(in_order(entries), starts[-1], ceiling, stored if can_stream else None)

    @classmethod
    def read(cls, path: epath.Path) -> "Fingerprints":
        return cls.from_bytes(path.read_bytes(), path)

    @classmethod
    def from_bytes(cls, content: bytes, path: epath.Path) -> "Fingerprints":
        require(len(content) >= 16 and (len(content) - 16) % ENTRY.itemsize == 0, f"{path} is cut short")
        count, ceiling = np.frombuffer(content, "<u8", 2).tolist()
        return cls(np.frombuffer(content, ENTRY, offset=16), count, ceiling)

    def __bytes__(self) -> bytes:
        return np.array([self.count, self.ceiling], "<u8").tobytes() + self.entries.tobytes()

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, chosen: Mask) -> "Fingerprints":
        entries = self.entries.compress(chosen[self.entries["document"]])
        entries["document"] = (np.cumsum(chosen) - 1)[entries["document"]]
        return Fingerprints(entries, int(chosen.sum()), self.ceiling)

    @property
    def is_summary(self) -> bool:
        return self.ceiling < CEILING

    @property
    def is_complete(self) -> bool:
        """Whether `hashes` has every fingerprint."""
        return not self.is_summary or self.stored is not None

    @property
    def shortest(self) -> int:
        """The symbols that a document needs, for `entries` to have enough of its passages to know it by."""
        return _FEWEST * 2**64 // self.ceiling

    def hashes(self) -> Iterator[Hashes]:
        """Every hash that is at hand, a block at a time."""
        return self.stored() if self.stored else iter([self.entries["hash"]])

    def adding(self, kind: int, hashes: Iterable[tuple[int, int]]) -> "Fingerprints":
        """With more hashes, each given after the number of its document."""
        more = np.fromiter(((value, document, kind) for document, value in hashes), ENTRY)
        return dataclasses.replace(self, entries=in_order([self.entries, more]))

    def within(self, others: "Fingerprints", share: float = COPY) -> Mask:
        """Which of these documents have `share` of themselves, or more, in the others."""
        index = Index(self.entries if others.is_complete else under(self.entries, others.ceiling), self.count)
        for block in others.hashes():
            index.mark(block)
        return index.seen(share)

    def holding(self, others: "Fingerprints", share: float = COPY) -> Mask:
        """Which of these documents is the first to hold `share` of one of the others."""
        places, is_found = _find(others.entries["hash"], np.ascontiguousarray(self.entries["hash"]))
        holders = self.entries["document"][places[is_found]]
        held = others.entries["document"][is_found].astype(np.int64)
        pairs, pair_of = np.unique(held * self.count + holders, return_inverse=True)
        shares = np.bincount(pair_of, _weights(others.entries)[is_found])
        return np.isin(np.arange(self.count), pairs[reaches(shares, share)] % (self.count or 1))

    def originals(self, sizes: np.ndarray, share: float = COPY) -> Mask:
        """Which documents do not repeat longer ones, or earlier ones of their own size."""
        ranks = np.argsort(np.argsort(-sizes, kind="stable"))[self.entries["document"]]
        starts, places = _runs(self.entries["hash"])
        is_later = ranks > np.minimum.reduceat(ranks, starts)[places]
        return ~reaches(_shares(self.entries, is_later, self.count), share)

    def distinct(self) -> Mask:
        """Which documents could be held out from all the others."""
        _, places, holders = np.unique(self.entries["hash"], return_inverse=True, return_counts=True)
        return ~reaches(_shares(self.entries, holders[places] > 1, self.count), SEEN)


class Index:
    """The fingerprints of held-out documents, past which any amount of training data can be streamed."""

    def __init__(self, entries: np.ndarray, count: int) -> None:
        self._entries, self._count = entries, count
        starts, self._places = _runs(entries["hash"])
        self.hashes = entries["hash"][starts]
        self._is_marked = np.zeros(len(self.hashes), bool)

    def mark(self, hashes: Hashes) -> None:
        """Notes that training has these hashes."""
        places, is_found = _find(hashes, self.hashes)
        self._is_marked[places[is_found]] = True

    def seen(self, share: float = SEEN) -> Mask:
        """Which documents have `share` of themselves marked, or more."""
        return reaches(_shares(self._entries, self._is_marked[self._places], self._count), share)


def scan(documents: Iterable[Iterable[bytes]], width: int, mirror: bytes | None = None) -> Iterator[Batch]:
    """Fingerprints documents that come in pieces, in bounded memory. A symbol is a byte.

    Args:
        documents: Each is its pieces.
        width: The symbols in a passage: a power of two, or 0 to know documents only as wholes.
        mirror: For DNA, the table of complements. A passage is then the same as its reverse complement.
    """
    scanner = _Scanner(width, mirror)
    for document in documents:
        whole, size = hashlib.blake2b(digest_size=8), 0
        for piece in document:
            whole.update(piece)
            size += len(piece)
            for start in range(0, len(piece) if width else 0, _AT_ONCE):
                scanner.add(piece[start : start + _AT_ONCE])
                if scanner.waiting >= _AT_ONCE:
                    yield scanner.flush()
        scanner.end_document(whole.digest(), size)
        if len(scanner.sizes) >= _AT_ONCE:
            yield scanner.flush()
    yield scanner.flush()


def collect(batches: Iterable[Batch], *, summary: bool = False) -> tuple[Fingerprints, np.ndarray]:
    """The fingerprints of a scan, or a summary of them, and the sizes of its documents."""
    parts, sizes, passages, ceiling = [], [], 0, CEILING
    for batch in batches:
        parts.append(under(batch.entries, ceiling))
        sizes += batch.sizes
        passages += int((parts[-1]["kind"] == PASSAGE).sum())
        while summary and passages > SUMMARY:
            ceiling //= 2
            parts = [under(np.concatenate(parts), ceiling)]
            passages = int((parts[0]["kind"] == PASSAGE).sum())
    return Fingerprints(in_order(parts), len(sizes), ceiling), np.array(sizes, np.int64)


def of(documents: Iterable[Iterable[bytes]], width: int) -> tuple[Fingerprints, np.ndarray]:
    """The fingerprints of documents, in memory, and their sizes. See `scan`."""
    return collect(scan(documents, width))


def name(content: bytes) -> int:
    """The hash that `scan` gives a document with this content."""
    return int.from_bytes(hashlib.blake2b(content, digest_size=8).digest(), "little")


def letters(text: str) -> bytes:
    """What counts in a text: not its white space or its case, nor how its accents, quotes and dashes are typed."""
    if not text.isascii():
        text = _as_typed(text)  # which leaves most English in ASCII
    if not text.isascii():
        text = _as_typed(unicodedata.normalize("NFKC", text))
    return text.lower().encode().translate(None, _WHITE_SPACE)


def in_order(parts: Sequence[np.ndarray]) -> np.ndarray:
    """Each entry once, by hash and then by document."""
    # NumPy would copy the fields one by one, and `lexsort` is several times slower than one sort by hash.
    entries = np.concatenate([np.empty(0, _OPAQUE), *(part.view(_OPAQUE) for part in parts)]).view(ENTRY)
    order = np.argsort(np.ascontiguousarray(entries["hash"]))
    hashes = entries["hash"][order]
    is_repeat = np.append(False, hashes[1:] == hashes[:-1])[: len(hashes)]
    if is_repeat.any():
        tied = np.flatnonzero(is_repeat | np.roll(is_repeat, -1))
        documents = entries["document"][order[tied]]
        by_document = np.lexsort([order[tied], documents, hashes[tied]])
        order[tied], documents = order[tied][by_document], documents[by_document]
        is_repeat[tied[1:]] &= documents[1:] == documents[:-1]
    return entries.take(order[~is_repeat])


def under(entries: np.ndarray, ceiling: int) -> np.ndarray:
    """A copy of the entries, without the passages whose hashes reach the ceiling."""
    return entries.compress((entries["kind"] != PASSAGE) | (entries["hash"] < ceiling))


def weights(entries: np.ndarray, passages: np.ndarray) -> Float[np.ndarray, "entries"]:
    """The share of its document that each entry stands for, given how many passages each document has."""
    passage_weights = 1 / np.maximum(passages[entries["document"]], _FEWEST)
    return np.where(entries["kind"] == PASSAGE, passage_weights, entries["kind"] == NAME)


def is_among(hashes: Hashes, known: Hashes) -> Bool[np.ndarray, "hashes"]:
    """Whether each hash is one of the sorted `known` ones."""
    return _find(hashes, known)[1]


def reaches(shares: np.ndarray, share: float) -> Mask:
    """`shares >= share`, allowing for the rounding of a sum."""
    return shares > share - 1e-9


class _Scanner:
    """Hashes the passages of many short documents at once, and those of a long one a little at a time."""

    def __init__(self, width: int, mirror: bytes | None) -> None:
        self._width, self._mirror = width, mirror
        self._document = 0  # the number of the one that is being read
        self._symbols = bytearray()  # that wait to be hashed
        self._runs: list[tuple[int, int]] = []  # of those symbols: a document, and how many are its
        self._names = bytearray()  # of the documents that have ended since the last flush
        self.sizes: list[int] = []  # of the same

    @property
    def waiting(self) -> int:
        return len(self._symbols)

    def add(self, symbols: bytes) -> None:
        self._symbols += symbols
        self._runs.append((self._document, len(symbols)))

    def end_document(self, digest: bytes, size: int) -> None:
        self._names += digest
        self.sizes.append(size)
        self._document += 1

    def flush(self) -> Batch:
        ended = np.arange(self._document - len(self.sizes), self._document)
        names = _entries(np.frombuffer(self._names, "<u8"), ended, NAME)
        batch = Batch(np.concatenate([self._passages(), names]), self.sizes)
        self._names, self.sizes = bytearray(), []
        return batch

    def _passages(self) -> np.ndarray:
        symbols, reach = bytes(self._symbols), self._width - 1
        if not 0 <= reach < len(symbols):
            return np.empty(0, ENTRY)
        hashes = _hashes(symbols, self._width)
        if self._mirror:
            hashes += _hashes(symbols.translate(self._mirror)[::-1], self._width)[::-1]
        documents, counts = np.array(self._runs).T
        ends, kept = np.cumsum(counts), np.flatnonzero(hashes < CEILING)
        owners = documents[ends.searchsorted(kept, "right")]
        is_whole = owners == documents[ends.searchsorted(kept + reach, "right")]
        self._symbols = self._symbols[-reach:]  # the start of passages that are yet to end
        left = np.minimum(counts, ends - (len(symbols) - reach))
        self._runs = list(zip(documents[left > 0].tolist(), left[left > 0].tolist(), strict=True))
        return in_order([_entries(hashes[kept[is_whole]], owners[is_whole], PASSAGE)])


def _hashes(symbols: bytes, width: int) -> Hashes:
    """Of each run of `width` symbols, from those of its two halves. Two arrays take turns, to stay in the cache."""
    hashes = np.frombuffer(symbols, np.uint8).astype(np.uint64)
    hashes += _FACTORS[-1]
    spare = np.empty_like(hashes)
    for level in range(width.bit_length() - 1):
        half = 1 << level
        doubled = np.multiply(hashes[:-half], _FACTORS[level], out=spare[: len(hashes) - half])
        doubled += hashes[half:]
        hashes, spare = doubled, hashes
    hashes ^= np.right_shift(hashes, 32, out=spare[: len(hashes)])
    hashes *= _FACTORS[-2]
    return hashes


def _as_typed(text: str) -> str:
    for typeset, typed in _TYPED.items():
        text = text.replace(typeset, typed)
    return text


def _runs(hashes: Hashes) -> tuple[np.ndarray, np.ndarray]:
    """Of sorted hashes: where each run of equal ones starts, and which run each hash is in."""
    is_first = np.append(True, hashes[1:] != hashes[:-1])[: len(hashes)]
    return np.flatnonzero(is_first), np.cumsum(is_first) - 1


def _entries(hashes: np.ndarray, documents: np.ndarray, kind: int) -> np.ndarray:
    entries = np.empty(len(hashes), ENTRY)
    entries["hash"], entries["document"], entries["kind"] = hashes, documents, kind
    return entries


def _find(hashes: Hashes, known: Hashes) -> tuple[np.ndarray, Bool[np.ndarray, "hashes"]]:
    """Where each hash first is among the sorted `known` ones, and whether it is there at all."""
    places = np.searchsorted(known, hashes)
    return places, known.take(places, mode="clip") == hashes if len(known) else np.zeros(len(hashes), bool)


def _weights(entries: np.ndarray) -> Float[np.ndarray, "entries"]:
    return weights(entries, np.bincount(entries["document"], entries["kind"] == PASSAGE))


def _shares(entries: np.ndarray, chosen: np.ndarray, count: int) -> Float[np.ndarray, "documents"]:
    """How much of each document the chosen entries stand for."""
    return np.bincount(entries["document"], _weights(entries) * chosen, count)
