"""What counts as a document's content, for each kind of data. `fingerprints` does the rest."""

import itertools
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from pe_jax.data import dna
from pe_jax.data.prepared import fingerprints
from pe_jax.data.prepared.fingerprints import Batch, Fingerprints
from pe_jax.data.tokenizers import Tokenizer, Tokens

Sized = tuple[Fingerprints, np.ndarray]  # beside each document's size

STREAMED = "text", "genome"  # the kinds of prepared set that need not fit in memory

_LONGEST_PHRASE = 100  # words
_AT_ONCE = 1 << 16  # tokens
_COMPLEMENTS = bytes.maketrans(b"ACGT", b"TGCA")
_NOT_BASES = bytes(set(range(256)) - set(dna.BASES.encode()))


def scan_texts(documents: Iterable[Iterable[str]]) -> Iterator[Batch]:
    """A passage is 64 bytes that are not white space: some fourteen words of English."""
    return fingerprints.scan((map(fingerprints.letters, document) for document in documents), 64)


def scan_pieces(documents: Iterable[Iterable[object]]) -> Iterator[Batch]:
    """Of a corpus's documents. Ids are known by their text, so that they match a copy of it in any form."""
    return scan_texts(map(str, document) for document in documents)


def of_texts(documents: Iterable[Iterable[str]]) -> Sized:
    return fingerprints.collect(scan_texts(documents))


def of_pairs(pairs: Iterable[Sequence[str]]) -> Sized:
    """Only the whole pair counts, since a premise has several hypotheses and a sentence several translations."""
    return fingerprints.of(([b"\t".join(map(fingerprints.letters, pair))] for pair in pairs), 0)


def of_items(items: Sequence[Sequence[str]], phrased: int | None = None) -> Sized:
    """Labelled pairs, or texts. One of the first `phrased` texts also holds each other that is a run of its words."""
    if len(items[0]) > 1:
        return of_pairs(items)
    whole_texts, sizes = of_texts(items)
    return whole_texts.adding(fingerprints.PHRASE, _phrases([text for (text,) in items], phrased)), sizes


def scan_bases(sequences: Iterable[Iterable[bytes]]) -> Iterator[Batch]:
    """A passage is 32 bases, of either strand."""
    known = ((piece.upper().translate(None, _NOT_BASES) for piece in pieces) for pieces in sequences)
    return fingerprints.scan(known, 32, _COMPLEMENTS)


def of_music(kind: str, pieces: Iterable[Tokens], tokenizer: Tokenizer) -> Sized:
    """A passage is 32 steps of a chorale, or the pitches of 32 notes of a performance."""
    if kind == "jsb":
        return fingerprints.of(([piece.astype(np.uint8).tobytes()] for piece in pieces), 128)
    is_pitch = np.array([tokenizer.decode([n]).startswith("Pitch_") for n in range(tokenizer.vocab_size)])
    return fingerprints.of(([piece[is_pitch[piece]].astype(np.uint8).tobytes()] for piece in pieces), 32)


def scan_records(kind: str, records: Iterable[Tokens], tokenizer: Tokenizer) -> Iterator[Batch]:
    """From the tokens of a prepared set of one of the `STREAMED` kinds."""
    texts = (_decoded(record, tokenizer) for record in records)
    return scan_texts(texts) if kind == "text" else scan_bases(map(str.encode, text) for text in texts)


def of_records(kind: str, records: Iterable[Tokens], tokenizer: Tokenizer) -> Fingerprints | None:
    """From the tokens of a prepared set of another kind. Made-up problems have none: a hash keeps those apart."""

    def texts(record: Tokens) -> list[str]:
        parts = np.split(record, np.flatnonzero(record == tokenizer.separator)[1:])
        return ["".join(_decoded(part, tokenizer)) for part in parts]

    match kind.partition(" ")[0]:
        case "items":
            return of_items(list(map(texts, records)))[0]
        case "pairs":
            sides = ("".join(_decoded(record, tokenizer)) for record in records)
            return of_pairs(zip(sides, sides, strict=True))[0]
        case "jsb" | "midi":
            return of_music(kind, (record[1:] for record in records), tokenizer)[0]
    return None


def _decoded(record: Tokens, tokenizer: Tokenizer) -> Iterator[str]:
    return (tokenizer.decode(record[n : n + _AT_ONCE].tolist()) for n in range(1, len(record), _AT_ONCE))


def _phrases(texts: Sequence[str], phrased: int | None) -> Iterator[tuple[int, int]]:
    """The number of a text, beside the name of each other text that is a run of its words."""
    rows = [list(map(fingerprints.letters, text.split())) for text in texts]
    names = {b"".join(row): fingerprints.name(b"".join(row)) for row in rows if len(row) <= _LONGEST_PHRASE}
    beginnings = {hash(x) for row in rows if len(row) <= _LONGEST_PHRASE for x in itertools.accumulate(row)}
    for number, row in enumerate(rows[:phrased]):
        for start in range(len(row)):
            for run in itertools.accumulate(row[start : start + _LONGEST_PHRASE]):
                if hash(run) not in beginnings:
                    break
                if run in names:
                    yield number, names[run]
