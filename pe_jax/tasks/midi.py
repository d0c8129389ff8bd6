"""Next-token prediction on MIDI performances, split by piece and transposed at random."""

import dataclasses
import hashlib
from collections.abc import Iterator, Sequence

import numpy as np
from etils import epath

from pe_jax.data import midi, records
from pe_jax.data.dataset import Piece
from pe_jax.data.tokenizers import Symbols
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
        entries = midi.entries(files)
        if all(entry.split for entry in entries):
            self.data.require_unset("the catalogue publishes its own splits", "hold_out_every")
        turns = {piece: turn for turn, piece in enumerate(dict.fromkeys(entry.piece for entry in entries))}
        every = self.data.hold_out_every
        return midi.read(files, [split or records.split_of(turns[piece], every) for piece, split in entries])

    def read_held_out(self, files: Sequence[epath.Path]) -> Iterator[Piece]:
        return midi.read(files, ["validation"] * len(files))

    def recipe(self, files: Sequence[epath.Path]) -> object:
        catalogues = [hashlib.sha256(path.read_bytes()).hexdigest() for path in midi.catalogues(files)]
        return self.data.hold_out_every, catalogues, midi.version()

    def window(self, split: str, index: int, key: np.random.Generator) -> np.ndarray:
        window = super().window(split, index, key)
        return midi.transposed(window, self.dataset.tokenizer, self.config.transpose, key)  # type: ignore[arg-type]
