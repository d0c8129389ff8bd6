"""Between a MIDI file and the text of a model of music: a performance's REMI tokens, or a chorale's pitches."""

import itertools
from typing import Any

import numpy as np
from etils import epath

from pe_jax.data import text
from pe_jax.data.readers import chorales, midi
from pe_jax.data.tokenizers import Symbols, Tokenizer
from pe_jax.errors import optional, require

_BAR, _REST = "Bar_None", "rest"
_STEPS = 4  # of a chorale, in a beat
_MOST_STEPS = 2**20


def is_named(path: epath.Path) -> bool:
    return path.suffix.lower() in midi.SUFFIXES


def read_text(path: epath.Path, tokenizer: Tokenizer) -> str:
    """A file of text, or of music, as the text that a model with this tokenizer reads."""
    return read(path, tokenizer) if is_named(path) else text.read(path)


def read(path: epath.Path, tokenizer: Tokenizer, bars: int | None = None) -> str:
    """The whole piece, or its first so many bars of four beats."""
    require(bars is None or bars > 0, f"bars must be positive, not {bars}")
    if is_chorale(tokenizer):
        return " ".join(_pitches(path)[: bars and bars * 4 * _STEPS].ravel())
    (piece,) = midi.read([path], [midi.Entry(str(path))])
    words = tokenizer.decode(piece.tokens).split()
    starts = [place for place, word in enumerate(words) if word == _BAR]
    return " ".join(words[: starts[bars] if bars and bars < len(starts) else None])


def written(content: str, tokenizer: Tokenizer, tempo_of: epath.Path | None = None) -> bytes:
    """A MIDI file, at the opening tempo of another or else at 120 beats a minute. What makes no note is left out."""
    symusic, words = optional("symusic", "midi"), content.split()
    tokenizer.encode(content)  # which refuses a word that is no symbol
    if is_chorale(tokenizer):
        score = _voices(symusic, words)
    else:
        opened = words if words[:1] == [_BAR] else [_BAR, *words]
        score = midi.remi().decode([optional("miditok", "midi").TokSequence(tokens=opened)])
    tempos = midi.score_of(tempo_of).tempos if tempo_of else []
    score.tempos = [symusic.Tempo(0, tempos[0].qpm if len(tempos) else 120)]
    return score.dumps_midi()


def is_chorale(tokenizer: Tokenizer) -> bool:
    """Whether a model is of chorales and not of performances. One of neither raises."""
    is_performance = isinstance(tokenizer, Symbols) and _BAR in tokenizer.symbols
    is_music = is_performance or tokenizer == chorales.tokenizer()
    require(is_music, "a MIDI file needs a model of music, from task=midi or task=jsb")
    return not is_performance


def _pitches(path: epath.Path) -> np.ndarray:
    """Each step's four voices, as words. Four tracks are a voice each, and otherwise the highest note is the first."""
    score = midi.score_of(path)
    tracks = [track for track in score.tracks if len(track.notes) and not track.is_drum]
    require(tracks, f"{path} has no notes")
    scale = _STEPS / score.ticks_per_quarter
    require(
        score.end() * scale < _MOST_STEPS, f"{path} is too long: it has over {_MOST_STEPS:,} sixteenth notes"
    )
    steps: list[list[tuple[int, int]]] = [[] for _ in range(round(score.end() * scale) + 1)]
    for number, track in enumerate(tracks):
        for note in track.notes:
            require(21 <= note.pitch <= 108, f"{path} has a pitch of {note.pitch}, which is beyond a piano's")
            for step in range(start := round(note.time * scale), max(round(note.end * scale), start + 1)):
                steps[step].append((number, note.pitch))
    while not steps[-1]:
        steps.pop()
    are_voices = len(tracks) == chorales.VOICES and all(len(dict(notes)) == len(notes) for notes in steps)
    pitches = np.full((len(steps), chorales.VOICES), _REST)
    for step, notes in enumerate(steps):
        where = f"{path}, beat {1 + step // _STEPS}"
        require(
            len(notes) <= chorales.VOICES,
            f"{where}: {len(notes)} notes sound at once, and a chorale has four",
        )
        for voice, pitch in notes if are_voices else enumerate(sorted((x for _, x in notes), reverse=True)):
            pitches[step, voice] = pitch
    return pitches


def _voices(symusic: Any, words: list[str]) -> Any:
    """A track for each voice. A pitch that is repeated is held."""
    score, ticks = symusic.Score(480), 480 // _STEPS
    for voice, name in enumerate(["soprano", "alto", "tenor", "bass"]):
        track, start = symusic.Track(name), 0
        for word, held in itertools.groupby(words[voice :: chorales.VOICES]):
            duration = ticks * len(list(held))
            if word != _REST:
                track.notes.append(symusic.Note(start, duration, int(word), 80))
            start += duration
        score.tracks.append(track)
    return score
