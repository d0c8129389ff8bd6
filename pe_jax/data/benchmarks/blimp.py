"""BLiMP: pairs of sentences, of which one is grammatical (Warstadt et al. 2020)."""

from typing import NamedTuple

from pe_jax.data.readers import records
from pe_jax.errors import require


class Paradigm(NamedTuple):
    name: str
    phenomenon: str
    pairs: list[tuple[str, str]]  # the good sentence, then the bad


def read(pattern: str) -> list[Paradigm]:
    """The paradigms in a file, folder or glob of JSON Lines."""
    paradigms: dict[str, Paradigm] = {}
    for path in records.files(pattern, ".jsonl"):
        earlier = set(paradigms)
        for record in records.json_lines(path):
            pair = record.words("sentence_good"), record.words("sentence_bad")
            name, phenomenon = record.words("UID"), record.words("linguistics_term")
            require(name not in earlier, f"{record.where}: the paradigm {name} is in an earlier file too")
            paradigms.setdefault(name, Paradigm(name, phenomenon, [])).pairs.append(pair)
    return list(paradigms.values())
