"""What tasks share whose tokens are fixed symbols rather than text: music, DNA and made-up problems."""

import abc
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import ClassVar

import numpy as np
from etils import epath

from pe_jax.data import prepare, tokenizers
from pe_jax.data.config import DataConfig
from pe_jax.data.prepared import cache
from pe_jax.data.prepared.dataset import Dataset, Split
from pe_jax.data.prepared.writer import Piece, Writer
from pe_jax.data.readers import records, split_names
from pe_jax.data.tokenizers import Symbols, Tokenizer
from pe_jax.digests import sha256
from pe_jax.errors import UserError, require
from pe_jax.tasks.base import Task
from pe_jax.tasks.language import Language


class Symbolic(Task):
    """A task with a vocabulary of its own."""

    unused_keys: ClassVar[tuple[str, ...]] = ("validation_path", "text_field", "parser", "tags")
    is_separated: ClassVar[bool] = True  # or else what training has is left out when the set is opened

    @abc.abstractmethod
    def symbols(self) -> Symbols: ...

    @functools.cached_property
    def vocab_size(self) -> int:
        return self.data.vocab_size or self.symbols().vocab_size

    def prepared(
        self, files: Sequence[epath.Path], recipe: object, pieces: Callable[[], Iterator[Piece]]
    ) -> Dataset:
        """The set of `pieces`, from the cache if it has been made from these files by this recipe."""
        symbols, name = self.symbols(), self.config.name
        prepare.check_vocab_size(self.data, symbols)
        if self.data.tokenizer != DataConfig.tokenizer:  # as it is in a run that starts from another
            same = tokenizers.supplied(self.data.tokenizer).content == symbols.content
            require(same, f"data.tokenizer cannot apply: task={name} has symbols of its own")

        def write(writer: Writer, _: Tokenizer) -> None:
            writer.notes["separated"] = self.is_separated
            writer.add_pieces(pieces(), symbols.separator)

        identity = name, symbols.content, recipe
        return cache.get(
            self.data.cache_dir,
            f"the data of task={name}",
            files,
            identity,
            lambda: symbols,
            write,
            self.data.origin(name),
        )

    def sampled(self, sample: Sequence[Piece]) -> Dataset:
        """The set of a task that makes up its examples: a sample, whose hash shows if their making has changed."""
        digest = sha256(repr([piece.tokens.tolist() for piece in sample]))
        return self.prepared([], digest, lambda: iter(sample))


class Sequences(Symbolic, Language):
    """Next-token prediction on files that are not text. A subclass says how to read them.

    Such corpora are often small and are read many times, so each window starts at a random place.
    """

    evaluations = ("perplexity",)
    suffixes: ClassVar[tuple[str, ...]]  # of the files to take from a folder
    wanted: ClassVar[str]  # what data.path should be

    @abc.abstractmethod
    def read(self, files: Sequence[epath.Path]) -> Iterator[Piece]:
        """The documents, in the splits "train", "validation" and, if there are enough, "test"."""

    def read_held_out(self, files: Sequence[epath.Path]) -> Iterator[Piece]:
        """The documents of files that training did not see. Their splits are ignored."""
        return self.read(files)

    def recipe(self, files: Sequence[epath.Path]) -> object:
        """All that `read` depends on besides the files themselves."""
        return self.data.hold_out_every

    def find_dataset(self) -> Dataset:
        if (path := self.data.corpus) is None:
            raise UserError(f"task={self.config.name} needs data.path: {self.wanted}")
        if prepare.is_prepared(path):
            found = prepare.opened(self.data, self.config.name)
            require(
                found.tokenizer.vocab_size == self.vocab_size,
                f"{path} was prepared with other options of the task",
            )
            return found
        files = records.files(path, *self.suffixes)
        return self.prepared(
            files, (split_names.published(files), self.recipe(files)), lambda: self._checked(self.read(files))
        )

    def held_out(self, path: str, tokenizer: Tokenizer, split: str = "validation") -> Split:
        if prepare.is_prepared(path):
            return super().held_out(path, tokenizer, split)
        files = split_names.for_scoring(records.files(path, *self.suffixes), split)

        def pieces() -> Iterator[Piece]:
            return (piece._replace(split="validation") for piece in self.read_held_out(files))

        found = self.prepared(files, ("held out", self.recipe(files)), pieces).splits
        require(found, f"{path} has nothing to score")
        return found["validation"]

    def windows(self, split: str, indices: Sequence[int], keys: Iterable[np.random.Generator]) -> np.ndarray:
        return self.random_windows(split, indices, keys)

    def _checked(self, pieces: Iterator[Piece]) -> Iterator[Piece]:
        missing = {"train", "validation"}
        for piece in pieces:
            missing.discard(piece.split)
            yield piece
        require(
            not missing,
            f"{self.data.path} leaves nothing for the {' or '.join(sorted(missing))} split, copies aside",
        )
