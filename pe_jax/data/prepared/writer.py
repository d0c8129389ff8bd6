"""Writes a prepared set, which `dataset` opens."""

import collections
import contextlib
import hashlib
import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
from etils import epath

from pe_jax import storage
from pe_jax.data import per_token, rules, tokenizers
from pe_jax.data.prepared import dataset, fingerprinting, fingerprints
from pe_jax.data.prepared.dataset import FORMAT, MANIFEST, MAPPED, OFFSETS, Split
from pe_jax.data.prepared.fingerprints import Fingerprints
from pe_jax.data.readers import layouts
from pe_jax.digests import sha256_of_file


class Piece(NamedTuple):
    """Some tokens for a split, so that a long document need not fit in memory."""

    split: str
    opens_document: bool  # or else it continues the one before
    tokens: np.ndarray  # with any `per_token` inputs joined
    work: str | None = None  # what it is a performance of: the same in documents that are as good as copies
    place: tuple[epath.Path, int] | None = None  # in a file that the set maps


class Writer:
    """Appends to the splits of a set under construction, holding nothing in memory."""

    def __init__(self, folder: Path, columns: Mapping[str, np.dtype], files: contextlib.ExitStack) -> None:
        self._folder, self._columns, self._stack = folder, columns, files
        self._files: dict[str, IO[bytes]] = {}
        self._digests: dict[str, Any] = collections.defaultdict(hashlib.sha256)
        self._mapped: dict[epath.Path, dict[str, Any]] = {}
        self._starts: dict[epath.Path, int] = {}  # of each of those files, were they end to end
        self._works: dict[str, list[tuple[int, int]]] = collections.defaultdict(list)
        self.sizes: dict[str, dict[str, int]] = {}
        self.notes: dict[str, Any] = {"separated": True, "rules": rules.version()}  # for the manifest
        self.fingerprints: dict[str, Fingerprints] = {}  # of each split; by default, made from its tokens
        self.written: dict[str, list[str]] = {}  # see `Split`

    def map(self, files: Sequence[epath.Path], vocab_size: int) -> None:
        """Leaves the tokens in these flat files. Each piece must then have its `place`."""
        for file in files:
            path = Path(storage.resolved(file))
            dtype, header, *_ = layouts.of(file, vocab_size)
            self._starts.setdefault(file, sum(entry["count"] for entry in self._mapped.values()))
            self._mapped[file] = {
                "path": str(path),
                "dtype": dtype,
                "header": header,
                "sha256": sha256_of_file(path),
                "count": (path.stat().st_size - header) // np.dtype(dtype).itemsize,
            }

    def start_record(self, split: str) -> None:
        sizes = self.sizes.setdefault(split, {"records": 0, "tokens": 0})
        self._append(f"{split}.offsets", np.array(sizes["tokens"], OFFSETS))
        sizes["records"] += 1

    def extend_record(self, split: str, tokens: np.ndarray, **columns: np.ndarray) -> None:
        """A `per_token` input may be joined to the tokens, or given apart."""
        given = {"tokens": per_token.ids(tokens)} | columns
        for name, dtype in self._columns.items():
            values = given[name] if name in given else per_token.get(tokens, name)
            self._append(f"{split}.{name}", values.astype(dtype))
        self.sizes[split]["tokens"] += len(tokens)

    def add_pieces(self, pieces: Iterable[Piece], separator: int) -> None:
        """Makes a record of each document, with the separator first."""
        for split, opens_document, tokens, work, place in pieces:
            if opens_document:
                self.start_record(split)
                if self._mapped and place:
                    self._append(f"{split}.starts", np.array(self._starts[place[0]] + place[1], OFFSETS))
                if work is not None:
                    record = self.sizes[split]["records"] - 1
                    self._works[split].append((record, fingerprints.name(work.encode())))
                self.extend_record(split, tokens=np.array([separator]))
            self.extend_record(split, tokens=tokens)

    def finish(self, tokenizer: tokenizers.Tokenizer) -> dict[str, Any]:
        """Ends each split's last record, writes the other files, and returns the manifest."""
        for split, sizes in self.sizes.items():
            self._append(f"{split}.offsets", np.array(sizes["tokens"], OFFSETS))
        self._stack.close()
        kind = (self.notes.get("origin") or {}).get("kind")
        if kind and not self.fingerprints:
            self.fingerprints = fingerprinting.of_tokens(self._records(), kind, tokenizer, self._folder)
        for split, works in self._works.items():
            self.fingerprints[split] = self.fingerprints[split].adding(fingerprints.NAME, works)
        extras = fingerprinting.save(self._folder, self.fingerprints)
        for split, references in self.written.items():
            extras.append(f"{split}.written.json")
            (self._folder / extras[-1]).write_text(json.dumps(references))
        tokenizer.save(epath.Path(self._folder))
        digests = {name: digest.hexdigest() for name, digest in self._digests.items()}
        starts = {f"{x}.starts.bin": digests.pop(f"{x}.starts") for x in self.sizes if self._mapped}
        if self._mapped:
            self.notes["mapped"] = {
                "files": list(self._mapped.values()),
                "separator": tokenizer.separator,
                "digests": {name: digest for name, digest in digests.items() if name not in self._files},
            }
        return {
            "format": MAPPED if self._mapped else FORMAT,
            "hash": dataset.hash_of(digests),
            "columns": {name: dtype.str for name, dtype in self._columns.items()},
            "splits": self.sizes,
            "extras": {name: sha256_of_file(self._folder / name) for name in [*extras, tokenizer.filename]}
            | starts,
            **self.notes,
        }

    def _records(self) -> dict[str, Iterator[np.ndarray]]:
        def column(split: str, name: str, dtype: np.dtype) -> np.ndarray:
            return np.asarray(np.memmap(self._folder / f"{split}.{name}.bin", dtype, "r"))

        tokens = self._columns["tokens"]
        return {
            x: Split({"tokens": column(x, "tokens", tokens)}, column(x, "offsets", OFFSETS)).records()
            for x in self.sizes
        }

    def _append(self, name: str, array: np.ndarray) -> None:
        self._digests[name].update(content := array.tobytes())
        if self._mapped and name.endswith(".tokens"):
            return
        if name not in self._files:
            self._files[name] = self._stack.enter_context((self._folder / f"{name}.bin").open("wb"))
        self._files[name].write(content)


@contextlib.contextmanager
def create(folder: epath.Path, tokenizer: tokenizers.Tokenizer, **columns: str) -> Iterator[Writer]:
    """Writes a set of tokens, and of other `columns` with these dtypes. It appears at `folder` whole or not at all."""
    with dataset.draft_of(folder) as draft, contextlib.ExitStack() as files:
        dtype = np.dtype("<u2" if tokenizer.vocab_size <= 2**16 else "<u4")
        dtypes = {"tokens": dtype} | {name: np.dtype(code) for name, code in columns.items()}
        writer = Writer(draft, dtypes, files)
        yield writer
        storage.write_json(epath.Path(draft, MANIFEST), writer.finish(tokenizer))
