"""Next-token prediction on Bach's chorales."""

from collections.abc import Iterator, Sequence

import numpy as np
from etils import epath

from pe_jax.data.prepared import content, splits
from pe_jax.data.prepared.writer import Piece
from pe_jax.data.readers import chorales
from pe_jax.data.tokenizers import Symbols
from pe_jax.errors import require
from pe_jax.tasks.symbolic import Sequences


class JSB(Sequences):
    suffixes = (".json",)
    wanted = "the file Jsb16thSeparated.json"
    unused_keys = (*Sequences.unused_keys, "hold_out_every")

    def symbols(self) -> Symbols:
        return chorales.tokenizer()

    def read(self, files: Sequence[epath.Path]) -> Iterator[Piece]:
        """The published folder has the same chorales in several forms. Of those, it takes the separated voices."""
        chosen = [file for file in files if len(files) == 1 or "separated" in file.name.lower()]
        require(len(chosen) == 1, f"name one file of chorales, not {len(files)}, such as {files[0]}")
        pieces = list(chorales.read(chosen[0]))
        found = content.of_music("jsb", (piece.tokens for piece in pieces), self.symbols())
        places = splits.separated(*found, np.array([splits.NAMES.index(piece.split) for piece in pieces]))
        return (piece for piece, place in zip(pieces, places, strict=True) if place != splits.NOWHERE)

    def read_held_out(self, files: Sequence[epath.Path]) -> Iterator[Piece]:
        """A file has splits of its own, and its training split is not for scoring."""
        return (piece for piece in self.read(files) if piece.split != "train")
