"""Bach's chorales, as the JSON of github.com/czhuang/JSB-Chorales-dataset, with its published splits."""

import logging
from collections.abc import Iterator
from typing import Any

import numpy as np
from etils import epath

from pe_jax.data import text
from pe_jax.data.prepared import splits
from pe_jax.data.prepared.writer import Piece
from pe_jax.data.readers import split_names
from pe_jax.data.readers.records import Record
from pe_jax.data.tokenizers import Symbols
from pe_jax.errors import require

log = logging.getLogger(__name__)

VOICES = 4

_REST, _PITCHES = -1, range(21, 109)  # a piano's
_TOKENS = {pitch: token for token, pitch in enumerate([_REST, *_PITCHES], 1)}
_KEYS = "train", "valid", "test"  # as the published file names its splits


def tokenizer() -> Symbols:
    return Symbols.of(["rest", *map(str, _PITCHES)], spaced=True)


def read(path: epath.Path) -> Iterator[Piece]:
    """Each chorale: the four voices of one step, from soprano to bass, and then those of the next."""
    whole, short = Record(text.read_json(path), str(path)), 0
    keys = list(whole.content) if isinstance(whole.content, dict) else []
    said = split_names.told_apart(list(map(split_names.named, keys)), keys)
    for place, split in enumerate(splits.NAMES):
        key = keys[said.index(place)] if place in said else _KEYS[place]
        for steps, where in whole.each(key):
            require(
                isinstance(steps, list) and steps, f"{where}: a chorale is a list of steps, not {steps!r:.60}"
            )
            tokens = [_voices(step, f"{where}[{number}]") for number, step in enumerate(steps)]
            short += sum(len(step) < VOICES for step in steps)
            yield Piece(split, True, np.ravel(tokens))
    if short:
        advice = "Jsb16thSeparated.json says which voice rests."
        log.warning(
            "%d steps of %s have under four notes, so they are filled with rests. %s", short, path, advice
        )


def _voices(step: Any, where: str) -> list[int]:
    require(
        isinstance(step, list) and len(step) <= VOICES,
        f"{where}: a step is a list of up to {VOICES} pitches, not {step!r:.60}",
    )
    for pitch in step:
        is_known = type(pitch) in (int, float) and pitch in _TOKENS
        require(is_known, f"{where}: a pitch is from 21 to 108, or -1 for a rest, not {pitch!r:.60}")
    return [_TOKENS[pitch] for pitch in step] + [_TOKENS[_REST]] * (VOICES - len(step))
