"""The fingerprints of a corpus of any size, kept on disk while it is prepared, and the pass that finds its copies.

Every step is a map over the corpus's shards. `write` makes a shard's fingerprints from that shard alone. `_compare`
reads one shard and the hashes of the held-out documents, and what it gives does not depend on the other shards.
"""

import dataclasses
import functools
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
from etils import epath

from pe_jax.data.prepared import fingerprints, parts
from pe_jax.data.prepared.fingerprints import ENTRY, PASSAGE, Batch, Fingerprints, Hashes, Index, Mask
from pe_jax.data.prepared.workers import Result, Workers

_BLOCK = 1 << 18  # entries that are sorted, written and read at once
_GROUP = 1 << 25  # entries, whose hashes make a part of a prepared set


@dataclasses.dataclass(frozen=True)
class Shard:
    """The fingerprints of some documents, which are numbered from 0."""

    entries: parts.Files
    sizes: np.ndarray  # of each document
    passages: np.ndarray  # how many fingerprints of passages each document has

    @classmethod
    def of(cls, folder: epath.Path, result: Result) -> "Shard":
        """From what `write` returned."""
        return cls(parts.Files(folder, [parts.Part.of(result)], ENTRY), result["sizes"], result["passages"])

    def blocks(self, chosen: Mask) -> Iterator[np.ndarray]:
        """The entries of the chosen documents."""
        for entries in self.entries.blocks(_BLOCK) if chosen.any() else ():
            yield entries.compress(chosen[entries["document"]])


def write(folder: epath.Path, name: str, batches: Iterable[Batch]) -> Result:
    """Stores a scan of documents as a part of that name."""
    sizes, counts = [], []

    def arrays() -> Iterator[np.ndarray]:
        for entries, ended in _blocks(batches):
            sizes.append(np.array(ended, np.int64))
            counts.append(np.unique(entries["document"][entries["kind"] == PASSAGE], return_counts=True))
            yield entries

    part = parts.write(folder, name, arrays())
    passages = np.zeros(sum(map(len, sizes)), np.int64)
    for documents, count in counts:
        passages[documents] += count
    return part.as_result() | {"sizes": np.concatenate(sizes), "passages": passages}


@dataclasses.dataclass(frozen=True)
class Spool:
    """A corpus's shards, with their documents numbered end to end."""

    shards: Sequence[Shard]
    workers: Workers

    @functools.cached_property
    def sizes(self) -> np.ndarray:
        return np.concatenate([shard.sizes for shard in self.shards])

    @property
    def is_large(self) -> bool:
        """Whether its hashes make several `groups`."""
        return sum(len(shard.entries) for shard in self.shards) > _GROUP

    def gather(self, chosen: Mask, ceiling: int = fingerprints.CEILING) -> Fingerprints:
        """The fingerprints of the chosen documents, in memory."""
        jobs, count = [], 0
        for shard, of_shard in self._divided(chosen):
            if of_shard.any():
                jobs.append(functools.partial(_gather, shard, of_shard, count, ceiling))
                count += int(of_shard.sum())
        results = self.workers.map("Gathering fingerprints", jobs)
        return Fingerprints(fingerprints.in_order([x["entries"] for x in results]), count, ceiling)

    def summarise(self, chosen: Mask) -> Fingerprints:
        """As `gather`, but if the fingerprints are many they stay on disk, and only a summary is in memory."""
        passages = sum(int(shard.passages[of_shard].sum()) for shard, of_shard in self._divided(chosen))
        halvings = (max(passages - 1, 0) // fingerprints.SUMMARY).bit_length()
        summary = self.gather(chosen, fingerprints.CEILING >> halvings)
        stored = functools.partial(hashes, self._divided(chosen))
        return dataclasses.replace(summary, stored=stored) if halvings else summary

    def separate(self, held: Mask, training: Mask) -> Mask:
        """Which documents to leave out, so that `training` has less than a fifth of each that is `held`.

        A training document that is a copy gives way. If training still has a fifth of a held-out one, that gives way.
        """
        held_out = self.gather(held)
        index = Index(held_out.entries, held_out.count)
        jobs = [functools.partial(_compare, *pair, index.hashes) for pair in self._divided(training)]
        results = self.workers.map("Looking for copies", jobs)
        for result in results:
            index.mark(result["shared"])
        left_out = np.concatenate([result["is_copy"] for result in results])
        left_out[held] = index.seen()
        return left_out

    def groups(self, chosen: Mask) -> Iterator[list[tuple[Shard, Mask]]]:
        """Runs of shards of about one size, each shard beside its chosen documents."""
        return parts.batches(self._divided(chosen), _GROUP, lambda pair: len(pair[0].entries))

    def _divided(self, chosen: Mask) -> list[tuple[Shard, Mask]]:
        edges = np.cumsum([len(shard.sizes) for shard in self.shards])
        return list(zip(self.shards, np.split(chosen, edges[:-1]), strict=True))


def hashes(shards: Iterable[tuple[Shard, Mask]]) -> Iterator[Hashes]:
    """Those of the chosen documents of each shard."""
    return (block["hash"] for shard, chosen in shards for block in shard.blocks(chosen))


def _gather(shard: Shard, chosen: Mask, first: int, ceiling: int) -> Result:
    """The entries of the chosen documents, which are numbered from `first`."""
    entries = fingerprints.in_order([fingerprints.under(block, ceiling) for block in shard.blocks(chosen)])
    entries["document"] = (first + np.cumsum(chosen) - 1)[entries["document"]]
    return {"entries": entries}


def _compare(shard: Shard, training: Mask, held_out: Hashes) -> Result:
    """Which training documents of a shard are copies of held-out ones, and which held-out hashes the others have."""
    matching = (
        block.compress(fingerprints.is_among(block["hash"], held_out)) for block in shard.blocks(training)
    )
    matches = np.concatenate([np.empty(0, ENTRY), *matching])
    shares = np.bincount(matches["document"], fingerprints.weights(matches, shard.passages), len(training))
    is_copy = fingerprints.reaches(shares, fingerprints.COPY)
    return {"is_copy": is_copy, "shared": np.unique(matches["hash"][~is_copy[matches["document"]]])}


def _blocks(batches: Iterable[Batch]) -> Iterator[Batch]:
    """The batches, joined into sorted blocks. Sorted hashes are far quicker to look up."""
    entries, sizes, count = [], [], 0
    for batch in batches:
        entries.append(batch.entries)
        sizes += batch.sizes
        count += len(batch.entries)
        if count >= _BLOCK:
            yield Batch(fingerprints.in_order(entries), sizes)
            entries, sizes, count = [], [], 0
    yield Batch(fingerprints.in_order(entries), sizes)
