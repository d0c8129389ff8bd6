"""MIDI performances as REMI tokens, through MidiTok, and the catalogues that say which piece each is of."""

import contextlib
import functools
import importlib.metadata
import logging
import posixpath
import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from etils import epath

from pe_jax import storage
from pe_jax.data import text
from pe_jax.data.prepared import fingerprints, splits
from pe_jax.data.prepared.writer import Piece
from pe_jax.data.readers import split_names, tables
from pe_jax.data.tokenizers import Symbols, Tokens
from pe_jax.errors import UserError, optional, require, require_choice

log = logging.getLogger(__name__)

SUFFIXES = ".mid", ".midi"

_ABOUT = re.compile("(?i)meta|catalog")  # in the name of a folder that may hold a catalogue
_END = b"\xff\x2f\x00"  # of a track
_RELEASES = b"".join(bytes([0x80 + channel, pitch, 0, 0]) for channel in range(16) for pitch in range(128))

# From the column of files to those of the composer and the title, in MAESTRO's catalogue and in ASAP's.
_CATALOGUES = {
    "midi_filename": ("canonical_composer", "canonical_title"),
    "midi_performance": ("composer", "title"),
    "midi_score": ("composer", "title"),
}


class Entry(NamedTuple):
    piece: str  # which several files may be performances of
    split: str | None = None  # if one is published
    is_listed: bool = True

    @property
    def work(self) -> str | None:
        """What all performances of a piece share. A published split is trusted, as its titles may be vague."""
        return self.piece if self.is_listed and not self.split else None


def tokenizer() -> Symbols:
    vocabulary = remi().vocab
    return Symbols.of(sorted(vocabulary, key=vocabulary.get), spaced=True)


def version() -> str:
    """Of what decides the tokens."""
    remi()
    return importlib.metadata.version("miditok")


def catalogues(files: Sequence[epath.Path]) -> list[epath.Path]:
    """The catalogues among the files, in any folder above one, or in a folder such as metadata/ beside theirs."""
    paths = [
        x for file in files for x in (storage.path(storage.absolute(str(file)) or ""), storage.resolved(file))
    ]
    above = {folder for path in paths for folder in path.parents if not str(folder).endswith("://")}
    root = next(x for x in paths[0].parents if all(path.is_relative_to(x) for path in paths[::2]))
    beside = (x for folder in (root, root.parent) for x in _children(folder) if _ABOUT.search(x.name))
    table_files = (path for folder in {*above, *beside} for path in _children(folder) if _is_catalogue(path))
    return sorted(set(map(storage.resolved, table_files)), key=str)


def entries(files: Sequence[epath.Path]) -> list[Entry]:
    """What the catalogues say of each file. One that they do not list is a piece of its own."""
    rows = [(path.parent, name, entry) for path in catalogues(files) for name, entry in _listed(path)]
    published = {entry.piece: entry.split for _, _, entry in rows if entry.split}
    # A name is from the catalogue's folder or, if one of the two was moved, is the end of a file's path.
    listed = {name: entry for _, name, entry in rows}
    listed |= {str(storage.resolved(folder / name)): entry for folder, name, entry in rows}

    def entry(file: epath.Path) -> Entry:
        paths = str(storage.resolved(file)), storage.absolute(str(file)) or ""
        ends = (path[slash.end() :] for path in paths for slash in re.finditer("/", path))
        match = next((listed[x] for x in (*paths, *ends) if x in listed), Entry(str(file), is_listed=False))
        return match._replace(split=match.split or published.get(match.piece))

    by_file = list(map(entry, files))
    if unlisted := sum(not match.is_listed for match in by_file):
        log.warning(
            "No catalogue lists %d of the MIDI files, so each counts as a piece of its own.", unlisted
        )
    return by_file


def read(files: Sequence[epath.Path], entries: Sequence[Entry]) -> Iterator[Piece]:
    """A document for each file, in no split yet. Its tracks are merged, and drums are left out."""
    symusic = optional("symusic", "midi")
    low, high = remi().config.pitch_range
    for file, entry in zip(files, entries, strict=True):
        score = score_of(file)
        pitched_tracks = (track for track in score.tracks if not track.is_drum)
        notes = [note for track in pitched_tracks for note in track.notes if low <= note.pitch <= high]
        require(notes, f"{file} has no notes that a piano can play")
        if dropped := score.note_num() - len(notes):
            log.warning("%s: %d notes are drums, or beyond a piano's range, and are left out.", file, dropped)
        merged = symusic.Track()
        merged.notes = sorted(notes, key=lambda note: (note.time, note.pitch))
        score.tracks = [merged]
        yield Piece("", True, np.array(remi().encode(score)[0].ids, np.int16) + 1, work=entry.work)


def score_of(file: epath.Path) -> Any:
    """The file as symusic reads it."""
    require(file.exists(), f"{file} does not exist")
    try:
        text.require_fetched(file, content := file.read_bytes())
        return _score(optional("symusic", "midi"), content)
    except UserError:
        raise
    except (RuntimeError, ValueError, OSError) as error:
        raise UserError(f"{file} is not a whole MIDI file: {str(error).splitlines()[0]}") from None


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
    pitches = [token for token, symbol in enumerate(symbols.symbols) if re.fullmatch(r"Pitch_\d+", symbol)]
    return pitches[0], pitches[-1]


@functools.cache
def remi() -> Any:
    miditok = optional("miditok", "midi")
    options = {"pitch_range": (21, 108), "use_pitchdrum_tokens": False, "use_time_signatures": False}
    return miditok.REMI(miditok.TokenizerConfig(**options))


def _score(symusic: Any, content: bytes) -> Any:
    """A note that is never released, which symusic would drop, lasts to the end of its track."""
    score, times = symusic.Score.from_midi(content), 1
    while (fuller := symusic.Score.from_midi(_released(content, times))).note_num() > score.note_num():
        score, times = fuller, 4 * times
    return score


def _released(content: bytes, times: int) -> bytes:
    """The file with every key released so many times as each track ends."""
    chunks, start = [], 0
    while start < len(content):
        stop = start + 8 + int.from_bytes(content[start + 4 : start + 8])
        chunk, start = content[start:stop], stop
        if chunk.startswith(b"MTrk") and chunk.endswith(_END):
            events = chunk[8 : -len(_END)] + _RELEASES * times + _END
            chunk = b"MTrk" + len(events).to_bytes(4) + events
        chunks.append(chunk)
    return b"".join(chunks)


def _children(folder: epath.Path) -> list[epath.Path]:
    """None, of a file or of a folder that may not be read."""
    with contextlib.suppress(OSError):
        return storage.children(folder)
    return []


def _is_catalogue(path: epath.Path) -> bool:
    """Another table near the files need not even be readable."""
    if text.suffix(path) not in (".csv", ".tsv") or path.name.startswith((".", "~$")):
        return False
    try:
        return tables.header(path, *_CATALOGUES) is not None
    except UserError:
        if _ABOUT.search(path.name) or "maestro" in path.name.lower():
            raise
        return False


def _listed(path: epath.Path) -> Iterator[tuple[str, Entry]]:
    for where, row in tables.rows(path, *_CATALOGUES):
        if split := row.get("split", "").lower() or None:
            place = split_names.named(split)
            split = split if place == splits.NOWHERE else splits.NAMES[place]
            require_choice(f"split in {where}:", split, splits.NAMES)
        for file in row.keys() & _CATALOGUES:
            composer, title = _CATALOGUES[file]
            require(row.get(title) and composer in row, f"{where}: it needs a {composer} and a {title}")
            piece = ": ".join(fingerprints.letters(row[key]).decode().strip(".") for key in (composer, title))
            yield posixpath.normpath(row[file].replace("\\", "/")), Entry(piece, split)
