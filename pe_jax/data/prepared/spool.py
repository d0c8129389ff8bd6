"""The fingerprints of a corpus of any size, kept on disk while it is prepared, and the pass that finds its copies.

Both steps are maps over the corpus's files. `Spool.add` makes a file's `Shard` from that file alone. `compare` reads
one shard and the index of the held-out documents, and what it gives does not depend on the other shards.
"""

import dataclasses
import os
import tempfile
import weakref
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np

from pe_jax import storage
from pe_jax.data.prepared import fingerprints
from pe_jax.data.prepared.fingerprints import ENTRY, PASSAGE, Batch, Fingerprints, Hashes, Index, Mask

_BLOCK = 1 << 18  # entries that are sorted, written and read at once


@dataclasses.dataclass(frozen=True)
class Shard:
    """The fingerprints of one file, whose documents are numbered from 0."""

    descriptor: int  # of the spool's file
    spans: list[tuple[int, int]]  # where each block starts there, and its size in bytes
    sizes: np.ndarray  # of each document
    passages: np.ndarray  # how many fingerprints of passages each document has

    def blocks(self, chosen: Mask) -> Iterator[np.ndarray]:
        """The entries of the chosen documents."""
        for start, size in self.spans if chosen.any() else ():
            entries = np.frombuffer(os.pread(self.descriptor, size, start), ENTRY)
            yield entries[chosen[entries["document"]]]


class Spool:
    """A corpus's shards, with their documents numbered end to end. Its file has no name, so a kill leaves nothing."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._shards = folder, list[Shard]()
        with storage.writing(folder):
            folder.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryFile(dir=folder) as file:
                self._descriptor = os.dup(file.fileno())
        weakref.finalize(self, os.close, self._descriptor)

    @property
    def sizes(self) -> np.ndarray:
        return np.concatenate([shard.sizes for shard in self._shards])

    def add(self, batches: Iterable[Batch]) -> int:
        """Adds the scan of one file, and returns how many documents it has."""
        spans, sizes, counts = [], [], []
        for entries, ended in _blocks(batches):
            spans.append(self._append(entries))
            sizes.append(np.array(ended, np.int64))
            counts.append(np.unique(entries["document"][entries["kind"] == PASSAGE], return_counts=True))
        passages = np.zeros(sum(map(len, sizes)), np.int64)
        for documents, count in counts:
            passages[documents] += count
        self._shards.append(Shard(self._descriptor, spans, np.concatenate(sizes), passages))
        return len(passages)

    def gather(self, chosen: Mask, ceiling: int = fingerprints.CEILING) -> Fingerprints:
        """The fingerprints of the chosen documents, in memory."""
        parts, numbers = [], np.cumsum(chosen) - 1
        for shard, documents in self._numbered():
            for block in shard.blocks(chosen[documents]):
                entries = fingerprints.under(block, ceiling)
                entries["document"] = numbers[documents][entries["document"]]
                parts.append(entries)
        return Fingerprints(fingerprints.in_order(parts), int(chosen.sum()), ceiling)

    def summarise(self, chosen: Mask) -> Fingerprints:
        """As `gather`, but if the fingerprints are many they stay on disk, and only a summary is in memory."""
        passages = int(np.concatenate([shard.passages for shard in self._shards])[chosen].sum())
        halvings = (max(passages - 1, 0) // fingerprints.SUMMARY).bit_length()

        def stored() -> Iterator[Hashes]:
            for shard, documents in self._numbered():
                yield from (block["hash"] for block in shard.blocks(chosen[documents]))

        summary = self.gather(chosen, fingerprints.CEILING >> halvings)
        return dataclasses.replace(summary, stored=stored) if halvings else summary

    def separate(self, held: Mask, training: Mask) -> Mask:
        """Which documents to leave out, so that `training` has less than a fifth of each that is `held`.

        A training document that is a copy gives way. If training still has a fifth of a held-out one, that gives way.
        """
        held_out = self.gather(held)
        index = Index(held_out.entries, held_out.count)
        left_out = np.zeros(len(held), bool)
        for shard, documents in self._numbered():
            left_out[documents], shared = compare(shard, training[documents], index)
            index.mark(shared)
        left_out[held] = index.seen()
        return left_out

    def _numbered(self) -> Iterator[tuple[Shard, slice]]:
        start = 0
        for shard in self._shards:
            yield shard, slice(start, start + len(shard.sizes))
            start += len(shard.sizes)

    def _append(self, entries: np.ndarray) -> tuple[int, int]:
        with storage.writing(self._folder), os.fdopen(self._descriptor, "ab", closefd=False) as file:
            return file.tell(), file.write(entries.tobytes())


def compare(shard: Shard, training: Mask, index: Index) -> tuple[Mask, Hashes]:
    """Which training documents of a shard are copies of held-out ones, and which held-out hashes the others have."""
    shares = np.zeros(len(training))
    for block in shard.blocks(training):
        matches = block[index.has(block["hash"])]
        np.add.at(shares, matches["document"], fingerprints.weights(matches, shard.passages))
    is_copy = fingerprints.reaches(shares, fingerprints.COPY)

    shared = np.empty(0, np.uint64)
    for block in shard.blocks((shares > 0) & ~is_copy):
        shared = np.union1d(shared, block["hash"][index.has(block["hash"])])
    return is_copy, shared


def _blocks(batches: Iterable[Batch]) -> Iterator[Batch]:
    """The batches, joined into sorted blocks. Sorted hashes are far quicker to look up."""
    parts, sizes, count = [], [], 0
    for batch in batches:
        parts.append(batch.entries)
        sizes += batch.sizes
        count += len(batch.entries)
        if count >= _BLOCK:
            yield Batch(fingerprints.in_order(parts), sizes)
            parts, sizes, count = [], [], 0
    yield Batch(fingerprints.in_order(parts), sizes)
