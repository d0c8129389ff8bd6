"""Data that is tokenised already: flat files of ids, such as nanoGPT's `train.bin`, and rows of ids."""

import dataclasses
import itertools
import logging
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from etils import epath

from pe_jax import storage
from pe_jax.data import split_names, text
from pe_jax.data.tokenizers import Tokenizer, Tokens
from pe_jax.errors import UserError, require

log = logging.getLogger(__name__)

_BLOCK = 1 << 20  # ids that are read at once; only a document longer than this comes in pieces
_HEADER = 1024  # bytes, in llm.c's files: a magic number, a version and the count of ids, as int32
_WIDTHS = {20240520: "<u2", 20240801: "<u4"}  # by that magic number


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
        return self.tokenizer.decode(self.tokens)


class Layout(NamedTuple):
    """Where a flat file has its ids: after `header` bytes. `stated` is how many that header says."""

    dtype: str
    header: int = 0
    stated: int | None = None


def is_flat(path: epath.Path) -> bool:
    return text.suffix(path) == ".bin"


def can_map(paths: Sequence[epath.Path], cache_dir: str | None) -> bool:
    """A set in a bucket holds its own tokens, since it is for other machines too."""
    is_local = all(map(storage.is_local, [*paths, cache_dir or ""]))
    return is_local and all(path.suffix.lower() == ".bin" for path in paths)


def without_sources(files: Sequence[epath.Path]) -> list[epath.Path]:
    """A `train.bin` and its `val.bin` lie beside the text and the script that made them, which are not data."""
    flat = list(filter(is_flat, files))
    if len(flat) in (0, len(files)) or split_names.published(flat) is None:
        return list(files)
    others = ", ".join(path.name for path in files if not is_flat(path))
    log.info("Reading only the .bin files beside %s, and not %.200s", flat[0], others)
    return flat


def layout(path: epath.Path, vocab_size: int) -> Layout:
    """With no header, the ids are as wide as their first ones allow: 16-bit ids, read in pairs, are too large."""
    with text.opened(path, sniff=False) as file:
        head = file.read(1 << 16)
    magic, _, count = np.frombuffer(head[:12].ljust(12, b"\0"), "<i4").tolist()
    if magic in _WIDTHS:
        return Layout(_WIDTHS[magic], _HEADER, count)
    for dtype in ("<u8", "<u4"):
        is_whole = len(head) % np.dtype(dtype).itemsize == 0
        if is_whole and np.frombuffer(head, dtype).max(initial=0) < max(vocab_size, 2**16):
            return Layout(dtype)
    return Layout("<u2" if vocab_size <= 2**16 else _wider(head))


def of_file(path: epath.Path, tokenizer: Tokenizer) -> Iterator[Iterator[Ids]]:
    """The documents of a flat file."""
    numbered = itertools.groupby(_pieces(path, tokenizer), lambda each: each[0])
    return ((piece for _, piece in own) for _, own in numbered)


def of_row(values: Any, mask: Any, tokenizer: Tokenizer, where: str) -> Iterator[list[Ids]]:
    """The documents of a row, less the padding that its `attention_mask` marks. It may be packed with several."""
    tokens = _integers(values, where)
    if mask is not None:
        kept = _integers(mask, f"{where}, attention_mask") != 0
        require(len(kept) == len(tokens), f"{where}: attention_mask has another length than the ids")
        tokens = tokens[kept]
    _check(tokens, tokenizer, where)
    spans = itertools.pairwise([-1, *_boundaries(tokens, tokenizer), len(tokens)])
    return ([Ids(tokens[before + 1 : stop], tokenizer)] for before, stop in spans if stop > before + 1)


def _wider(head: bytes) -> str:
    """For a vocabulary that needs 32 bits. No vocabulary needs over 24, so larger ids are pairs of 16-bit ones."""
    return "<u4" if np.frombuffer(head[: len(head) // 4 * 4], "<u4").max(initial=0) < 2**24 else "<u2"


def _pieces(path: epath.Path, tokenizer: Tokenizer) -> Iterator[tuple[int, Ids]]:
    """Each beside the number of its document."""
    number, waiting = 0, Ids(np.empty(0, np.uint16), tokenizer, path)
    for block in _blocks(path, tokenizer):
        waiting, before = Ids(np.concatenate([waiting.tokens, block]), tokenizer, path, waiting.start), -1
        for boundary in _boundaries(waiting.tokens, tokenizer):
            if boundary > before + 1:
                yield number, waiting[before + 1 : boundary]
            number, before = number + 1, boundary
        if len(waiting := waiting[before + 1 :]) >= _BLOCK:
            yield number, waiting
            waiting = waiting[len(waiting) :]
    if len(waiting):
        yield number, waiting


def _blocks(path: epath.Path, tokenizer: Tokenizer) -> Iterator[Tokens]:
    dtype, header, count = layout(path, tokenizer.vocab_size)
    width, done = np.dtype(dtype).itemsize, 0
    with text.opened(path, sniff=False) as file:
        file.read(header)
        while content := file.read(_BLOCK * width):
            require(len(content) % width == 0, f"{path} is cut short, or is not {8 * width}-bit token ids")
            _check(block := np.frombuffer(content, dtype), tokenizer, str(path), done)
            done += len(block)
            yield block
    require(
        count in (None, done), f"{path} is damaged: it has {done:,} ids, and its header says {count or 0:,}"
    )


def _boundaries(tokens: Tokens, tokenizer: Tokenizer) -> list[int]:
    return np.flatnonzero(np.any([tokens == each for each in tokenizer.boundaries], axis=0)).tolist()


def _integers(values: Any, where: str) -> np.ndarray:
    if isinstance(values, list) and set(map(type, values)) <= {int}:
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
