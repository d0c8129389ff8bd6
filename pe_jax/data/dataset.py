"""Prepared data: for each split, named memory-mapped columns and the offsets of their records."""

import contextlib
import hashlib
import shutil
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
from etils import epath

from pe_jax import storage
from pe_jax.data import tagged, tokenizers
from pe_jax.errors import require

FORMAT = 1
MANIFEST = "dataset.json"

_OFFSETS = np.dtype("<i8")


class Piece(NamedTuple):
    """Some tokens for a split, so that a long document need not fit in memory."""

    split: str
    opens_document: bool  # or else it continues the one before
    tokens: np.ndarray
    tags: np.ndarray | None = None


class Split:
    """Record i is `column[offsets[i] : offsets[i + 1]]`, in every column."""

    def __init__(self, columns: Mapping[str, np.ndarray], offsets: np.ndarray) -> None:
        self.columns, self.offsets = columns, offsets

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def record(self, index: int, column: str = "tokens") -> np.ndarray:
        return self.columns[column][self.offsets[index] : self.offsets[index + 1]]

    @property
    def tokens(self) -> np.ndarray:
        return self.columns["tokens"]

    def tagged(self) -> "Split":
        """This split, with any tags joined to its tokens."""
        if "tags" not in self.columns:
            return self
        joined: Any = tagged.Column(self.tokens, self.columns["tags"])
        return Split({**self.columns, "tokens": joined}, self.offsets)


class Dataset:
    """A prepared set, opened. One in a bucket is first copied to the local cache, since it must be mapped."""

    def __init__(self, folder: epath.Path) -> None:
        self.folder = folder
        self.manifest = storage.read_manifest(folder / MANIFEST, FORMAT, "hash", "columns", "splits")
        self.hash: str = self.manifest["hash"]  # of the records, wherever and whenever they were made
        self.syntax: dict[str, Any] | None = self.manifest.get("syntax")  # where any tags came from
        self.origin: dict[str, Any] = self.manifest.get("origin") or {}  # its kind, and the keys that made it
        local = Path(folder) if storage.is_local(folder) else _download(folder, self.hash)
        self.tokenizer = tokenizers.stored(epath.Path(local))
        self.splits = {
            split: Split(
                {
                    name: _map(local / f"{split}.{name}.bin", np.dtype(dtype), sizes["tokens"])
                    for name, dtype in self.manifest["columns"].items()
                },
                _map(local / f"{split}.offsets.bin", _OFFSETS, sizes["records"] + 1),
            )
            for split, sizes in self.manifest["splits"].items()
        }


class Writer:
    """Appends to the splits of a set under construction, holding nothing in memory."""

    def __init__(self, folder: Path, columns: Mapping[str, np.dtype], files: contextlib.ExitStack) -> None:
        self._folder, self._columns, self._stack = folder, columns, files
        self._files: dict[str, tuple[IO[bytes], Any]] = {}
        self.sizes: dict[str, dict[str, int]] = {}
        self.notes: dict[str, Any] = {}  # for the manifest

    def start_record(self, split: str) -> None:
        sizes = self.sizes.setdefault(split, {"records": 0, "tokens": 0})
        self._append(f"{split}.offsets", np.array(sizes["tokens"], _OFFSETS))
        sizes["records"] += 1

    def extend_record(self, split: str, **columns: Any) -> None:
        """What is not a column of this set is ignored."""
        for name, dtype in self._columns.items():
            self._append(f"{split}.{name}", columns[name].astype(dtype))
        self.sizes[split]["tokens"] += len(columns["tokens"])

    def add_pieces(self, pieces: Iterable[Piece], separator: int) -> None:
        """Makes a record of each document, with the separator first."""
        for split, opens_document, tokens, tags in pieces:
            if opens_document:
                self.start_record(split)
                self.extend_record(split, tokens=np.array([separator]), tags=np.zeros(1))
            self.extend_record(split, tokens=tokens, tags=tags)

    def finish(self) -> dict[str, Any]:
        """Ends each split's last record, and returns the manifest."""
        for split, sizes in self.sizes.items():
            self._append(f"{split}.offsets", np.array(sizes["tokens"], _OFFSETS))
        digests = "".join(name + digest.hexdigest() for name, (_, digest) in sorted(self._files.items()))
        return {
            "format": FORMAT,
            "hash": hashlib.sha256(digests.encode()).hexdigest(),
            "columns": {name: dtype.str for name, dtype in self._columns.items()},
            "splits": self.sizes,
            **self.notes,
        }

    def _append(self, name: str, array: np.ndarray) -> None:
        if name not in self._files:
            opened = self._stack.enter_context((self._folder / f"{name}.bin").open("wb"))
            self._files[name] = opened, hashlib.sha256()
        file, digest = self._files[name]
        file.write(content := array.tobytes())
        digest.update(content)


@contextlib.contextmanager
def create(folder: epath.Path, tokenizer: tokenizers.Tokenizer, **columns: str) -> Iterator[Writer]:
    """Writes a set of tokens, and of other `columns` with these dtypes. It appears at `folder` whole or not at all."""
    with _draft_of(folder) as draft, contextlib.ExitStack() as files:
        dtype = np.dtype("<u2" if tokenizer.vocab_size <= 2**16 else "<u4")
        yield (
            writer := Writer(
                draft, {"tokens": dtype} | {name: np.dtype(own) for name, own in columns.items()}, files
            )
        )
        tokenizer.save(epath.Path(draft))
        storage.write_json(epath.Path(draft, MANIFEST), writer.finish())


def exists(folder: epath.Path) -> bool:
    return folder.is_dir() and (folder / MANIFEST).exists()


@contextlib.contextmanager
def _draft_of(folder: epath.Path) -> Iterator[Path]:
    """A local folder to fill, which then becomes `folder`. If another process gets there first, it wins."""
    parent = Path(folder.parent) if storage.is_local(folder) else storage.cache()
    parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=parent, prefix=".draft-") as scratch:
        (draft := Path(scratch, "set")).mkdir()
        yield draft
        if not storage.is_local(folder):
            _copy(epath.Path(draft), folder)
            return
        try:
            draft.rename(folder)
        except OSError:
            if not exists(folder):
                raise


def _copy(source: epath.Path, target: epath.Path) -> None:
    target.mkdir(parents=True, exist_ok=True)
    for file in sorted(source.iterdir(), key=lambda file: file.name == MANIFEST):  # which marks the set whole
        with file.open("rb") as reader, (target / file.name).open("wb") as writer:
            shutil.copyfileobj(reader, writer, 1 << 24)


def _download(folder: epath.Path, digest: str) -> Path:
    local = epath.Path(storage.cache(), "copies", digest[:16])
    if not exists(local):
        with _draft_of(local) as draft:
            _copy(folder, epath.Path(draft))
    return Path(local)


def _map(path: Path, dtype: np.dtype, count: int) -> np.ndarray:
    require(
        path.exists() and path.stat().st_size == count * dtype.itemsize,
        f"{path} is missing or cut short: delete {path.parent} and prepare the data again",
    )
    return np.memmap(path, dtype, "r")
