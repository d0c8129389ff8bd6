"""Made-up books, to time training where there are no real ones. A step takes as long on any text."""

import itertools
import random
import string
from pathlib import Path

_BOOKS, _LINES, _WORDS_IN_A_LINE = 20, 5000, 12
_VOCABULARY = 100_000  # words: enough to learn a tokenizer of GPT-2's size from


def write(folder: Path) -> Path:
    """Fills `folder` with the same books each time, of random words at Zipf's frequencies, and gives it back."""
    rng = random.Random(0)
    words = ["".join(rng.choices(string.ascii_lowercase, k=rng.randint(2, 9))) for _ in range(_VOCABULARY)]
    cumulative = list(itertools.accumulate(1 / rank for rank in range(1, _VOCABULARY + 1)))
    folder.mkdir(parents=True, exist_ok=True)
    for number in range(_BOOKS):
        lines = (rng.choices(words, cum_weights=cumulative, k=_WORDS_IN_A_LINE) for _ in range(_LINES))
        (folder / f"{number:02}.txt").write_text("\n".join(map(" ".join, lines)))
    return folder
