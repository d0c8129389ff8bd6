"""Tokenises a corpus once, in bounded memory, into a cached `Dataset`."""

import contextlib
import dataclasses
import itertools
import random
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from etils import epath

from pe_jax import storage
from pe_jax.data import per_token, rules, tokenizers
from pe_jax.data.config import DataConfig
from pe_jax.data.prepared import assembly, cache, dataset, division, parts, shards, tagging, workers
from pe_jax.data.prepared.dataset import Dataset
from pe_jax.data.prepared.division import Files, Labelled
from pe_jax.data.prepared.fingerprints import Fingerprints
from pe_jax.data.prepared.splits import NOWHERE, TEST, TRAIN, VALIDATION
from pe_jax.data.prepared.writer import Piece, Writer, create
from pe_jax.data.readers import conllu, corpus, parsers, rows, split_names, tokenised
from pe_jax.data.tokenizers import Tokenizer
from pe_jax.errors import require

_DEFAULT_VOCAB_SIZE = 1024
_BATCH = 1 << 22  # characters that are tokenised at once
_SAMPLE = 1 << 24  # characters, at most, that a tokenizer is learned from


def vocab_size(config: DataConfig) -> int:
    """The size of the vocabulary, found without reading the corpus."""
    if config.vocab_size is not None:
        return config.vocab_size
    for path in filter(is_prepared, config.paths):
        return tokenizers.stored(storage.path(path)).vocab_size
    if config.tokenizer == "sentencepiece":
        return _DEFAULT_VOCAB_SIZE
    return tokenizers.supplied(config.tokenizer).vocab_size


class Corpus:
    """The files of one corpus to train on, each in its split.

    Attributes:
        unused: The keys that it has no use for, each with the reason. They have their defaults in `config`.
    """

    def __init__(self, config: DataConfig) -> None:
        found, self.unused = _files(config.corpus), {}
        given = (
            split_names.for_scoring(_files(config.validation_path))
            if config.validation_path is not None
            else []
        )
        if rules.version() == rules.LATEST:  # the key says a file's split, where its name does not
            unnamed = {path for path in given if split_names.said_by(path.name)[0] == NOWHERE}
            found = [path for path in found if path not in unnamed] or found
        named = split_names.for_training(found) if config.path else [TRAIN] * len(found)
        files = list(zip(found, named, strict=True))
        if config.validation_path is not None:
            self.unused["hold_out_every"] = "data.validation_path is given"
            files = [(x, split) for x, split in files if split == TRAIN or (split == TEST and x not in given)]
            files += [(file, VALIDATION) for file in given]
        elif VALIDATION in named:
            self.unused["hold_out_every"] = f"{config.path} has a published validation split"
        if not any(rows.has_fields(path) for path, _ in files):
            self.unused["text_field"] = "the corpus has no JSON Lines, Parquet or Arrow"
        self.config = dataclasses.replace(config, **{key: getattr(DataConfig, key) for key in self.unused})
        self.files = sorted(files, key=lambda each: each[1])
        self._sampled: division.Divided | None = None  # how it was divided, for a tokenizer to be learned

    def recipe(self, tokenizer_identity: object) -> tuple:
        """What a set depends on, besides the files and its parser."""
        return _recipe(self.config, self.files, tokenizer_identity)

    def sample(self, share: float = 1.0) -> list[str]:
        """Training text to learn a tokenizer from: this share of the most that one takes."""
        with self._divided(None) as (self._sampled, _):
            documents = self._sampled.documents()
        return sample((str(x) for split, pieces in documents if split == "train" for x in pieces), share)

    def prepared(self, tokenizer_identity: object, make_tokenizer: Callable[[], Tokenizer]) -> Dataset:
        return _cached(self.config, self.files, tokenizer_identity, make_tokenizer, self._build)

    def _build(
        self, target: epath.Path, tokenizer: Tokenizer, tagger: tagging.Tagger | None, finish: assembly.Fill
    ) -> None:
        with self._divided(tokenizer) as (divided, pool):
            if tagger:
                _stream(target, tokenizer, tagger, divided.documents, divided.fingerprints(), finish)
            elif tokenised.can_map([path for path, _ in self.files], self.config.cache_dir):
                assembly.map_files(target, divided, tokenizer, finish, pool)
            else:
                assembly.copy(target, divided, tokenizer, finish, pool)

    @contextlib.contextmanager
    def _divided(self, tokenizer: Tokenizer | None) -> Iterator[tuple[division.Divided, workers.Workers]]:
        """The corpus in its splits, and the workers that divided it. `tokenizer` made any ids that it has."""
        files = shards.listed(self.files)
        folder = cache.root(self.config.cache_dir) / shards.FOLDER
        with workers.Workers(folder, sum(file.size for file in files)) as pool:
            if workers.on_every_host(self._sampled is not None) and self._sampled:
                yield self._sampled.for_workers(pool), pool
                return
            portable = None if tokenizer is None else shards.Portable.of(tokenizer)
            scanned = shards.scan(files, self.config.text_field, portable, pool)
            yield division.divide(self.config, self.files, scanned, pool), pool


def prepare(config: DataConfig) -> Dataset:
    """The corpus as the splits "train", "validation" and any published "test". It is made once, and cached."""
    if is_prepared(config.corpus):
        return opened(config, "text")
    found = Corpus(config)
    for key, reason in found.unused.items():
        config.require_unset(reason, key)
    return found.prepared(*tokenizer_for(config, found.sample))


def opened(config: DataConfig, kind: str) -> Dataset:
    """The prepared set at `data.path`. A key that made it may be left out, or given as it was."""
    found = Dataset(storage.path(config.corpus or ""))
    theirs = found.origin.get("kind", "something else")
    require(theirs == kind, f"{config.path} was prepared as {theirs}, and this task needs {kind}")
    changed = [key for key, value in config.origin(kind).items() if value != found.origin[key]]
    if found.syntax and config.parser == found.syntax["parser"]:
        changed = [key for key in changed if key != "parser"]
    config.require_unset(f"{config.path} is prepared already", *changed)
    check_vocab_size(config, found.tokenizer)
    return tagging.control(found, config.tags, config.cache_dir).without_copies()


def tokenizer_for(
    config: DataConfig, texts: Callable[[], Iterable[str]]
) -> tuple[object, Callable[[], Tokenizer]]:
    """What identifies the config's tokenizer, and what makes it: from `texts`, if it is to be learned."""
    if config.tokenizer == "sentencepiece":
        return vocab_size(config), lambda: tokenizers.SentencePiece.train(texts(), vocab_size(config))
    check_vocab_size(config, tokenizer := tokenizers.supplied(config.tokenizer))
    return tokenizer.content, lambda: tokenizer


def prepare_held_out(config: DataConfig, tokenizer: Tokenizer, split: str = "validation") -> Dataset:
    """The corpus as the split "validation", to evaluate a model that has this tokenizer.

    It is all of the corpus, unless that has a published training split. It is then its published `split`.
    """
    if is_prepared(config.corpus):
        prepared = Dataset(storage.path(config.corpus or ""))
        same = prepared.tokenizer.content == tokenizer.content
        require(same, f"{config.path} was prepared with another tokenizer than the model's")
        return tagging.control(prepared, config.tags, config.cache_dir).without_copies()
    files = [(file, VALIDATION) for file in split_names.for_scoring(_files(config.corpus), split)]

    paths = [path for path, _ in files]

    def documents() -> Labelled:
        return (("validation", x) for x in corpus.documents(paths, config.text_field, lambda _: tokenizer))

    def build(target: epath.Path, _: Tokenizer, tagger: tagging.Tagger | None, finish: assembly.Fill) -> None:
        held = {"validation": division.held_out(files, (document for _, document in documents()))}
        mapped = paths if tokenised.can_map(paths, config.cache_dir) else []
        _stream(target, tokenizer, tagger, documents, held, finish, mapped)

    return _cached(config, files, tokenizer.content, lambda: tokenizer, build)


def is_prepared(path: str | None) -> bool:
    return path is not None and dataset.exists(storage.path(path))


def check_vocab_size(config: DataConfig, tokenizer: Tokenizer) -> None:
    require(
        config.vocab_size in (None, tokenizer.vocab_size),
        f"data.vocab_size is {config.vocab_size}, but the tokenizer has {tokenizer.vocab_size} tokens",
    )


def _files(pattern: str | None) -> list[epath.Path]:
    return tokenised.without_sources(corpus.files(pattern))


def _recipe(config: DataConfig, sources: Files, tokenizer_identity: object) -> tuple:
    return [split for _, split in sources], config.hold_out_every, config.text_field, tokenizer_identity


def _cached(
    config: DataConfig,
    sources: Files,
    tokenizer_identity: object,
    make_tokenizer: Callable[[], Tokenizer],
    build: Callable[[epath.Path, Tokenizer, tagging.Tagger | None, assembly.Fill], None],
) -> Dataset:
    files, parser = [file for file, _ in sources], parsers.find(config.parser) if config.parser else None
    has_trees = any(map(conllu.is_named, files))
    require(
        not (has_trees and parser and parser.identity != parsers.CONLLU),
        f"{config.path} has trees of its own, which would be mixed with those of {config.parser}",
    )

    def build_set(target: epath.Path, tokenizer: Tokenizer, require_unchanged: Callable[[], None]) -> None:
        def finish(writer: Writer) -> None:
            writer.notes["origin"] = config.origin("text")
            require_unchanged()

        build(target, tokenizer, tagging.Tagger(tokenizer, parser) if parser or has_trees else None, finish)

    recipe = *_recipe(config, sources, tokenizer_identity), parser and parser.recipe
    name = config.corpus or "Python's standard library"
    inputs = [*files, *tokenised.indexes(files)]
    found = cache.obtain(config.cache_dir, name, inputs, recipe, make_tokenizer, build_set)
    return tagging.control(found, config.tags, config.cache_dir).without_copies()


def sample(pieces: Iterable[str], most: float = 1.0) -> list[str]:
    """An even random sample of some text: whenever it outgrows `most` of the limit, half is dropped."""
    rng, kept, size, share = random.Random(0), [], 0, 1.0
    for piece in pieces:
        if (lot := rng.random()) < share:
            kept.append((lot, piece))
            size += len(piece)
        if size > _SAMPLE * most:
            share /= 2
            kept = [(lot, piece) for lot, piece in kept if lot < share]
            size = sum(len(piece) for _, piece in kept)
    return [piece for _, piece in kept]


def _stream(
    target: epath.Path,
    tokenizer: Tokenizer,
    tagger: tagging.Tagger | None,
    documents: Callable[[], Labelled],
    fingerprints: dict[str, Fingerprints],
    finish: assembly.Fill,
    mapped: Sequence[epath.Path] = (),
) -> None:
    """Writes a set in one process, as is done for text that is parsed or is only to be scored."""

    def write() -> None:
        with create(target, tokenizer, **tagging.COLUMN if tagger else {}) as writer:
            writer.fingerprints = fingerprints
            writer.map(mapped, tokenizer.vocab_size)
            _write(writer, tokenizer, documents(), tagger)
            if tagger:
                tagger.describe(writer)
            finish(writer)

    workers.once(write, lambda: dataset.exists(target))


def _write(writer: Writer, tokenizer: Tokenizer, documents: Labelled, tagger: tagging.Tagger | None) -> None:
    pieces = (
        (split, index == 0, piece) for split, document in documents for index, piece in enumerate(document)
    )
    for is_text, own in itertools.groupby(pieces, lambda each: isinstance(each[2], str)):
        if is_text:
            for batch in parts.batches(own, _BATCH, lambda piece: len(piece[2])):
                writer.add_pieces(_encoded(batch, tokenizer, tagger, writer), tokenizer.separator)
        else:
            require(tagger is None, "token ids cannot be parsed, or be mixed with trees: give the text")
            writer.add_pieces(itertools.starmap(_as_it_is, own), tokenizer.separator)


def _encoded(
    batch: list[Any], tokenizer: Tokenizer, tagger: tagging.Tagger | None, writer: Writer
) -> Iterator[Piece]:
    splits, openings, texts = zip(*batch, strict=True)
    # A tokenizer that opens a text with a space gives training one every 65,536 characters. Stored runs have those.
    encoded = tokenizer.encode_pieces(texts, [x or "train" in writer.fingerprints for x in openings])
    if tagger:
        tags = tagger.tags(texts, encoded)
        encoded = [per_token.join(x, tags=own) for x, own in zip(encoded, tags, strict=True)]
    return map(Piece, splits, openings, encoded)


def _as_it_is(split: str, opens_document: bool, ids: Any) -> Piece:
    return Piece(split, opens_document, ids.tokens, place=ids.file and (ids.file, ids.start))
