"""Divides the documents of a corpus into splits, in memory that does not grow with their text.

The held-out documents are chosen from a pool of bounded size. All of their fingerprints are indexed, and those of every
other document are streamed past that index. So a copy is found just as surely in a corpus of any size.
"""

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
from etils import epath

from pe_jax import storage
from pe_jax.data import rules
from pe_jax.data.config import DataConfig
from pe_jax.data.prepared import content, fingerprints, splits
from pe_jax.data.prepared.fingerprints import COPY, SEEN, Batch, Fingerprints, Mask
from pe_jax.data.prepared.splits import NOWHERE, TEST, TRAIN, VALIDATION
from pe_jax.data.prepared.spool import Spool
from pe_jax.data.readers import corpus
from pe_jax.data.tokenizers import Tokenizer
from pe_jax.errors import require

Labelled = Iterator[tuple[str, corpus.Document]]  # each document beside the name of its split
Files = list[tuple[epath.Path, int]]  # each beside its split, in the order of the splits
FindTokenizer = Callable[[epath.Path], Tokenizer]  # for a file of ids
Read = Callable[[epath.Path], Iterator[corpus.Document]]

_POOL = 1 << 27  # bytes of text, less white space, from which validation documents are drawn
_LONGEST = 1 << 24  # of a document that is held out from a corpus larger than the pool, or of a held-out end


class Divided(NamedTuple):
    documents: Callable[[], Labelled]
    fingerprints: dict[str, Fingerprints]  # of each split


def whole(config: DataConfig, files: Files, tokenizer: FindTokenizer) -> Divided:
    """Holds out every document."""

    def documents() -> Labelled:
        read = corpus.documents([path for path, _ in files], config.text_field, tokenizer)
        return (("validation", document) for document in read)

    held, _ = fingerprints.collect(_scan(document for _, document in documents()))
    _require_text(files, np.full(len(held), VALIDATION))
    return Divided(documents, {"validation": held})


def divide(config: DataConfig, files: Files, tokenizer: FindTokenizer) -> Divided:
    """With no validation files, holds out the second document and every nth after it, or else the end of one."""

    def read(path: epath.Path) -> Iterator[corpus.Document]:
        return corpus.documents([path], config.text_field, tokenizer)

    def every_document() -> Iterator[corpus.Document]:
        return (document for path, _ in files for document in read(path))

    spool = Spool(_scratch_folder(config))
    counts = [spool.add(_scan(read(path))) for path, _ in files]
    places = np.repeat([split for _, split in files], counts).astype(np.int8)
    _require_text(files, places)

    is_latest = rules.version() == rules.LATEST
    if not is_latest:
        places, is_parted = _placed_as_before(config, every_document(), places)
    elif VALIDATION in places:
        is_parted = False
    else:
        places, is_parted = _with_validation(spool, places, config.hold_out_every)

    parted, count = None, len(places)
    if is_parted:  # the longest document becomes two more, its start and its end
        parted = int(np.where(places == TRAIN, spool.sizes, -1).argmax())
        file = int(np.cumsum(counts).searchsorted(parted, "right"))
        parts = _parts(read, files[file][0], parted - sum(counts[:file]), config.hold_out_every)
        spool.add(_scan(part for _, part in parts()))
        places[parted] = NOWHERE
        places = np.append(places, [TRAIN, VALIDATION])

    if is_latest:
        places = _separated(spool, places)
    if is_parted:
        require(
            NOWHERE not in places[count:],
            f"the end of {files[file][0]} cannot be held out: it repeats what comes before, in a fifth of its "
            "passages or more. Remove the repeats, or set data.validation_path to other text",
        )
    splits.require_both(places, config.path)

    def documents() -> Labelled:
        for number, (place, document) in enumerate(zip(places[:count], every_document(), strict=True)):
            if number == parted:
                yield from parts()
            elif place != NOWHERE:
                yield splits.NAMES[place], document

    present = [split for split in (VALIDATION, TEST) if split in places]
    held = {splits.NAMES[split]: spool.gather(places == split) for split in present}
    return Divided(documents, {"train": spool.summarise(places == TRAIN), **held})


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
    summary, sizes = fingerprints.collect(_scan(documents), summary=True)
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


def _parts(read: Read, path: epath.Path, number: int, every: int) -> Callable[[], Labelled]:
    """What reads that document of a file in two parts. Its last nth is for validation, but not half a tree."""

    def pieces() -> Iterator[tuple[int, corpus.Piece]]:  # each beside the characters, or ids, that precede it
        start = 0
        for piece in next(itertools.islice(read(path), number, None)):
            yield start, piece
            start += len(piece)

    length = sum(len(piece) for _, piece in pieces())
    cut = length - min(length // every, _LONGEST if rules.version() == rules.LATEST else length)
    trees = (start for start, x in pieces() if start + len(x) > cut and isinstance(x, corpus.Parsed))
    edge = next(trees, cut)
    require(edge, f"{path} has too few sentences to hold any out")

    def parts() -> Labelled:
        yield "train", (piece_before(x, edge - start) for start, x in pieces() if start < edge)
        yield "validation", (piece_after(x, edge - start) for start, x in pieces() if start + len(x) > edge)

    def piece_before(piece: corpus.Piece, place: int) -> corpus.Piece:
        return piece if len(piece) <= place else piece[:place]  # a slice would lose a sentence's tree

    def piece_after(piece: corpus.Piece, place: int) -> corpus.Piece:
        return piece if place <= 0 else piece[place:]

    return parts


def _require_text(files: Files, places: np.ndarray) -> None:
    for split, group in itertools.groupby(files, lambda pair: pair[1]):
        first, *others = (path for path, _ in group)
        require(
            split in places,
            f"the corpus is empty: there is no text in {first}{' or beside it' * bool(others)}",
        )


def _scan(documents: Iterable[corpus.Document]) -> Iterator[Batch]:
    """Ids are known by their text, so that they match a copy of it in any form."""
    return content.scan_texts(map(str, document) for document in documents)


def _scratch_folder(config: DataConfig) -> Path:
    """On the disk that has room for the prepared set."""
    is_local = config.cache_dir is not None and storage.is_local(config.cache_dir)
    return Path(storage.path(config.cache_dir or "")) if is_local else storage.cache()
