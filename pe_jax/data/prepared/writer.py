"""Writes a prepared set, which `dataset` opens."""

import collections
import concurrent.futures
import contextlib
import hashlib
import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
from etils import epath

from pe_jax import drafts, storage
from pe_jax.data import per_token, rules, tokenizers
from pe_jax.data.prepared import dataset, fingerprinting, fingerprints
from pe_jax.data.prepared.dataset import FORMAT, IN_PARTS, MANIFEST, MAPPED, OFFSETS, Split
from pe_jax.data.prepared.fingerprints import Fingerprints
from pe_jax.data.prepared.parts import Part
from pe_jax.data.readers import layouts
from pe_jax.digests import sha256_of_file

_AT_ONCE = 1 << 22  # ids that are read at once


class Piece(NamedTuple):
    """Some tokens for a split, so that a long document need not fit in memory."""

    split: str
    opens_document: bool  # or else it continues the one before
    tokens: np.ndarray  # with any `per_token` inputs joined
    work: str | None = None  # what it is a performance of: the same in documents that are as good as copies
    place: tuple[epath.Path, int] | None = None  # in a file that the set maps


class Writer:
    """Appends to the splits of a set under construction, holding nothing in memory."""

    def __init__(
        self,
        folder: Path,
        columns: Mapping[str, np.dtype],
        files: contextlib.ExitStack,
        in_parts: Mapping[str, Sequence[Part]],
    ) -> None:
        self._folder, self._columns, self._stack, self._in_parts = folder, columns, files, in_parts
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
        with concurrent.futures.ThreadPoolExecutor() as threads:
            digests = list(threads.map(sha256_of_file, map(Path, files)))
        for file, digest in zip(files, digests, strict=True):
            path = Path(storage.resolved(file))
            dtype, header, *_ = layouts.of(file, vocab_size)
            self._starts.setdefault(file, sum(entry["count"] for entry in self._mapped.values()))
            self._mapped[file] = {
                "path": str(path),
                "dtype": dtype,
                "header": header,
                "sha256": digest,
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

    def add_split(self, split: str, sizes: np.ndarray, tokens: Iterable[np.ndarray]) -> None:
        """Writes a whole split, from the size of each record, and from their tokens in arrays of any length."""
        self.sizes[split] = {"records": len(sizes), "tokens": int(sizes.sum())}
        self._append(f"{split}.offsets", (np.cumsum(sizes) - sizes).astype(OFFSETS))
        for array in tokens:
            self._append(f"{split}.tokens", array.astype(self._columns["tokens"], copy=False))

    def add_mapped_split(
        self, split: str, documents: Sequence[tuple[epath.Path, np.ndarray, np.ndarray]], separator: int
    ) -> None:
        """Writes a whole split, from mapped files. Each is given with the starts and lengths of some documents."""

        def tokens() -> Iterator[np.ndarray]:
            opening = np.array([separator], self._columns["tokens"])
            for file, starts, lengths in documents:
                dtype, header = np.dtype(self._mapped[file]["dtype"]), self._mapped[file]["header"]
                with Path(file).open("rb", buffering=1 << 20) as reader:
                    for start, length in zip(starts.tolist(), lengths.tolist(), strict=True):
                        yield opening
                        reader.seek(header + start * dtype.itemsize)
                        for done in range(0, length, _AT_ONCE):
                            yield np.frombuffer(
                                reader.read(min(length - done, _AT_ONCE) * dtype.itemsize), dtype
                            )

        for file, starts, _ in documents:
            self._append(f"{split}.starts", (self._starts[file] + starts).astype(OFFSETS))
        self.add_split(split, 1 + np.concatenate([lengths for _, _, lengths in documents]), tokens())

    def finish(self, tokenizer: tokenizers.Tokenizer) -> dict[str, Any]:
        """Ends each split's last record, writes the other files, and returns the manifest."""
        for split, sizes in self.sizes.items():
            self._append(f"{split}.offsets", np.array(sizes["tokens"], OFFSETS))
        self._stack.close()
        kind = (self.notes.get("origin") or {}).get("kind")
        with drafts.folder(self._folder) as scratch:
            if kind and not self.fingerprints:
                self.fingerprints = fingerprinting.of_tokens(
                    self._records(), kind, tokenizer, epath.Path(scratch)
                )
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
        if self._in_parts:
            self.notes["parts"] = {
                "files": {name: [part._asdict() for part in parts] for name, parts in self._in_parts.items()},
                "digests": {name: digest for name, digest in digests.items() if name in self._in_parts},
            }
        return {
            "format": IN_PARTS if self._in_parts else MAPPED if self._mapped else FORMAT,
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
        if name in self._in_parts or (self._mapped and name.endswith(".tokens")):
            return
        if name not in self._files:
            self._files[name] = self._stack.enter_context((self._folder / f"{name}.bin").open("wb"))
        self._files[name].write(content)


def token_dtype(tokenizer: tokenizers.Tokenizer) -> np.dtype:
    return np.dtype("<u2" if tokenizer.vocab_size <= 2**16 else "<u4")


@contextlib.contextmanager
def create(
    folder: epath.Path,
    tokenizer: tokenizers.Tokenizer,
    in_parts: Mapping[str, Sequence[Part]] | None = None,
    /,
    **columns: str,
) -> Iterator[Writer]:
    """Writes a set of tokens, and of other `columns` with these dtypes. It appears at `folder` whole or not at all.

    `in_parts` has, by a name such as "train.tokens", what is in the folder already. The writer only digests those.
    """
    with dataset.draft_of(folder, adding=bool(in_parts)) as draft, contextlib.ExitStack() as files:
        dtypes = {"tokens": token_dtype(tokenizer)} | {name: np.dtype(code) for name, code in columns.items()}
        writer = Writer(draft, dtypes, files, in_parts or {})
        yield writer
        storage.write_json(epath.Path(draft, MANIFEST), writer.finish(tokenizer))
