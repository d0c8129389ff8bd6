"""Tokenises a corpus once, in bounded memory, into a cached `Dataset`."""

import dataclasses
import itertools
import random
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from etils import epath

from pe_jax import storage
from pe_jax.data import cache, conllu, corpus, dataset, parsers, tagging, text, tokenizers
from pe_jax.data.dataset import Dataset
from pe_jax.data.tokenizers import Tokenizer
from pe_jax.errors import require, require_choice, require_positive

_DEFAULT_VOCAB_SIZE = 1024
_BATCH = 1 << 22  # characters that are tokenised at once
_SAMPLE = 1 << 24  # characters, at most, that a tokenizer is learned from

Labelled = Iterator[tuple[str, corpus.Document]]  # each document beside the name of its split


@dataclasses.dataclass(frozen=True)
class DataConfig:
    """The `data` section of a config. docs/data.md describes each key."""

    path: str | None = None
    validation_path: str | None = None
    hold_out_every: int = 10
    text_field: str = "text"
    tokenizer: str = "sentencepiece"
    vocab_size: int | None = None
    parser: str | None = None
    tags: str = "parsed"
    cache_dir: str | None = None

    def __post_init__(self) -> None:
        require_positive("data", self, "vocab_size")
        require_choice("data.tags", self.tags, tagging.FORMS)
        require(self.hold_out_every >= 2, f"data.hold_out_every must be 2 or more, not {self.hold_out_every}")
        require(self.path != "", "data.path is empty; leave it out to train on Python's standard library")

    def origin(self, kind: str) -> dict[str, Any]:
        """What a prepared set records: which tasks it suits, and the settings that cannot change any more."""
        keys = "validation_path", "hold_out_every", "text_field", "tokenizer", "parser"
        return {"kind": kind} | {key: getattr(self, key) for key in keys}

    def require_unset(self, reason: str, *keys: str) -> None:
        """Raises if one of `keys`, which would have no effect, was given a value."""
        for key in keys:
            require(getattr(self, key) == getattr(DataConfig, key), f"data.{key} cannot apply: {reason}")


def vocab_size(config: DataConfig) -> int:
    """The size of the vocabulary, found without reading the corpus."""
    if config.vocab_size is not None:
        return config.vocab_size
    if is_prepared(config.path):
        return tokenizers.stored(storage.path(config.path or "")).vocab_size
    if config.tokenizer == "sentencepiece":
        return _DEFAULT_VOCAB_SIZE
    return tokenizers.supplied(config.tokenizer).vocab_size


def prepare(config: DataConfig) -> Dataset:
    """The corpus as the splits "train" and "validation". The work is done only if the cache lacks it."""
    if is_prepared(config.path):
        return opened(config, "text")

    files = corpus.files(config.path)
    held_out = [] if config.validation_path is None else corpus.files(config.validation_path)
    if held_out:
        config.require_unset("data.validation_path is given", "hold_out_every")
    if not any(text.suffix(path) in corpus.WITH_FIELDS for path in files + held_out):
        config.require_unset("the corpus has no JSON Lines or Parquet", "text_field")
    require(not set(files) & set(held_out), "data.path and data.validation_path share files")

    def documents() -> Labelled:
        if not held_out:
            return _split(config, files)
        return itertools.chain(_label(config, files, "train"), _label(config, held_out, "validation"))

    return _cached(
        config,
        (files, held_out),
        *tokenizer_for(
            config, lambda: sample(p for split, own in documents() if split == "train" for p in own)
        ),
        documents,
    )


def opened(config: DataConfig, kind: str) -> Dataset:
    """The prepared set at `data.path`. A key that made it may be left out, or given as it was."""
    found = Dataset(storage.path(config.path or ""))
    theirs = found.origin.get("kind", "something else")
    require(theirs == kind, f"{config.path} was prepared as {theirs}, and this task needs {kind}")
    changed = [key for key, value in config.origin(kind).items() if value != found.origin[key]]
    if found.syntax and config.parser == found.syntax["parser"]:
        changed = [key for key in changed if key != "parser"]
    config.require_unset(f"{config.path} is prepared already", *changed)
    check_vocab_size(config, found.tokenizer)
    return tagging.control(found, config.tags, config.cache_dir)


def tokenizer_for(
    config: DataConfig, texts: Callable[[], Iterable[str]]
) -> tuple[object, Callable[[], Tokenizer]]:
    """What identifies the config's tokenizer, and what makes it: from `texts`, if it is to be learned."""
    if config.tokenizer == "sentencepiece":
        return vocab_size(config), lambda: tokenizers.SentencePiece.train(texts(), vocab_size(config))
    check_vocab_size(config, tokenizer := tokenizers.supplied(config.tokenizer))
    return tokenizer.content, lambda: tokenizer


def prepare_held_out(config: DataConfig, tokenizer: Tokenizer) -> Dataset:
    """The whole corpus as the split "validation", to evaluate a model that has this tokenizer."""
    if is_prepared(config.path):
        prepared = Dataset(storage.path(config.path or ""))
        same = prepared.tokenizer.content == tokenizer.content
        require(same, f"{config.path} was prepared with another tokenizer than the model's")
        return tagging.control(prepared, config.tags, config.cache_dir)
    files = corpus.files(config.path)
    return _cached(config, ([], files), tokenizer.content, lambda: tokenizer, lambda: _label(config, files))


def is_prepared(path: str | None) -> bool:
    return path is not None and dataset.exists(storage.path(path))


def check_vocab_size(config: DataConfig, tokenizer: Tokenizer) -> None:
    require(
        config.vocab_size in (None, tokenizer.vocab_size),
        f"data.vocab_size is {config.vocab_size}, but the tokenizer has {tokenizer.vocab_size} tokens",
    )


def _cached(
    config: DataConfig,
    sources: tuple[list[epath.Path], ...],
    tokenizer_identity: object,
    make_tokenizer: Callable[[], Tokenizer],
    documents: Callable[[], Labelled],
) -> Dataset:
    files, parser = [*sources[0], *sources[1]], parsers.find(config.parser) if config.parser else None
    has_trees = any(map(conllu.is_named, files))
    require(
        not (has_trees and parser and parser.identity != parsers.CONLLU),
        f"{config.path} has trees of its own, which would be mixed with those of {config.parser}",
    )

    def write(writer: dataset.Writer, tokenizer: Tokenizer) -> None:
        tagger = tagging.Tagger(tokenizer, parser) if parser or has_trees else None
        _write(writer, tokenizer, documents(), tagger)
        if tagger:
            tagger.describe(writer)

    recipe = (
        len(sources[0]),
        config.hold_out_every,
        config.text_field,
        tokenizer_identity,
        parser and parser.recipe,
    )
    name, columns = config.path or "Python's standard library", tagging.COLUMN if parser or has_trees else {}
    found = cache.get(
        config.cache_dir, name, files, recipe, make_tokenizer, write, config.origin("text"), **columns
    )
    return tagging.control(found, config.tags, config.cache_dir)


def _label(config: DataConfig, files: list[epath.Path], split: str = "validation") -> Labelled:
    documents = corpus.documents(files, config.text_field)
    first = next(documents, None)
    require(
        first is not None,
        f"the corpus is empty: there is no text in {files[0]}{' or beside it' * (len(files) > 1)}",
    )
    return ((split, document) for document in itertools.chain([first or ()], documents))


def _split(config: DataConfig, files: list[epath.Path]) -> Labelled:
    """Holds out the second document and every nth after it, or the end of one that is alone, but not half a tree."""
    every = config.hold_out_every
    if len(list(itertools.islice(_label(config, files), 2))) > 1:
        for index, (_, document) in enumerate(_label(config, files)):
            yield "validation" if index % every == 1 else "train", document
        return

    def pieces() -> Iterator[tuple[int, str]]:  # each beside the characters that precede it
        start = 0
        for piece in next(_label(config, files))[1]:
            yield start, piece
            start += len(piece)

    length = sum(len(piece) for _, piece in pieces())
    cut = length - length // every
    cut = next((start for start, x in pieces() if start + len(x) > cut and isinstance(x, corpus.Parsed)), cut)
    require(cut, f"{files[0]} has too few sentences to hold any out")
    yield "train", (x if start + len(x) <= cut else x[: cut - start] for start, x in pieces() if start < cut)
    yield (
        "validation",
        (x if start >= cut else x[cut - start :] for start, x in pieces() if start + len(x) > cut),
    )


def sample(pieces: Iterable[str]) -> list[str]:
    """An even random sample of some text: whenever it outgrows its limit, half is dropped."""
    rng, kept, size, share = random.Random(0), [], 0, 1.0
    for piece in pieces:
        if (lot := rng.random()) < share:
            kept.append((lot, piece))
            size += len(piece)
        if size > _SAMPLE:
            share /= 2
            kept = [(lot, piece) for lot, piece in kept if lot < share]
            size = sum(len(piece) for _, piece in kept)
    return [piece for _, piece in kept]


def _write(
    writer: dataset.Writer, tokenizer: Tokenizer, documents: Labelled, tagger: tagging.Tagger | None
) -> None:
    pieces = (
        (split, index == 0, piece) for split, document in documents for index, piece in enumerate(document)
    )
    for batch in _batches(pieces):
        splits, openings, texts = zip(*batch, strict=True)
        encoded = tokenizer.encode_batch(list(texts))
        tags = tagger.tags(texts, encoded) if tagger else itertools.repeat(None)
        writer.add_pieces(map(dataset.Piece, splits, openings, encoded, tags), tokenizer.separator)


def _batches(pieces: Iterator[tuple[str, bool, str]]) -> Iterator[list[tuple[str, bool, str]]]:
    batch, size = [], 0
    for piece in pieces:
        batch.append(piece)
        size += len(piece[2])
        if size >= _BATCH:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch
