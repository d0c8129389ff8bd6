"""Keeps each prepared set under a name made from its files and its recipe, so that it is made only once."""

import logging
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from etils import epath

from pe_jax import storage
from pe_jax.data import rules, tokenizers
from pe_jax.data.prepared import dataset, workers
from pe_jax.data.prepared.dataset import Dataset
from pe_jax.data.prepared.writer import Writer, create
from pe_jax.data.tokenizers import Tokenizer
from pe_jax.digests import sha256
from pe_jax.errors import require

log = logging.getLogger(__name__)


def get(
    folder: str | None,
    name: str,
    files: Sequence[epath.Path],
    recipe: object,
    tokenizer: Callable[[], Tokenizer],
    write: Callable[[Writer, Tokenizer], None],
    origin: Mapping[str, Any] | None = None,
    **columns: str,
) -> Dataset:
    """The set that `write` fills. The `repr` of `recipe` holds all else that it depends on than `files`.

    It stands for a supplied tokenizer by its content, and for one that is learned by its size.

    `origin` is for a set that training can be given as `data.path`: see `DataConfig.origin`.
    """

    def build(target: epath.Path, made: Tokenizer, require_unchanged: Callable[[], None]) -> None:
        def fill() -> None:
            with create(target, made, **columns) as writer:
                writer.notes["origin"] = origin
                write(writer, made)
                require_unchanged()

        workers.once(fill, lambda: dataset.exists(target))

    return obtain(folder, name, files, recipe, tokenizer, build)


def obtain(
    folder: str | None,
    name: str,
    files: Sequence[epath.Path],
    recipe: object,
    tokenizer: Callable[[], Tokenizer],
    build: Callable[[epath.Path, Tokenizer, Callable[[], None]], None],
) -> Dataset:
    """As `get`, but `build` writes the set, on every host that shares the work.

    It is given the set's folder, the tokenizer, and a function that raises if a file has changed meanwhile.
    """
    stamps = storage.at_once(storage.stamp, files)
    target = _place(folder, stamps, recipe)

    def require_unchanged() -> None:
        for file, before, now in zip(files, stamps, storage.at_once(storage.stamp, files), strict=True):
            require(now == before, f"{file} changed while it was being prepared: run again")

    with workers.making(target, lambda: dataset.exists(target)) as is_needed:
        if is_needed:
            made = tokenizer()
            if isinstance(recipe, tuple) and made.content in recipe:
                # A run that starts from another is given the tokenizer that the other learned, from these very files.
                sized = tuple(made.vocab_size if x == made.content else x for x in recipe)
                learned = _place(folder, stamps, sized)
                if workers.on_every_host(dataset.exists(learned) and tokenizers.stored(learned) == made):
                    return Dataset(learned)
            log.info("Tokenising %s into %s", name, target)
            build(target, made, require_unchanged)
    return Dataset(target)


def root(folder: str | None) -> epath.Path:
    """The cache that `data.cache_dir` names."""
    return storage.path(folder or storage.cache() / "data")


def place(folder: str | None, files: Sequence[epath.Path], recipe: object) -> epath.Path:
    """The folder for what is made of these files by this recipe."""
    return _place(folder, storage.at_once(storage.stamp, files), recipe)


def _place(folder: str | None, stamps: list[tuple], recipe: object) -> epath.Path:
    identity = repr((rules.version(), stamps, recipe))
    return root(folder) / sha256(identity, 16)
