"""MIDI performances as REMI tokens, through MidiTok, and the catalogues that say which piece each is of."""

import functools
import importlib.metadata
import logging
import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from etils import epath

from pe_jax.data import tables
from pe_jax.data.dataset import Piece
from pe_jax.data.tokenizers import Symbols, Tokens
from pe_jax.errors import UserError, optional, require, require_choice

log = logging.getLogger(__name__)

SUFFIXES = ".mid", ".midi"

# From the column of files to those of the composer and the title, in MAESTRO's catalogue and in ASAP's.
_CATALOGUES = {
    "midi_filename": ("canonical_composer", "canonical_title"),
    "midi_performance": ("composer", "title"),
    "midi_score": ("composer", "title"),
}


class Entry(NamedTuple):
    piece: str  # which several files may be performances of
    split: str | None  # if one is published


def tokenizer() -> Symbols:
    vocabulary = _remi().vocab
    return Symbols.of(sorted(vocabulary, key=vocabulary.get), spaced=True)


def version() -> str:
    """Of what decides the tokens."""
    _remi()
    return importlib.metadata.version("miditok")


def catalogues(files: Sequence[epath.Path]) -> list[epath.Path]:
    """The CSV files in the folder that holds all of `files`, or else in the one above it."""
    root = next(folder for folder in files[0].parents if all(file.is_relative_to(folder) for file in files))
    found = ([path for path in folder.iterdir() if _is_catalogue(path)] for folder in (root, root.parent))
    return sorted(next(filter(None, found), []), key=str)


def entries(files: Sequence[epath.Path]) -> list[Entry]:
    """What the catalogues say of each file. One that they do not list is a piece of its own."""
    listed = {file: entry for path in catalogues(files) for file, entry in _listed(path)}
    if unlisted := sum(str(file) not in listed for file in files):
        log.warning(
            "No catalogue lists %d of the MIDI files, so each is split as a piece of its own.", unlisted
        )
    return [listed.get(str(file), Entry(str(file), None)) for file in files]


def read(files: Sequence[epath.Path], splits: Sequence[str]) -> Iterator[Piece]:
    """A document for each file. Its tracks are merged, and drums are left out."""
    symusic, remi = optional("symusic", "midi"), _remi()
    low, high = remi.config.pitch_range
    for file, split in zip(files, splits, strict=True):
        try:
            score = symusic.Score.from_midi(file.read_bytes())
        except (RuntimeError, ValueError, OSError) as error:
            raise UserError(f"{file} is not a whole MIDI file: {str(error).splitlines()[0]}") from None
        notes = [
            n for track in score.tracks for n in track.notes if low <= n.pitch <= high and not track.is_drum
        ]
        require(notes, f"{file} has no notes that a piano can play")
        if dropped := score.note_num() - len(notes):
            log.warning("%s: %d notes are drums, or beyond a piano's range, and are left out.", file, dropped)
        (merged := symusic.Track()).notes = sorted(notes, key=lambda note: (note.time, note.pitch))
        score.tracks = [merged]
        yield Piece(split, True, np.array(remi.encode(score)[0].ids) + 1)


def transposed(tokens: Tokens, symbols: Symbols, most: int, rng: np.random.Generator) -> Tokens:
    """Moves every pitch by one number of semitones: up to `most` each way, and never off the keyboard."""
    low, high = _pitches(symbols)
    is_pitch = (low <= tokens) & (tokens <= high)
    lowest, highest = tokens.min(where=is_pitch, initial=high), tokens.max(where=is_pitch, initial=low)
    shift = rng.integers(max(-most, low - lowest), min(most, high - highest), endpoint=True)
    return np.where(is_pitch, tokens + shift, tokens).astype(tokens.dtype)


@functools.cache
def _pitches(symbols: Symbols) -> tuple[int, int]:
    """The first and the last token that is a pitch. Those between rise by semitones."""
    found = [token for token, symbol in enumerate(symbols.symbols) if re.fullmatch(r"Pitch_\d+", symbol)]
    return found[0], found[-1]


@functools.cache
def _remi() -> Any:
    miditok = optional("miditok", "midi")
    options = {"pitch_range": (21, 108), "use_pitchdrum_tokens": False, "use_time_signatures": False}
    return miditok.REMI(miditok.TokenizerConfig(**options))


def _is_catalogue(path: epath.Path) -> bool:
    is_table = path.suffix.lower() in (".csv", ".tsv") and not path.name.startswith(".")
    return is_table and tables.header(path, *_CATALOGUES) is not None


def _listed(path: epath.Path) -> Iterator[tuple[str, Entry]]:
    for where, row in tables.rows(path, *_CATALOGUES):
        if split := row.get("split", "").lower() or None:
            require_choice(f"split in {where}:", split, ("train", "validation", "test"))
        for file in row.keys() & _CATALOGUES:
            composer, title = _CATALOGUES[file]
            require(row.get(title) and composer in row, f"{where}: it needs a {composer} and a {title}")
            piece = " ".join(f"{row[composer]}: {row[title]}".split())
            yield str(path.parent / row[file].replace("\\", "/")), Entry(piece, split)
