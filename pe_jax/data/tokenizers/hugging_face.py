"""A `tokenizer.json` of Hugging Face's."""

import functools
import itertools
import json
import re
from collections.abc import Iterable, Sequence

import numpy as np

from pe_jax import values
from pe_jax.data import hub
from pe_jax.data.tokenizers import classes, published
from pe_jax.data.tokenizers.base import SPACE, Tokenizer, Tokens
from pe_jax.errors import UserError, optional

# A byte-level tokenizer writes a printable byte as itself, and each other byte as the next character from U+0100 on.
_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_BYTE_OF = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(256 + number): byte for number, byte in enumerate(sorted(set(range(256)) - set(_PRINTABLE)))
}


class HuggingFace(Tokenizer):
    """A `tokenizer.json`, such as GPT-2's.

    Any token can separate the documents of a new model, so it is picked by name. A public model's is its own,
    and where that is another, `content` holds its number as "separator" in the section "model".
    """

    filename = published.SPEC
    _SEPARATORS = ("<|endoftext|>", "<|begin_of_text|>", "<s>", "<bos>", "[CLS]", "</s>", "<eos>")
    _ENDS = ("<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>", "[SEP]")

    def __init__(self, content: bytes, model_name: str | None = None) -> None:
        """`model_name` is the public model that is to read the tokens, as `hub` takes it."""
        super().__init__(content)
        self._spec = json.loads(content) | {"truncation": None, "padding": None}
        stated = self._spec["model"].pop("separator", None)
        model = optional("tokenizers", "hf").Tokenizer.from_str(json.dumps(self._spec))
        # In a text, "<|endoftext|>" is text. From version 1 that is an argument, of a compiled tokenizer.
        if hasattr(model, "compile"):
            model = model.compile()
            self._encode = functools.partial(model.encode_batch, encode_special_tokens=True)
        else:
            model.encode_special_tokens, self._encode = True, model.encode_batch_fast
        self._model = model
        self.vocab_size = model.get_vocab_size()
        self._is_special = {added["id"]: added["special"] for added in self._spec.get("added_tokens", [])}
        falls_back = "ByteFallback" in str(self._spec.get("decoder"))
        self._byte_tokens = [model.token_to_id(f"<0x{byte:02X}>") for byte in range(256 * falls_back)]
        self._goes_on = self._spec["model"].get("continuing_subword_prefix")  # WordPiece's "##"
        if self._goes_on:
            self._adds_space = False
        self._bytes = {token: byte for byte, token in enumerate(self._byte_tokens)}

        separator = usual = self.first([stated, *self._SEPARATORS, self.opening()])
        if model_name is not None:
            given, strings = _ends(model_name), hub.generation_settings(model_name).get("stop_strings")
            separator = self.first([self.opening(), *given["bos"], *given["eos"], usual])
            self.eos = None if (eos := self.first(given["eos"])) is None else self.spell([eos])
            strings = [strings] if isinstance(strings, str) else strings or []
            self.stop_strings = values.convert(tuple[str, ...], strings, "stop_strings")
        if separator is None:
            raise UserError(f"the tokenizer needs one of {', '.join(self._SEPARATORS)} to separate documents")
        self.separator = separator
        if separator != usual:
            spec = json.loads(content)
            self.content = json.dumps(spec | {"model": spec["model"] | {"separator": separator}}).encode()

    def encode_batch(self, texts: list[str]) -> list[Tokens]:
        return [np.array(e.ids, np.int32) for e in self._encode(texts, add_special_tokens=False)]

    def decode(self, tokens: Sequence[int] | Tokens) -> str:
        is_special = self._is_special.get
        return self.spell([token for token in np.asarray(tokens, int).tolist() if not is_special(token)])

    @functools.cached_property
    def boundaries(self) -> tuple[int, ...]:
        ends = map(self._model.token_to_id, [*self._ENDS, *filter(None, [self.eos])])
        return tuple({self.separator, *filter(self._is_special.get, ends)})

    def spell(self, tokens: Sequence[int] | Tokens) -> str:
        if not self._bytes:
            return self._model.decode(list(map(int, tokens)), skip_special_tokens=False)
        # The library gives U+FFFD for every byte of a run if one is out of place, so runs are made valid first.
        mended: list[int] = []
        for is_byte, run in itertools.groupby(map(int, tokens), self._bytes.__contains__):
            if is_byte:
                valid = bytes(map(self._bytes.__getitem__, run)).decode(errors="replace").encode()
                run = map(self._byte_tokens.__getitem__, valid)
            mended += [token for token in run if token is not None]
        return self._model.decode(mended, skip_special_tokens=False)

    @functools.cached_property
    def _token_bytes(self) -> np.ndarray | None:
        if (self._spec.get("decoder") or {}).get("type") != "ByteLevel":
            return None

        def spelled(token: int) -> bytes:
            piece = "" if self._is_special.get(token) else self._model.id_to_token(token) or ""
            is_bytes = all(map(_BYTE_OF.__contains__, piece))  # as an added token need not be
            return bytes(map(_BYTE_OF.__getitem__, piece)) if is_bytes else piece.encode()

        return np.array(list(map(spelled, range(self.vocab_size))), object)

    @property
    def text_tokens(self) -> int:
        own = (
            n for n in reversed(range(self.vocab_size)) if n == self.separator or not self._is_special.get(n)
        )
        return next(own) + 1

    @functools.cached_property
    def byte_lengths(self) -> np.ndarray:
        byte_level = "ByteLevel" in str(self._spec.get("decoder"))  # a character of a piece is then a byte

        def length(token: int) -> int:
            piece = "" if self._is_special.get(token) else self._model.id_to_token(token) or ""
            if byte_level:
                # An added token is plain text.
                return len(piece.encode() if token in self._is_special else piece)
            if self._goes_on and piece:  # a word's first piece stands for the space before it too
                is_spaced = re.match(r"[^\W\u2e80-\uffff]", piece) is not None  # not a mark, nor CJK
                return len(piece.removeprefix(self._goes_on).encode()) + is_spaced
            return 1 if re.fullmatch("<0x..>", piece) else len(piece.replace(SPACE, " ").encode())

        return np.array([length(token) for token in range(self.vocab_size)], np.int32)

    def has_pieces_of(self, other: Tokenizer) -> bool:
        """They may still prepare a text differently."""
        if not isinstance(other, HuggingFace):
            return False
        return all(
            self._spec["model"].get(key) == other._spec["model"].get(key) for key in ("vocab", "merges")
        )

    def opening(self) -> int | None:
        """The token that the file itself puts before every text."""
        own = self._spec["model"]  # a list of words with none for the unknown raises at any other
        is_closed = own.get("type") == "WordLevel" and own["unk_token"] not in own["vocab"]
        text = self._model.id_to_token(self.vocab_size - 1) if is_closed else "a"
        plain, whole = (list(self._encode([text], add_special_tokens=adds)[0].ids) for adds in (False, True))
        return whole[0] if whole[: len(plain)] != plain else None

    def first(self, candidates: Iterable[object]) -> int | None:
        """The first that is the text or the number of a token."""
        numbers = (self._model.token_to_id(each) if isinstance(each, str) else each for each in candidates)
        return next((n for n in numbers if isinstance(n, int) and 0 <= n < self.vocab_size), None)


def _ends(model_name: str) -> dict[str, list[object]]:
    """What a model's files give for "bos" and for "eos": the tokenizer's text, and then the config's numbers."""
    settings, config = published.stated_settings(model_name), hub.settings(hub.file(model_name, hub.CONFIG))

    def candidates(role: str) -> list[object]:
        numbers = config.get(f"{role}_token_id")
        text = classes.text_of(settings.get(f"{role}_token"))
        return [text, *numbers] if isinstance(numbers, list) else [text, numbers]

    return {role: candidates(role) for role in ("bos", "eos")}
