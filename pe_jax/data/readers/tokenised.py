"""Data that is tokenised already: flat files of ids, such as nanoGPT's `train.bin`, and rows of ids."""

import dataclasses
import itertools
import logging
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from etils import epath

from pe_jax import storage
from pe_jax.data import rules, text
from pe_jax.data.readers import layouts, split_names
from pe_jax.data.readers.spans import Span
from pe_jax.data.tokenizers import Tokenizer, Tokens
from pe_jax.errors import UserError, require

log = logging.getLogger(__name__)

_BLOCK = 1 << 20  # ids that are read at once; only a document longer than this comes in pieces
_LOSS_MASKS = "loss_mask", "completion_mask", "assistant_masks"

MASK, LABELS = "attention_mask", "labels"
FIELDS = MASK, LABELS, *_LOSS_MASKS  # that say how a row's ids are meant to be trained on


@dataclasses.dataclass(frozen=True, slots=True)
class Ids:
    """A piece of a document. `str` gives its text. In a flat file it is the ids of `file` from `start` on."""

    tokens: Tokens
    tokenizer: Tokenizer
    file: epath.Path | None = None
    start: int = 0

    def __len__(self) -> int:
        return len(self.tokens)

    def __getitem__(self, part: slice) -> "Ids":
        return Ids(self.tokens[part], self.tokenizer, self.file, self.start + (part.start or 0))

    def __str__(self) -> str:
        return self.tokenizer.decode_quickly(self.tokens)


def is_flat(path: epath.Path) -> bool:
    return text.suffix(path) in layouts.SUFFIXES


def can_map(paths: Sequence[epath.Path], cache_dir: str | None) -> bool:
    """A set in a bucket holds its own tokens, since it is for other machines too."""
    is_local = all(map(storage.is_local, [*paths, cache_dir or ""]))
    return is_local and all(path.suffix.lower() in layouts.SUFFIXES for path in paths)


def without_sources(files: Sequence[epath.Path]) -> list[epath.Path]:
    """A `train.bin` and its `val.bin` lie beside the text and the script that made them, which are not data.

    Nor is a Megatron index, which is read with its `.bin` file.
    """
    flat = list(filter(is_flat, files))
    indexes = set(map(layouts.index_of, flat))
    files = [path for path in files if path not in indexes]
    if len(flat) in (0, len(files)) or not (any(indexes) or split_names.published(flat)):
        return files
    others = ", ".join(path.name for path in files if not is_flat(path))
    log.info("Reading only the files of ids beside %s, and not %.200s", flat[0], others)
    return flat


def indexes(files: Sequence[epath.Path]) -> list[epath.Path]:
    """The Megatron indexes that are read with these files."""
    return [index for path in files if (index := layouts.index_of(path))]


def of_file(path: epath.Path, tokenizer: Tokenizer, span: Span | None = None) -> Iterator[Iterator[Ids]]:
    """The documents of a flat file, or those that start in a span of an uncompressed one."""
    layout = layouts.of(path, tokenizer.vocab_size)
    pieces = (
        _pieces(path, layout, tokenizer) if span is None else _pieces_of_span(path, layout, tokenizer, span)
    )
    numbered = itertools.groupby(pieces, lambda pair: pair[0])
    return ((piece for _, piece in document) for _, document in numbered)


def of_row(values: Any, record: Mapping[str, Any], tokenizer: Tokenizer, where: str) -> Iterator[list[Ids]]:
    """The documents of a row, less the padding that its `attention_mask` marks. It may be packed with several."""
    tokens = _integers(values, where)
    tokens = tokens[_kept(record, len(tokens), where)]
    _check(tokens, tokenizer, where)
    spans = itertools.pairwise([-1, *_boundaries(tokens, tokenizer), len(tokens)])
    return ([Ids(tokens[before + 1 : stop], tokenizer)] for before, stop in spans if stop > before + 1)


def require_every_target(values: Any, record: Mapping[str, Any], where: str) -> None:
    """Raises if a row asks for another loss than that of predicting each of its ids, since it would get that one."""
    given = [name for name in (LABELS, *_LOSS_MASKS) if is_ids(record.get(name))]
    if not given or rules.version() < rules.LATEST:
        return
    tokens = _integers(values, where)
    kept = _kept(record, len(tokens), where)
    for name in given:
        marks = _integers(record[name], f"{where}, {name}")
        is_plain = len(marks) == len(tokens)
        if is_plain:  # nothing predicts the first id, so its mark does not count
            marks, targets = marks[kept], tokens[kept][1:]
            is_shifted = np.array_equal(marks[:-1], targets)
            is_plain = (
                (is_shifted or np.array_equal(marks[1:], targets))
                if name == LABELS
                else bool(marks[1:].all())
            )
        require(
            is_plain,
            f"{where}: {name!r} masks or replaces some targets, but every token of a corpus is trained on and "
            f"scored. To use every token, remove {name!r}",
        )


def is_ids(value: Any) -> bool:
    return isinstance(value, list | np.ndarray) and not isinstance(next(iter(value), 0), str | dict)


def _kept(record: Mapping[str, Any], length: int, where: str) -> np.ndarray | slice:
    if record.get(MASK) is None:
        return slice(None)
    kept = _integers(record[MASK], f"{where}, {MASK}") != 0
    require(len(kept) == length, f"{where}: {MASK} has another length than the ids")
    return kept


def _pieces_of_span(
    path: epath.Path, layout: layouts.Layout, tokenizer: Tokenizer, span: Span
) -> Iterator[tuple[int, Ids]]:
    """Reading starts one id early. The document that this id is in, or ends, is an earlier span's."""
    width = np.dtype(layout.dtype).itemsize
    start, stop = (max(place - layout.header, 0) // width for place in (span.start, span.stop))
    current = None  # the last document that started in the span
    for number, piece in _pieces(path, layout, tokenizer, max(start - 1, 0)):
        if number != current and piece.start >= stop:
            return
        if number or not start:
            current = number
            yield number, piece


def _pieces(
    path: epath.Path, layout: layouts.Layout, tokenizer: Tokenizer, skipped: int = 0
) -> Iterator[tuple[int, Ids]]:
    """Each beside the number of its document, after so many ids are skipped."""
    ends = np.empty(0, int) if layout.ends is None else layout.ends
    number, waiting = 0, Ids(np.empty(0, np.uint16), tokenizer, path, skipped)
    for block in _blocks(path, layout, tokenizer, skipped):
        waiting = Ids(np.concatenate([waiting.tokens, block]), tokenizer, path, waiting.start)
        first, last = ends.searchsorted([waiting.start, waiting.start + len(waiting)], "right")
        # A cut is where a document stops, and where the next starts. A separator is in neither.
        cuts = [(place, place + 1) for place in _boundaries(waiting.tokens, tokenizer)]
        cuts += [(place, place) for place in (ends[first:last] - waiting.start).tolist()]
        start = 0
        for stop, next_start in sorted(cuts):
            if stop > start:
                yield number, waiting[start:stop]
            number, start = number + 1, next_start
        if len(waiting := waiting[start:]) >= _BLOCK:
            yield number, waiting
            waiting = waiting[len(waiting) :]
    if len(waiting):
        yield number, waiting


def _blocks(path: epath.Path, layout: layouts.Layout, tokenizer: Tokenizer, skipped: int) -> Iterator[Tokens]:
    width, done = np.dtype(layout.dtype).itemsize, skipped
    require(
        width != 2 or tokenizer.vocab_size <= 2**16 or rules.version() < rules.LATEST,
        f"{path} has 16-bit ids, which cannot hold the tokenizer's {tokenizer.vocab_size:,} tokens. "
        "Set data.tokenizer to the one that made these ids, or save them with 32 bits",
    )
    with text.opened(path, sniff=False) as file:
        file.read(layout.header)
        if skipped:
            file.seek(layout.header + skipped * width)
        while content := file.read(_BLOCK * width):
            require(len(content) % width == 0, f"{path} is cut short, or is not {8 * width}-bit token ids")
            _check(block := np.frombuffer(content, layout.dtype), tokenizer, str(path), done)
            done += len(block)
            yield block
    require(
        layout.stated in (None, done),
        f"{path} is damaged: it has {done:,} ids, and its {'header' if layout.header else 'index'} "
        f"says {layout.stated or 0:,}",
    )


def _boundaries(tokens: Tokens, tokenizer: Tokenizer) -> list[int]:
    return np.flatnonzero(np.any([tokens == boundary for boundary in tokenizer.boundaries], axis=0)).tolist()


def _integers(values: Any, where: str) -> np.ndarray:
    if isinstance(values, list) and set(map(type, values)) in ({int}, {bool}, set()):
        values = np.array(values or np.empty(0, int))
    is_row = isinstance(values, np.ndarray) and values.ndim == 1 and values.dtype.kind in "iub"
    require(is_row, f"{where}: expected a list of whole numbers, with no gaps and no lists inside it")
    return values


def _check(tokens: Tokens, tokenizer: Tokenizer, where: str, before: int = 0) -> None:
    if len(tokens) and not 0 <= tokens.min() <= tokens.max() < tokenizer.vocab_size:
        place = int(((tokens < 0) | (tokens >= tokenizer.vocab_size)).argmax())
        raise UserError(
            f"{where}: token {before + place + 1:,} has the id {tokens[place]}, outside the tokenizer's 0 to "
            f"{tokenizer.vocab_size - 1}. Set data.tokenizer to the one that made these ids"
        )
