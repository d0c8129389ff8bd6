"""Prepared data: for each split, named memory-mapped columns and the offsets of their records."""

import contextlib
import copy
import dataclasses
import functools
import itertools
import json
import logging
import shutil
import types
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from etils import epath

from pe_jax import storage
from pe_jax.data import per_token, rules, tokenizers
from pe_jax.data.prepared import fingerprinting, guarded, parts, views
from pe_jax.data.prepared.fingerprints import SEEN, Fingerprints, Mask
from pe_jax.digests import sha256, sha256_of_file
from pe_jax.errors import UserError, require

log = logging.getLogger(__name__)

FORMAT = 1
MAPPED = 2  # the format of a set whose tokens stay in the files that it was made from
IN_PARTS = 3  # the format of a set whose largest files are in `parts`
MANIFEST = "dataset.json"
TRAINED, INHERITED = "trained.prints", "inherited.prints"  # in a run

_FIRST_STRICT_RULES = 3  # before these, training could have three quarters of a held-out document
_MOST_COPIED = 1 << 24  # tokens; what is kept of a larger split stays on disk
_HASHES = 1 << 22  # that are read at once
_TRAIN_PRINTS = "train.prints"
OFFSETS = np.dtype("<i8")
_ALWAYS_CHECKED = 1 << 28  # bytes; a larger set is checked again only when its files have changed


class NotHeldOut(UserError):
    """Training has had some of every document that was to be scored."""


class Split:
    """Record i is `column[offsets[i] : offsets[i + 1]]`, in every column.

    A document is a record or, in translation, two. `fingerprints` loads theirs, and `written` has their targets.
    """

    def __init__(
        self,
        columns: Mapping[str, np.ndarray],
        offsets: np.ndarray,
        fingerprints: Callable[[], Fingerprints | None] = lambda: None,
        written: Sequence[str] | None = None,
    ) -> None:
        self.columns, self.offsets = columns, offsets
        self.fingerprints, self.written = fingerprints, written

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def record(self, index: int, column: str = "tokens") -> np.ndarray:
        return self.columns[column][self.offsets[index] : self.offsets[index + 1]]

    def records(self) -> Iterator[np.ndarray]:
        return map(self.record, range(len(self)))

    @property
    def tokens(self) -> np.ndarray:
        return self.columns["tokens"]

    def joined(self) -> "Split":
        """This split, with any `per_token` inputs joined to its tokens."""
        if not (inputs := {name: x for name, x in self.columns.items() if name in per_token.BITS}):
            return self
        joined: Any = per_token.Column(self.tokens, inputs)
        return Split({**self.columns, "tokens": joined}, self.offsets, self.fingerprints, self.written)

    def unseen(self, trained: Iterable[Fingerprints], name: str, model: str) -> "Split":
        """Without the documents that `model` was trained on, which `trained` knows. It raises if none is left."""
        if (fingerprints := self.fingerprints()) is None:
            return self
        kept = np.ones(len(fingerprints), bool)
        for training in trained:
            kept &= ~fingerprints.within(training, SEEN)
        if not kept.any():
            raise NotHeldOut(
                f"{name} is not held out: {model} was trained on {SEEN:.0%} or more of each document in it"
            )
        if kept.all():
            return self
        message = "Of %d documents in %s, %d are left out, as %s was trained on them."
        log.info(message, len(kept), name, (~kept).sum(), model)
        return self._only(kept, fingerprints)

    def _only(self, documents: Mask, fingerprints: Fingerprints) -> "Split":
        records = np.repeat(documents, len(self) // len(documents))
        starts = self.offsets[:-1][records]
        offsets = np.append(0, np.cumsum(np.diff(self.offsets)[records]))
        columns: Any = {name: views.Records(x, starts, offsets) for name, x in self.columns.items()}
        if offsets[-1] <= _MOST_COPIED:
            columns = {name: np.asarray(x) for name, x in columns.items()}
        written = self.written and list(itertools.compress(self.written, documents))
        return Split(columns, offsets, lambda: fingerprints[documents], written)


class Dataset:
    """A prepared set, opened and checked.

    What a set has in parts is read where it lies, and is checked as it is read. The rest of a set in a bucket is first
    copied to the local cache, to be mapped.
    """

    parts: Mapping[str, "Dataset"] = types.MappingProxyType({})  # the corpora of a mixture, by name
    unscored: str | None = None  # why a set of earlier rules has lost its validation split, if it has
    _is_filtered = False  # by `without_copies`

    def __init__(self, folder: epath.Path) -> None:
        self.folder = folder
        self.manifest = storage.read_manifest(folder / MANIFEST, IN_PARTS, "hash", "columns", "splits")
        self.hash: str = self.manifest["hash"]  # of the records, wherever and whenever they were made
        self.syntax: dict[str, Any] | None = self.manifest.get("syntax")  # where any tags came from
        self.origin: dict[str, Any] = self.manifest.get("origin") or {}  # its kind, and the keys that made it
        self.inherited: Fingerprints | None = None  # what the model that a run starts from was trained on
        # The digest of each file that `hash` does not cover.
        self._extras: dict[str, str] = self.manifest.get("extras", {})
        self._in_parts: dict[str, Any] = self.manifest.get("parts", {"files": {}, "digests": {}})
        # Files that are neither copied nor checked until they are read.
        self._left = {
            part["name"] + suffix
            for listed in self._in_parts["files"].values()
            for part in listed
            for suffix in parts.SUFFIXES
        }
        if self._left:
            self._left.add(_TRAIN_PRINTS)
        self._local = local = Path(folder) if storage.is_local(folder) else self._download()
        self._mapped: dict[str, Any] = self.manifest.get("mapped", {})
        self._files = [_open_mapped(local, **entry) for entry in self._mapped.get("files", ())]
        self.splits = {split: self._split(split, **sizes) for split, sizes in self.manifest["splits"].items()}
        self._stored_splits = self.splits  # a copy of this set may leave documents out of its `splits`
        self._check()
        self.tokenizer = tokenizers.stored(epath.Path(local))
        for name, split in self.splits.items():
            if f"{name}.written.json" in self._extras:
                split.written = json.loads((local / f"{name}.written.json").read_bytes())

    @property
    def prepared(self) -> Any:
        """Where it is, as a run records that."""
        return self.folder and storage.absolute(str(self.folder))

    def held_out(self, split: str) -> Split:
        """That split, if there is one. A set that was made only to be scored has none but "validation"."""
        has_it = split in self.splits or "train" not in self.splits
        require(has_it and self.splits, self.unscored or f"{self.folder} has no {split} split")
        return self.splits.get(split) or self.splits["validation"]

    @property
    def rules(self) -> int:
        """The version of the `rules` that made it."""
        return self.manifest.get("rules", max(rules.UNRECORDED))

    @property
    def is_separated(self) -> bool:
        """Whether training is known to have less than a fifth of each held-out document."""
        return bool(self.manifest.get("separated")) and self.rules >= _FIRST_STRICT_RULES

    def without_copies(self) -> "Dataset":
        """The same training split, with no held-out document of which it has a fifth.

        A set of earlier rules may be left with nothing to validate on. Its runs must still resume, so it is `unscored`.
        """
        if self.is_separated or self._is_filtered or "train" not in self.splits:
            return self
        if (trained := self.splits["train"].fingerprints()) is None:
            return self
        separated = copy.copy(self)
        separated.splits = {"train": self.splits["train"]}
        for name in [name for name in self.splits if name != "train"]:
            try:
                separated.splits[name] = self.splits[name].unseen([trained], f"the {name} split", "the model")
            except NotHeldOut as error:
                if self.rules >= _FIRST_STRICT_RULES:
                    raise
                log.warning("A split is not scored, since %s.", error)
                separated.unscored = str(error) if name == "validation" else separated.unscored
        separated._is_filtered = True
        return separated

    def after(self, inherited: Fingerprints, model: str) -> "Dataset":
        """For a run that starts from `model`: with nothing held out that `inherited` says it was trained on."""
        dataset = self.unseen(inherited, model)
        dataset.inherited = inherited
        return dataset

    def save_trained(self, folder: epath.Path) -> None:
        """Leaves with a run the fingerprints of what it trains on, which outlive this set."""
        files = {INHERITED: self.inherited, TRAINED: self.splits["train"].fingerprints()}
        for name, fingerprints in files.items():
            if fingerprints is not None:
                storage.write(folder / name, bytes(fingerprints))

    def unseen(self, trained: Fingerprints, model: str, name: str = "") -> "Dataset":
        """With nothing held out that `model` was trained on. In messages, `name` follows that of a split."""
        dataset = copy.copy(self)
        dataset.splits = dict(self.splits)
        for split_name, split in self.splits.items():
            if split_name != "train":
                dataset.splits[split_name] = split.unseen([trained], f"the {split_name} split{name}", model)
        return dataset

    def _split(self, name: str, records: int, tokens: int) -> Split:
        def stored(column: str, dtype: Any, count: int) -> np.ndarray:
            return _map(self._local / f"{name}.{column}.bin", np.dtype(dtype), count)

        offsets, columns = stored("offsets", OFFSETS, records + 1), dict[str, Any]()
        if self._mapped:
            source = views.Chain(self._files) if self._files[1:] else self._files[0]
            starts = stored("starts", OFFSETS, records)
            separator, dtype = self._mapped["separator"], self.manifest["columns"]["tokens"]
            columns["tokens"] = views.Records(source, starts, offsets, separator, dtype)
        elif f"{name}.tokens" in self._in_parts["files"]:
            columns["tokens"] = parts.Column(
                self._parts_of(f"{name}.tokens", self.manifest["columns"]["tokens"])
            )
        else:
            columns = {key: stored(key, dtype, tokens) for key, dtype in self.manifest["columns"].items()}
        return Split(columns, offsets, functools.cache(functools.partial(self._fingerprints, name)))

    def _parts_of(self, name: str, dtype: str) -> Any:
        listed = [parts.Part(**part) for part in self._in_parts["files"][name]]
        return parts.Files(self.folder, listed, np.dtype(dtype))

    def _training_fingerprints(self) -> Fingerprints:
        """Those of a set in parts."""
        content = storage.read(path := self.folder / _TRAIN_PRINTS)
        require(
            sha256(content) == self._extras[_TRAIN_PRINTS],
            f"{path} is damaged: delete {self.folder} and prepare the data again",
        )
        in_memory = Fingerprints.from_bytes(content, path)
        if not in_memory.is_summary:
            return in_memory
        hashes = self._parts_of("train.hashes", "<u8")
        return dataclasses.replace(in_memory, stored=functools.partial(hashes.blocks, _HASHES))

    def _download(self) -> Path:
        local = epath.Path(storage.cache(), "copies", sha256(repr(self.manifest), 16))
        if not exists(local):
            with draft_of(local) as draft:
                for name in storage.names(self.folder) - self._left:
                    with (self.folder / name).open("rb") as reader, (draft / name).open("wb") as writer:
                        shutil.copyfileobj(reader, writer, 1 << 24)
        return Path(local)

    def _fingerprints(self, split: str) -> Fingerprints | None:
        """A set of earlier rules may have none, or only a summary. They are then made once, in the local cache."""
        if split == "train" and self._left:
            return self._training_fingerprints()
        if self._extras:
            fingerprints = fingerprinting.load(self._local, split)
            if fingerprints is None or fingerprints.is_complete:
                return fingerprints
        folder = epath.Path(storage.cache(), "fingerprints", self.hash[:16])
        if not (folder / "whole").exists():
            log.info("Fingerprinting %s", self._local)
            records = {name: stored.records() for name, stored in self._stored_splits.items()}
            with draft_of(folder, "whole") as draft:
                (draft / "whole").touch()
                kind = self.origin.get("kind", "text")
                fingerprinting.save_of_tokens(draft, records, kind, self.tokenizer)
        return fingerprinting.load(Path(folder), split)

    def _check(self) -> None:
        """Raises unless the files are as they were written, and gives each mapped file its checksums."""
        columns = ["offsets", *([] if self._mapped else self.manifest["columns"])]
        hashed = [f"{split}.{name}" for split in self.splits for name in columns]
        hashed = [name for name in hashed if name not in self._in_parts["files"]]
        extras = {name: digest for name, digest in self._extras.items() if name not in self._left}
        if self._left and (missing := self._left - storage.names(self.folder)):
            raise UserError(
                f"{self.folder / min(missing)} is missing: delete {self.folder} and prepare the data again"
            )
        paths = [self._local / name for name in [*(f"{name}.bin" for name in hashed), *extras]]
        paths += [file.path for file in self._files]
        advice = f"delete {self._local} and prepare the data again"
        for path in paths:
            require(path.exists(), f"{path} is missing: {advice}")
        states = [(x.st_size, x.st_ino, x.st_mtime_ns, x.st_ctime_ns) for x in map(Path.stat, paths)]
        identity = sha256(repr((self.hash, states, guarded.BLOCK)))
        mark = epath.Path(storage.cache(), "checked", identity)  # it holds the checksums
        if is_large := sum(state[0] for state in states) > _ALWAYS_CHECKED:
            if mark.exists():
                checksums = np.frombuffer(mark.read_bytes(), "<u4")
                for file in self._files:
                    file.checksums, checksums = np.split(checksums, [file.blocks])
                return
            log.info("Checking %s", self._local)
        digests = {name: sha256_of_file(self._local / f"{name}.bin") for name in hashed}
        changed = [name for name, digest in extras.items() if sha256_of_file(self._local / name) != digest]
        mapped = zip(self._files, self._mapped.get("files", ()), strict=True)
        changed += [entry["path"] for file, entry in mapped if file.digest() != entry["sha256"]]
        require(
            hash_of(digests | self._mapped.get("digests", {}) | self._in_parts["digests"]) == self.hash
            and not changed,
            f"the prepared set {self._local} is damaged, as {changed[0] + ' does' if changed else 'its files do'} "
            f"not match {'its' if changed else 'their'} SHA-256: {advice}",
        )
        if is_large:
            storage.write(mark, b"".join(file.checksums.tobytes() for file in self._files))


def exists(folder: epath.Path) -> bool:
    return folder.is_dir() and (folder / MANIFEST).exists()


@contextlib.contextmanager
def draft_of(folder: epath.Path, last: str = MANIFEST, *, adding: bool = False) -> Iterator[Path]:
    """A local folder to fill, which then becomes `folder`. If another process gets there first, it wins."""
    try:
        with storage.new_folder(folder, last=last, adding=adding) as draft:
            yield draft
    except FileExistsError:
        if not (folder / last).exists():
            raise


def hash_of(digests: Mapping[str, str]) -> str:
    return sha256("".join(name + digest for name, digest in sorted(digests.items())))


def _map(path: Path, dtype: np.dtype, count: int) -> np.ndarray:
    _require_size(path, count * dtype.itemsize, path.parent)
    return np.asarray(np.memmap(path, dtype, "r")) if count else np.empty(0, dtype)


def _open_mapped(folder: Path, path: str, dtype: str, count: int, header: int, **_: Any) -> guarded.File:
    _require_size(folder / path, header + count * np.dtype(dtype).itemsize, folder)
    return guarded.File(folder / path, np.dtype(dtype), count, header)


def _require_size(path: Path, size: int, folder: Path) -> None:
    require(
        path.exists() and path.stat().st_size == size,
        f"{path} is missing or cut short: delete {folder} and prepare the data again",
    )
