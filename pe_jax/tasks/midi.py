"""Next-token prediction on MIDI performances, split by piece and transposed at random."""

import dataclasses
import functools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from etils import epath

from pe_jax.data.prepared import content, fingerprints, splits
from pe_jax.data.prepared.splits import TEST, TRAIN, VALIDATION
from pe_jax.data.prepared.writer import Piece
from pe_jax.data.readers import midi, split_names
from pe_jax.data.tokenizers import Symbols
from pe_jax.digests import sha256
from pe_jax.errors import require
from pe_jax.tasks.language import LanguageConfig
from pe_jax.tasks.symbolic import Sequences


@dataclasses.dataclass(frozen=True)
class MidiConfig(LanguageConfig):
    transpose: int = 3  # the most semitones that a window of training moves, up or down

    def __post_init__(self) -> None:
        require(self.transpose >= 0, f"task.transpose cannot be negative, as {self.transpose} is")


class Midi(Sequences):
    Config = MidiConfig
    suffixes = midi.SUFFIXES
    wanted = "a folder of MIDI files, such as MAESTRO"

    def symbols(self) -> Symbols:
        return midi.tokenizer()

    def read(self, files: Sequence[epath.Path]) -> Iterator[Piece]:
        entries, named = midi.entries(files), split_names.for_training(files)
        given = [
            splits.NAMES.index(x.split) if x.split else own for x, own in zip(entries, named, strict=True)
        ]
        ours = np.array([not x.split and own == TRAIN for x, own in zip(entries, named, strict=True)])
        if not (ours := ours & (VALIDATION not in named)).any():
            self.data.require_unset("the corpus publishes its own splits", "hold_out_every")
        turn = functools.partial(splits.turns, every=self.data.hold_out_every, test=TEST not in named)
        numbers = {piece: n for n, piece in enumerate(dict.fromkeys(entry.piece for entry in entries))}
        places = np.where(ours, turn(np.array([numbers[entry.piece] for entry in entries])), given)

        pieces = list(midi.read(files, entries))
        found, sizes = content.of_music("midi", (piece.tokens for piece in pieces), self.symbols())
        works = [(n, fingerprints.name(x.work.encode())) for n, x in enumerate(pieces) if x.work]
        places = splits.separated(found.adding(fingerprints.NAME, works), sizes, places, ours, turn)
        placed = zip(pieces, places, strict=True)
        return (
            piece._replace(split=splits.NAMES[place]) for piece, place in placed if place != splits.NOWHERE
        )

    def read_held_out(self, files: Sequence[epath.Path]) -> Iterator[Piece]:
        return midi.read(files, midi.entries(files))

    def recipe(self, files: Sequence[epath.Path]) -> object:
        catalogues = [sha256(path.read_bytes()) for path in midi.catalogues(files)]
        return self.data.hold_out_every, catalogues, midi.version()

    def windows(self, split: str, indices: Sequence[int], keys: Iterable[np.random.Generator]) -> np.ndarray:
        tokenizer: Any = self.dataset.tokenizer
        pairs = zip(super().windows(split, indices, keys := list(keys)), keys, strict=True)
        return np.stack([midi.transposed(x, tokenizer, self.config.transpose, key) for x, key in pairs])
