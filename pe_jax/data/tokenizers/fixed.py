"""Tokenizers that need no learning: bytes, and a list of symbols."""

import json
import re
from collections.abc import Iterable, Sequence

import numpy as np

from pe_jax.data import dna
from pe_jax.data.tokenizers.base import Tokenizer, Tokens
from pe_jax.errors import UserError


class Bytes(Tokenizer):
    """One token for each byte of UTF-8."""

    filename, vocab_size, separator = "tokenizer.bytes", 257, 256

    def __init__(
        self, content: bytes = b"One token for each byte of UTF-8; 256 separates documents.\n"
    ) -> None:
        super().__init__(content)

    def encode_batch(self, texts: list[str]) -> list[Tokens]:
        return [np.frombuffer(text.encode(), np.uint8).astype(np.int32) for text in texts]

    def decode(self, tokens: Sequence[int] | Tokens) -> str:
        numbers = np.asarray(tokens, int)
        if not ((numbers >= 0) & (numbers < self.vocab_size)).all():
            raise ValueError(f"the tokens of bytes are from 0 to {self.vocab_size - 1}")
        return numbers[numbers != self.separator].astype(np.uint8).tobytes().decode(errors="replace")

    @property
    def byte_lengths(self) -> np.ndarray:
        return (np.arange(self.vocab_size) != self.separator).astype(np.int32)


class Symbols(Tokenizer):
    """A fixed list of symbols, such as pitches or 6-mers. Token 0 is the separator, and they follow it.

    As text, spaced symbols are words, and each counts as one byte. Others run together, and the longest wins.
    """

    filename, separator = "tokenizer.symbols", 0
    changes_text = _adds_space = False

    def __init__(self, content: bytes) -> None:
        super().__init__(content)
        spec = json.loads(content)
        self.symbols: list[str] = ["", *spec["symbols"]]
        self.vocab_size, self.gap = len(self.symbols), " " if spec["spaced"] else ""
        self._numbers = {symbol: number for number, symbol in enumerate(self.symbols)}
        longest_first = sorted((each for each in self.symbols if len(each) > 1), key=len, reverse=True)
        self.pattern = r"\S+" if self.gap else "|".join([*map(re.escape, longest_first), r"\S"])

    @classmethod
    def of(cls, symbols: Iterable[str], *, spaced: bool = False) -> "Symbols":
        return cls(json.dumps({"spaced": spaced, "symbols": list(symbols)}).encode())

    def encode_batch(self, texts: list[str]) -> list[Tokens]:
        if self.symbols[1:] == dna.SYMBOLS:
            return list(map(dna.encode, texts))
        return [np.array(self.numbers(text), np.int32) for text in texts]

    def numbers(self, text: str) -> list[int]:
        """The tokens of one text, as a list."""
        is_letters = self.pattern == r"\S"
        try:
            found = "".join(text.split()) if is_letters else re.findall(self.pattern, text)
            return list(map(self._numbers.__getitem__, found))
        except KeyError as error:
            some = ", ".join(map(repr, self.symbols[1:5]))
            raise UserError(f"this model has no symbol {error}: it has {some} and the like") from None

    def decode(self, tokens: Sequence[int] | Tokens) -> str:
        return self.gap.join(self.symbols[token] for token in tokens if token != self.separator)

    @property
    def byte_lengths(self) -> np.ndarray:
        return np.array([bool(symbol) if self.gap else len(symbol) for symbol in self.symbols], np.int32)
