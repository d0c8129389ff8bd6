"""Divides the documents of a corpus into splits, in memory that does not grow with their text.

The held-out documents are chosen from a pool of bounded size. All of their fingerprints are indexed, and those of every
other document are streamed past that index. So a copy is found just as surely in a corpus of any size.
"""

import dataclasses
import functools
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from etils import epath

from pe_jax.data import rules
from pe_jax.data.config import DataConfig
from pe_jax.data.prepared import content, fingerprints, shards, splits
from pe_jax.data.prepared.fingerprints import COPY, SEEN, Fingerprints, Mask
from pe_jax.data.prepared.shards import Cut, Scanned
from pe_jax.data.prepared.splits import NOWHERE, TEST, TRAIN, VALIDATION
from pe_jax.data.prepared.spool import Spool
from pe_jax.data.prepared.workers import Workers
from pe_jax.data.readers import conllu, corpus
from pe_jax.errors import UserError, require

Labelled = Iterator[tuple[str, corpus.Document]]  # each document beside the name of its split
Files = list[tuple[epath.Path, int]]  # each beside its split, in the order of the splits

_POOL = 1 << 27  # bytes of text, less white space, from which validation documents are drawn
_LONGEST = 1 << 24  # of a document that is held out from a corpus larger than the pool, or of a held-out end


class Parted(NamedTuple):
    """A document whose start is trained on, and whose end is held out."""

    document: int  # its number in the corpus
    shard: int
    number: int  # in that shard
    edge: int  # the characters, or ids, that are trained on


@dataclasses.dataclass(frozen=True)
class Divided:
    """A corpus, with the split of each document in `places`. The start and end of a parted one follow the last."""

    shards: Sequence[Scanned]
    spool: Spool
    places: np.ndarray
    parted: Parted | None

    def for_workers(self, workers: Workers) -> "Divided":
        return dataclasses.replace(self, spool=Spool(self.spool.shards, workers))

    def record_places(self) -> np.ndarray:
        """The split of each document, with the start and the end of a parted one in its place."""
        if self.parted is None:
            return self.places
        before, after = self.places[: self.parted.document], self.places[self.parted.document + 1 : -2]
        return np.concatenate([before, self.places[-2:], after])

    def cuts(self) -> dict[int, Cut]:
        """The `Cut` of a parted document, by the number of its shard."""
        if self.parted is None:
            return {}
        first, lengths = self.shards[self.parted.shard].lengths_of(self.parted.number)
        piece = min(int(np.cumsum(lengths).searchsorted(self.parted.edge, "right")), len(lengths) - 1)
        return {self.parted.shard: Cut(first + piece, self.parted.edge - int(lengths[:piece].sum()))}

    def documents(self) -> Labelled:
        """Reads the corpus again, in this process."""
        for number, document in enumerate(_every_document(self.shards)):
            if self.parted and number == self.parted.document:
                _, shard, in_shard, edge = self.parted
                yield from zip(
                    splits.NAMES, shards.in_two(self.shards[shard].shard, in_shard, edge), strict=False
                )
            elif self.places[number] != NOWHERE:
                yield splits.NAMES[self.places[number]], document

    def fingerprints(self) -> dict[str, Fingerprints]:
        """Of each split."""
        present = [split for split in (VALIDATION, TEST) if split in self.places]
        held = {splits.NAMES[split]: self.spool.gather(self.places == split) for split in present}
        return {"train": self.spool.summarise(self.places == TRAIN), **held}


def held_out(files: Files, documents: Iterable[corpus.Document]) -> Fingerprints:
    """The fingerprints of a corpus that is all held out."""
    held, _ = fingerprints.collect(content.scan_pieces(documents))
    _require_text(files, np.full(len(held), VALIDATION))
    return held


def divide(config: DataConfig, files: Files, scanned: Sequence[Scanned], workers: Workers) -> Divided:
    """With no validation files, holds out the second document and every nth after it, or else the end of one."""
    spool = Spool([x.fingerprints for x in scanned], workers)
    counts = [len(x.pieces) for x in scanned]
    places = np.repeat(np.array([x.shard.files[0].split for x in scanned], np.int8), counts)
    _require_text(files, places)

    is_latest = rules.version() == rules.LATEST
    if not is_latest:
        places, is_parted = _placed_as_before(config, _every_document(scanned), places)
    elif VALIDATION in places:
        is_parted = False
    else:
        places, is_parted = _with_validation(spool, places, config.hold_out_every)

    parted = None
    if is_parted:  # the longest document becomes two more, its start and its end
        document = int(np.where(places == TRAIN, spool.sizes, -1).argmax())
        shard = int(np.cumsum(counts).searchsorted(document, "right"))
        number = document - sum(counts[:shard])
        parted = Parted(document, shard, number, _edge(scanned[shard], number, config.hold_out_every))
        two = shards.scan_in_two(scanned[shard].shard, number, parted.edge, workers)
        spool = Spool([*spool.shards, two], workers)
        places[document] = NOWHERE
        places = np.append(places, [TRAIN, VALIDATION])

    if is_latest:
        places = _separated(spool, places)
    if parted and NOWHERE in places[-2:]:
        raise UserError(
            f"the end of {scanned[parted.shard].shard.file_of(parted.number)} cannot be held out: it repeats what "
            "comes before, in a fifth of its passages or more. Remove the repeats, or set data.validation_path to "
            "other text"
        )
    splits.require_both(places, config.path)
    return Divided(scanned, spool, places, parted)


def _with_validation(spool: Spool, places: np.ndarray, every: int) -> tuple[np.ndarray, bool]:
    """The splits once some training documents are held out, and whether the end of one must be held out instead."""
    places, sizes = places.copy(), spool.sizes
    pool, stride = _pool(sizes, places == TRAIN)
    if not pool.any():
        return places, True
    candidates = spool.gather(pool)
    every = max(every // stride, min(every, DataConfig.hold_out_every))
    places[pool] = splits.taking_turns(candidates, sizes[pool], functools.partial(splits.turns, every=every))
    if VALIDATION in places:
        return places, False
    # The pool is one document and its copies.
    places[pool] = np.where(candidates.originals(sizes[pool]), TRAIN, NOWHERE)
    return places, True


def _pool(sizes: np.ndarray, training: Mask) -> tuple[Mask, int]:
    """The documents that may be held out, and the stride between them: all, or some from all through a large corpus."""
    if sizes[training].sum() <= _POOL:
        return training, 1
    short = np.flatnonzero(training & (sizes <= _LONGEST))
    total, pool = int(sizes[short].sum()), np.zeros(len(sizes), bool)
    stride = total // _POOL + 1
    if total >= _LONGEST:  # or else nearly all text is in huge documents, which these would not represent
        chosen = short[::stride]
        pool[chosen[np.cumsum(sizes[chosen]) <= _POOL]] = True
    return pool, stride


def _separated(spool: Spool, places: np.ndarray) -> np.ndarray:
    places = places.copy()
    for split in (TEST, VALIDATION):
        if split in places:
            places[spool.separate(places == split, (places >= TRAIN) & (places < split))] = NOWHERE
    splits.log_left_out(places)
    return places


def _placed_as_before(
    config: DataConfig, documents: Iterable[corpus.Document], places: np.ndarray
) -> tuple[np.ndarray, bool]:
    """As `_with_validation` and `_separated`, for a run of earlier `rules`, which compared only summaries."""
    summary, sizes = fingerprints.collect(content.scan_pieces(documents), summary=True)
    places, turn = places.copy(), functools.partial(splits.turns, every=config.hold_out_every)
    ours = (places == TRAIN) & (VALIDATION not in places)
    places[ours] = turn(np.arange(ours.sum()))
    places = splits.separated(
        summary, sizes, places, ours, turn, share=SEEN if config.validation_path else COPY
    )
    if VALIDATION in places or TRAIN not in places or not ours.any():
        return places, False
    training = np.flatnonzero(places == TRAIN)
    places[training], places[training[sizes[training].argmax()]] = NOWHERE, TRAIN
    return places, True


def _edge(scanned: Scanned, document: int, every: int) -> int:
    """Where to part a shard's document. Its last nth is for validation, but not half a tree."""
    _, lengths = scanned.lengths_of(document)
    ends = np.cumsum(lengths)
    length = int(ends[-1])
    edge = length - min(length // every, _LONGEST if rules.version() == rules.LATEST else length)
    path = scanned.shard.file_of(document)
    if conllu.is_named(path) and edge < length:
        edge = int(np.append(0, ends)[ends.searchsorted(edge, "right")])
    require(edge, f"{path} has too few sentences to hold any out")
    return edge


def _every_document(scanned: Sequence[Scanned]) -> Iterator[corpus.Document]:
    return (document for x in scanned for document in x.shard.documents())


def _require_text(files: Files, places: np.ndarray) -> None:
    for split, group in itertools.groupby(files, lambda pair: pair[1]):
        first, *others = (path for path, _ in group)
        require(
            split in places,
            f"the corpus is empty: there is no text in {first}{' or beside it' * bool(others)}",
        )
