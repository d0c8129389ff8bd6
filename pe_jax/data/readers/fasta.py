"""DNA from FASTA files, in bounded memory, as 6-mers that do not overlap."""

import itertools
import re
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import numpy as np
from etils import epath
from jaxtyping import UInt8

from pe_jax.data import dna, text
from pe_jax.data.prepared.splits import NAMES
from pe_jax.data.prepared.writer import Piece
from pe_jax.data.tokenizers import Symbols
from pe_jax.errors import UserError, require

SUFFIXES = ".fa", ".fasta", ".fna", ".fas"

_AT_ONCE = 1 << 20  # bases

# From a sequence's name and some positions in it, to the index in `splits.NAMES` of each; -1 leaves a base out.
Splitter = Callable[[str, np.ndarray], np.ndarray]


class Stretch(NamedTuple):
    """Consecutive letters of the sequence `name`, the first of which is at `start`."""

    name: str
    start: int
    letters: UInt8[np.ndarray, "length"]


def tokenizer() -> Symbols:
    return Symbols.of(dna.SYMBOLS)


def read(files: Iterable[epath.Path]) -> Iterator[Stretch]:
    """Every sequence, in stretches. A sequence's name is the first word of its header."""
    seen: dict[str, str] = {}
    for path in files:
        name, start = "", 0
        for line, part in _parts(path):
            if part.startswith(">"):
                require(start or not name, f"{seen.get(name)}: the sequence {name} is empty")
                name, start, where = [*part[1:].split(), ""][0], 0, f"{path}, line {line}"
                require(name, f"{where}: the header has no name")
                require(name not in seen, f"{where}: the name {name} is taken, at {seen.get(name)}")
                seen[name] = where
                continue
            if stray := dna.STRAY.search(part) if name else re.search(r"\S", part):
                fault = (
                    f"{stray[0]!r} is not a letter of DNA"
                    if name
                    else "expected a header, which starts with '>'"
                )
                raise UserError(f"{path}, line {line + part.count(chr(10), 0, stray.start())}: {fault}")
            letters = np.frombuffer(part.encode().translate(None, b" \t\n"), np.uint8)
            for first in range(0, len(letters), _AT_ONCE):
                yield Stretch(name, start + first, letters[first : first + _AT_ONCE])
            start += len(letters)
        require(name, f"{path} holds no sequence")
        require(start, f"{seen[name]}: the sequence {name} is empty")


def pieces(stretches: Iterable[Stretch], splitter: Splitter, *, keep_masked: bool) -> Iterator[Piece]:
    """A document for each unbroken run of known bases in one split. Its last few bases are a token each.

    Soft-masked bases, which are in lower case, count as unknown unless `keep_masked`.
    """

    def runs() -> Iterator[tuple[tuple[str, int], np.ndarray]]:
        for name, start, letters in stretches:
            bases = dna.numbers(letters, keep_masked=keep_masked)
            splits = np.where(bases < 0, -1, splitter(name, start + np.arange(len(bases))))
            edges = [0, *(np.flatnonzero(np.diff(splits)) + 1), len(bases)]
            yield from (((name, splits[a]), bases[a:b]) for a, b in itertools.pairwise(edges))

    for (_, split), document in itertools.groupby(runs(), key=lambda run: run[0]):
        if split < 0:
            continue
        left = np.zeros(0, np.int8)
        for number, (_, bases) in enumerate(document):
            bases = np.concatenate([left, bases])
            whole, left = np.split(bases, [len(bases) - len(bases) % dna.K])
            yield Piece(NAMES[split], number == 0, dna.tokens(whole))
        yield Piece(NAMES[split], False, dna.tokens(left))


def _parts(path: epath.Path) -> Iterator[tuple[int, str]]:
    """Each header, and runs of the lines between them, beside the number of the line where they start."""
    line = 1
    for block in text.blocks(path):
        for part in dna.NOT_BASES.split(block) if ">" in block or ";" in block else [block]:
            if not part.startswith(";"):
                yield line, part
            line += part.count("\n")
