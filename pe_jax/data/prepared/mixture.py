"""Several corpora as one set. Each is prepared on its own, so changing the mixture does not retokenise."""

import copy
import dataclasses
import functools
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import PurePosixPath
from typing import Any

import numpy as np

from pe_jax import storage
from pe_jax.data import prepare, tokenizers
from pe_jax.data.config import DataConfig
from pe_jax.data.prepare import Corpus
from pe_jax.data.prepared import cache, views, workers
from pe_jax.data.prepared.dataset import Dataset, Split
from pe_jax.data.prepared.fingerprints import Fingerprints
from pe_jax.data.tokenizers import SentencePiece, Tokenizer
from pe_jax.digests import sha256
from pe_jax.errors import require


class Mixture(Dataset):
    """Its splits are those of its `parts`, end to end. Nothing that one part trains on is held out in another."""

    def __init__(self, parts: Mapping[str, Dataset]) -> None:
        (name, first), *others = parts.items()
        for other, part in others:
            require(part.tokenizer == first.tokenizer, f"{name} and {other} have different tokenizers")
            require(_tags(part) == _tags(first), f"{name} and {other} are not parsed alike")
        self.folder, self.inherited = None, None  # type: ignore[assignment]
        self.tokenizer, self.syntax = first.tokenizer, first.syntax
        self.manifest = {"columns": first.manifest["columns"]}
        self.unscored = next((part.unscored for part in parts.values() if part.unscored), None)
        self.hash = sha256("".join(part.hash for part in parts.values()))
        trained = {name: part.splits["train"].fingerprints() for name, part in parts.items()}
        separated = {}
        for name, part in parts.items():
            rest = Fingerprints.joined([known for other, known in trained.items() if known and other != name])
            separated[name] = part.unseen(rest, "the rest of the mixture", name=f" of {name}")
        self._join(separated)

    @property
    def rules(self) -> int:
        return max(part.rules for part in self.parts.values())

    @property
    def is_separated(self) -> bool:
        return True

    @property
    def prepared(self) -> Any:
        return {name: part.prepared for name, part in self.parts.items()}

    def unseen(self, trained: Fingerprints, model: str, name: str = "") -> Dataset:
        mixture = copy.copy(self)
        mixture._join(
            {corpus: part.unseen(trained, model, f" of {corpus}") for corpus, part in self.parts.items()}
        )
        return mixture

    def _join(self, parts: dict[str, Dataset]) -> None:
        self.parts = parts
        names = dict.fromkeys(name for part in parts.values() for name in part.splits)
        self.splits = {
            name: _Chained([part.splits[name] for part in parts.values() if name in part.splits])
            for name in names
        }


class _Chained(Split):
    def __init__(self, parts: Sequence[Split]) -> None:
        self._parts, self.written = parts, None
        columns: Any = {
            name: views.Chain([part.columns[name] for part in parts]) for name in parts[0].columns
        }
        self.columns = columns
        self.fingerprints = lambda: Fingerprints.joined([x for part in parts if (x := part.fingerprints())])

    @functools.cached_property
    def offsets(self) -> np.ndarray:  # type: ignore[override]
        starts = np.cumsum([0, *(len(part.tokens) for part in self._parts)])
        shifted = (part.offsets[:-1] + start for part, start in zip(self._parts, starts, strict=False))
        return np.concatenate([*shifted, starts[-1:]])


def prepared(config: DataConfig) -> Dataset:
    """The text at `data.path`, be it one corpus or several. A key applies to each corpus that has a use for it."""
    if not isinstance(config.path, tuple):
        return prepare.prepare(config)
    configs = {
        name: dataclasses.replace(config, path=path, weights=None)
        for name, path in zip(names(config.path), config.path, strict=True)
    }
    ready = {
        name: prepare.opened(DataConfig(x.path, tags=x.tags, cache_dir=x.cache_dir), "text")
        for name, x in configs.items()
        if prepare.is_prepared(x.corpus)
    }
    raw = {name: Corpus(x) for name, x in configs.items() if name not in ready}
    for key in ("hold_out_every", "text_field", "parser"):
        is_as_made = any(part.origin[key] == getattr(config, key) for part in ready.values())
        if key == "parser":
            is_as_made |= any(part.syntax and part.syntax[key] == config.parser for part in ready.values())
        if not is_as_made and all(key in corpus.unused for corpus in raw.values()):
            config.require_unset("no corpus of the mixture has a use for it", key)

    tokenizer = _tokenizer(config, ready, list(raw.values()))
    prepare.check_vocab_size(config, tokenizer)
    for name, part in ready.items():
        require(part.tokenizer == tokenizer, f"{configs[name].path} was prepared with another tokenizer")
    made = {name: corpus.prepared(tokenizer.content, lambda: tokenizer) for name, corpus in raw.items()}
    return Mixture({name: (ready | made)[name] for name in configs})


def reopened(places: str | Mapping[str, str]) -> Dataset:
    """The set whose `prepared` this was."""
    if isinstance(places, str):
        return Dataset(storage.path(places))
    return Mixture({name: reopened(place).without_copies() for name, place in places.items()})


def names(paths: Sequence[str]) -> list[str]:
    """What each corpus is called in metrics and results: as much of the end of its path as tells them apart.

    >>> names(["/data/web/*.jsonl", "/data/books/", "/a/en/train.bin", "/a/de/train.bin"])
    ['web', 'books', 'en/train.bin', 'de/train.bin']
    """
    whole = [PurePosixPath(os.path.normpath(storage.absolute(path) or "")).parts[1:] for path in paths]
    require(len(set(whole)) == len(whole), "data.path lists a corpus twice")
    fixed = [parts[: max(_fixed_depth(parts), 1)] for parts in whole]
    parts = [short if fixed.count(short) == 1 else long for short, long in zip(fixed, whole, strict=True)]

    def name(path: tuple[str, ...]) -> str:
        depths = (n for n in range(1, len(path)) if sum(other[-n:] == path[-n:] for other in parts) == 1)
        return "/".join(path[-next(depths, len(path)) :])

    return list(map(name, parts))


def _fixed_depth(parts: Sequence[str]) -> int:
    return next((depth for depth, part in enumerate(parts) if re.search(r"[*?[]", part)), len(parts))


def _tags(part: Dataset) -> object:
    return part.syntax and (part.syntax["identity"], part.syntax["tags"])


def _tokenizer(config: DataConfig, ready: Mapping[str, Dataset], raw: Sequence[Corpus]) -> Tokenizer:
    """One that is learned has the same amount of each corpus, where they have that much, whatever the weights."""
    if config.tokenizer != DataConfig.tokenizer:
        return tokenizers.supplied(config.tokenizer)
    if ready:
        return next(iter(ready.values())).tokenizer
    size, recipe = prepare.vocab_size(config), [corpus.recipe(None) for corpus in raw]
    folder = cache.place(
        config.cache_dir, [file for corpus in raw for file, _ in corpus.files], (size, recipe)
    )
    is_learned = (folder / SentencePiece.filename).exists
    with workers.making(folder, is_learned) as is_needed:
        if is_needed:
            texts = [text for corpus in raw for text in corpus.sample(1 / len(raw))]
            workers.once(lambda: SentencePiece.train(texts, size).save(folder), is_learned)
    return tokenizers.stored(folder)
