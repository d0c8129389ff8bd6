"""DNA as tokens: 6-mers that do not overlap, and then a token for each base that is left."""

import itertools
import re

import numpy as np

from pe_jax.errors import UserError

BASES, K = "ACGT", 6
SYMBOLS = [*BASES, *map("".join, itertools.product(BASES, repeat=K))]  # from token 1

UNKNOWN = "NRYSWKMBDHV"  # IUPAC's codes for a base that is not known
_LETTERS = BASES + UNKNOWN
STRAY = re.compile(f"[^{_LETTERS}{_LETTERS.lower()} \t\r\n]")
NOT_BASES = re.compile(r"(?m)^([>;].*)$")  # a header or a comment

_PLACES = 4 ** np.arange(K)[::-1]


def numbers(letters: np.ndarray, *, keep_masked: bool = True) -> np.ndarray:
    """From 0 to 3 for each base, and -1 for one that is unknown. So is lower case, unless `keep_masked`."""
    codes = np.full(256, -1, np.int8)
    for own in [BASES, BASES.lower()][: 1 + keep_masked]:
        codes[list(own.encode())] = range(4)
    return codes[letters]


def tokens(bases: np.ndarray) -> np.ndarray:
    """The tokens of a run of known bases."""
    whole, left = np.split(bases, [len(bases) - len(bases) % K])
    return np.concatenate([1 + len(BASES) + whole.reshape(-1, K) @ _PLACES, 1 + left])


def encode(text: str) -> np.ndarray:
    """Bases or FASTA, as training reads them, whatever their case and their line ends.

    A header or an unknown base ends a document, so a separator stands between the runs of known bases.

    >>> encode("AAAA\\nac" + "N" + "t").tolist()
    [6, 0, 4]
    """
    text = NOT_BASES.sub(lambda found: "N" * found[0].startswith(">"), text)
    if stray := STRAY.search(text):
        raise UserError(f"{stray[0]!r} is not a letter of DNA")
    runs = re.findall(f"[{BASES}]+", "".join(text.split()).upper())
    parts = [x for run in runs for x in ([0], tokens(numbers(np.frombuffer(run.encode(), np.uint8))))]
    return np.concatenate([[0], *parts[1:]])[1:].astype(np.int32)
