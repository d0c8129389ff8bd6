"""SentencePiece, learned here or supplied."""

import functools
import io
import re
from collections.abc import Iterable, Sequence

import numpy as np
import sentencepiece

from pe_jax.data.tokenizers.base import SPACE, Tokenizer, Tokens
from pe_jax.errors import UserError, require

_WORTH_THREADS = 4096  # characters


class SentencePiece(Tokenizer):
    """A SentencePiece model. One from `train` loses nothing of any text."""

    filename = "tokenizer.model"

    def __init__(self, content: bytes) -> None:
        super().__init__(content)
        self.model = model = sentencepiece.SentencePieceProcessor(model_proto=content)
        self.vocab_size = len(model)
        self.separator = model.bos_id() if model.bos_id() >= 0 else model.eos_id()
        require(
            self.separator >= 0, "the SentencePiece model needs a <s> or </s> token to separate documents"
        )
        self._literal_space = np.array([model.piece_to_id(f"<0x{b:02X}>") for b in SPACE.encode()], np.int32)

    @classmethod
    def train(cls, texts: Iterable[str], vocab_size: int) -> "SentencePiece":
        """Learns byte-pair merges from `texts`, with the settings that make them lossless."""
        model = io.BytesIO()
        # The trainer silently drops a long input, so it gets them in parts.
        parts = (part for text in texts for part in re.findall(r"(?s).{1,800}[^\n]{0,200}", text))
        try:
            sentencepiece.SentencePieceTrainer.train(
                sentence_iterator=parts,
                model_writer=model,
                model_type="bpe",
                vocab_size=vocab_size,
                normalization_rule_name="identity",
                remove_extra_whitespaces=False,
                add_dummy_prefix=False,
                allow_whitespace_only_pieces=True,
                byte_fallback=True,
                eos_id=-1,
                minloglevel=2,
            )
        except (RuntimeError, ValueError) as error:
            reason = str(error).rpartition("] ")[2].partition(" Increase")[0]
            raise UserError(
                f"cannot learn data.vocab_size={vocab_size} tokens from this corpus ({reason}); "
                "change that, or set data.tokenizer=bytes"
            ) from None
        return cls(model.getvalue())

    def encode_batch(self, texts: list[str]) -> list[Tokens]:
        # The model would read its own space symbol as a space, so that symbol is spelled in bytes.
        pieces = [text.split(SPACE) for text in texts]
        flat = [piece for text in pieces for piece in text]
        encode = functools.partial(self.model.encode, return_type="numpy")
        # A list is given a new pool of threads, which takes longer to start than a short text takes to encode.
        encoded = iter(encode(flat) if sum(map(len, flat)) > _WORTH_THREADS else map(encode, flat))
        joined = ([x for _ in text for x in (self._literal_space, next(encoded))][1:] for text in pieces)
        return [np.concatenate(parts).astype(np.int32) for parts in joined]

    def decode(self, tokens: Sequence[int] | Tokens) -> str:
        return self.model.decode(np.asarray(tokens, int).tolist())

    @functools.cached_property
    def _token_bytes(self) -> np.ndarray:
        def spelled(token: int) -> bytes:
            if self.model.is_byte(token):
                return bytes([int(self.model.id_to_piece(token)[1:-1], 16)])
            is_text = not (self.model.is_control(token) or self.model.is_unknown(token))
            return (
                self.model.id_to_piece(token).replace(SPACE, " ") if is_text else self.decode([token])
            ).encode()

        return np.array(list(map(spelled, range(self.vocab_size))), object)

    @property
    def boundaries(self) -> tuple[int, ...]:
        return tuple({self.separator, self.model.eos_id()} - {-1})

    @functools.cached_property
    def byte_lengths(self) -> np.ndarray:
        def length(token: int) -> int:
            if self.model.is_byte(token) or self.model.is_unknown(token):
                return 1
            piece = "" if self.model.is_control(token) else self.model.id_to_piece(token)
            return len(piece.replace(SPACE, " ").encode())

        return np.array([length(token) for token in range(self.vocab_size)], np.int32)
