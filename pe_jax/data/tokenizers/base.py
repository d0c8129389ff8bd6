"""What every tokenizer does."""

import abc
import contextlib
import functools
import re
from collections.abc import Iterable, Sequence

import numpy as np
from etils import epath
from jaxtyping import Int

from pe_jax import storage

Tokens = Int[np.ndarray, "length"]

SPACE = "\u2581"  # how SentencePiece writes a space
PROBE = "  Two  spaces,\ta tab,\n\n\ufb01 \u00e9 \u4e2d \U0001f600 \n"


class Tokenizer(abc.ABC):
    """Text to token numbers and back. `separator` opens every document, and so also ends the one before."""

    filename: str  # what it is called in a run or a prepared set
    vocab_size: int
    separator: int
    eos: str | None = None  # the text of a public model's end-of-sequence token
    stop_strings: tuple[str, ...] = ()  # that end a public model's generation

    def __init__(self, content: bytes) -> None:
        self.content = content

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Tokenizer) and self.content == other.content

    def __hash__(self) -> int:
        return hash(self.content)

    @abc.abstractmethod
    def encode_batch(self, texts: list[str]) -> list[Tokens]:
        """The tokens of each text, with no special ones added, computed in parallel."""

    @abc.abstractmethod
    def decode(self, tokens: Sequence[int] | Tokens) -> str:
        """The text of the tokens. Separators give nothing."""

    @property
    @abc.abstractmethod
    def byte_lengths(self) -> Int[np.ndarray, "vocab_size"]:
        """How many bytes of UTF-8 each token stands for."""

    @property
    def boundaries(self) -> tuple[int, ...]:
        """The tokens that others put between documents: the separator, and any that marks a text's end."""
        return (self.separator,)

    @property
    def text_tokens(self) -> int:
        """The size of the vocabulary, less any last tokens that no text gives."""
        return self.vocab_size

    def has_pieces_of(self, other: "Tokenizer") -> bool:
        """Whether each number stands for the same piece of text in both."""
        return self == other

    def encode(self, text: str) -> Tokens:
        return self.encode_batch([text])[0]

    def encode_within(self, text: str) -> Tokens:
        """The tokens of a text that follows another, so without the space that some tokenizers open one with."""
        for lead in "a0\n" if self._adds_space else "":
            alone, whole = self.encode_batch([lead, lead + text])
            if shared_length(alone, whole) == len(alone):
                return whole[len(alone) :]
        return self.encode(text)

    def encode_pieces(self, texts: Sequence[str], openings: Sequence[bool]) -> list[Tokens]:
        """As `encode_batch`, for pieces of documents, given whether each is the first of its own."""
        if not self._adds_space:
            return self.encode_batch(list(texts))
        return [
            (self.encode if opens else self.encode_within)(x)
            for x, opens in zip(texts, openings, strict=True)
        ]

    def decode_quickly(self, tokens: Tokens) -> str:
        """As `decode`, but for white space at the start. Where each token has its own bytes, it only joins them."""
        if self._token_bytes is not None:
            with contextlib.suppress(UnicodeDecodeError):  # which each library mends in its own way
                return b"".join(self._token_bytes.take(tokens).tolist()).decode()
        return self.decode(tokens)

    @functools.cached_property
    def _token_bytes(self) -> np.ndarray | None:
        """The `bytes` of each token, if they do not depend on its neighbours."""
        return None

    def spell(self, tokens: Sequence[int] | Tokens) -> str:
        """As `decode`, with each special token that has a text, such as "</s>", written out."""
        return self.decode(tokens)

    def count_bytes(self, tokens: Tokens) -> int:
        """The bytes of UTF-8 in the text of some documents, each with its separator."""
        openings = (tokens[:-1] == self.separator) & (tokens[1:] != self.separator)
        return int(self.byte_lengths[tokens].sum() - self._adds_space * openings.sum())

    @functools.cached_property
    def changes_text(self) -> bool:
        """Whether `decode` can give back other text than was encoded."""
        return self.decode(self.encode(PROBE)) != PROBE

    @functools.cached_property
    def _adds_space(self) -> bool:
        return bool(self.byte_lengths[self.encode("a")].sum() == 2)

    def opened(self, tokens: Tokens) -> Tokens:
        """The tokens as a document."""
        return np.insert(tokens, 0, self.separator)

    def spans(self, text: str, tokens: Tokens, spans: Iterable[tuple[int, int]]) -> list[slice]:
        """Which of a text's tokens each span of its characters touches."""
        edges, ends = np.array(list(spans), int).reshape(-1, 2), np.cumsum(self.byte_lengths[tokens])
        if len(ends) and ends[-1] == len(text.encode()) and self.decode(tokens) == text:
            edges = np.flatnonzero(np.frombuffer(text.encode() + b" ", np.uint8) & 0xC0 != 0x80)[
                edges
            ]  # in bytes
            starts = np.searchsorted(ends, edges[:, 0], "right")
            stops = np.searchsorted(ends, edges[:, 1]) + 1
        else:
            before, touched = self._before(text, tokens, edges.ravel())
            starts, stops = before[::2], touched[1::2]
        starts = starts.clip(max=len(tokens) - 1)
        return list(map(slice, starts.tolist(), np.maximum(stops, starts + 1).tolist()))

    def _before(self, text: str, tokens: Tokens, places: np.ndarray) -> np.ndarray:
        """How many tokens end by each place and how many start before it, for a tokenizer that changes text.

        Prefixes are tokenised again: of the place's word if words are tokenised apart, and else of the whole text.
        """
        for pattern in (r"\s*\S+", r"\S+", r"(?s).+"):
            parts = list(re.finditer(pattern, text))
            own = self.encode_batch([part[0] for part in parts])
            if np.array_equal(np.concatenate([tokens[:0], *own]), tokens):
                break
        numbers = np.maximum(np.searchsorted([part.start() for part in parts], places, "right") - 1, 0)
        prefixes = self.encode_batch(
            [text[parts[n].start() : x] for n, x in zip(numbers, places, strict=True)]
        )
        shared = np.array(
            [shared_length(prefix, own[n]) for n, prefix in zip(numbers, prefixes, strict=True)], int
        )
        earlier = np.cumsum([0, *map(len, own)])[numbers] + shared
        return np.stack([earlier, earlier + (shared < list(map(len, prefixes)))])

    def save(self, folder: epath.Path) -> None:
        storage.write(folder / self.filename, self.content)


def shared_length(*sequences: Tokens) -> int:
    """How many tokens all the sequences start with."""
    shortest = min(map(len, sequences))
    agree = (np.stack([tokens[:shortest] for tokens in sequences]) == sequences[0][:shortest]).all(axis=0)
    return int(np.append(agree, False).argmin())
