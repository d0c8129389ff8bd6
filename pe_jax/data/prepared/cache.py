"""Keeps each prepared set under a name made from its files and its recipe, so that it is made only once."""

import logging
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import fsspec
from etils import epath

from pe_jax import storage
from pe_jax.data import rules, tokenizers
from pe_jax.data.prepared import dataset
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
    stamps = list(map(stamp, files))
    target = _place(folder, stamps, recipe)
    if dataset.exists(target):
        return Dataset(target)
    made = tokenizer()
    if isinstance(recipe, tuple) and made.content in recipe:
        # A run that starts from another is given the tokenizer that the other learned, from these very files.
        learned = _place(folder, stamps, tuple(made.vocab_size if x == made.content else x for x in recipe))
        if dataset.exists(learned) and tokenizers.stored(learned) == made:
            return Dataset(learned)
    log.info("Tokenising %s into %s", name, target)
    with create(target, made, **columns) as writer:
        writer.notes["origin"] = origin
        write(writer, made)
        for file, before in zip(files, stamps, strict=True):
            require(stamp(file) == before, f"{file} changed while it was being prepared: run again")
    return Dataset(target)


def place(folder: str | None, files: Sequence[epath.Path], recipe: object) -> epath.Path:
    """The folder for what is made of these files by this recipe."""
    return _place(folder, list(map(stamp, files)), recipe)


def _place(folder: str | None, stamps: list[tuple], recipe: object) -> epath.Path:
    identity = repr((rules.version(), stamps, recipe))
    return storage.path(folder or storage.cache() / "data") / sha256(identity, 16)


def stamp(file: epath.Path) -> tuple:
    """What changes when a file does, even if it keeps its size and is given back its old time."""
    if not storage.is_local(file):
        system, name = fsspec.url_to_fs(str(file))
        return str(file), system.ukey(name)
    status = Path(file).stat()
    return str(storage.resolved(file)), status.st_size, status.st_mtime_ns, status.st_ctime_ns
