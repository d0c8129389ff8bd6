"""The files in which a prepared set keeps its fingerprints, and how they are made from its tokens."""

import dataclasses
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

import numpy as np
from etils import epath

from pe_jax import drafts
from pe_jax.data.prepared import content, spool
from pe_jax.data.prepared.fingerprints import Fingerprints, Hashes
from pe_jax.data.prepared.workers import Workers
from pe_jax.data.tokenizers import Tokenizer, Tokens

_BLOCK = 1 << 23  # bytes of hashes that are read at once


def save(folder: Path, fingerprints: Mapping[str, Fingerprints]) -> list[str]:
    """Writes the fingerprints of each split, and returns the names of the files."""
    names = []
    for split, of_split in fingerprints.items():
        names.append(f"{split}.prints")
        (folder / names[-1]).write_bytes(bytes(of_split))
        if of_split.stored:
            names.append(f"{split}.hashes")
            with (folder / names[-1]).open("wb") as file:
                file.writelines(block.astype("<u8").tobytes() for block in of_split.hashes())
    return names


def save_of_tokens(
    folder: Path, splits: Mapping[str, Iterable[Tokens]], kind: str, tokenizer: Tokenizer
) -> None:
    with drafts.folder(folder) as scratch:
        save(folder, of_tokens(splits, kind, tokenizer, epath.Path(scratch)))


def load(folder: Path, split: str) -> Fingerprints | None:
    """The fingerprints that `save` wrote for a split, if it wrote any."""
    path, hashes = folder / f"{split}.prints", folder / f"{split}.hashes"
    if not path.exists():
        return None

    def stored() -> Iterator[Hashes]:
        with hashes.open("rb") as file:
            while block := file.read(_BLOCK):
                yield np.frombuffer(block, "<u8")

    in_memory = Fingerprints.read(epath.Path(path))
    return dataclasses.replace(in_memory, stored=stored if hashes.exists() else None)


def of_tokens(
    splits: Mapping[str, Iterable[Tokens]], kind: str, tokenizer: Tokenizer, scratch: epath.Path
) -> dict[str, Fingerprints]:
    """The fingerprints of each split's records, in a set of this kind. Made-up problems have none.

    Many fingerprints stay in the folder `scratch`, which must be kept until they are saved.
    """
    if kind in content.STREAMED:
        shards = [
            spool.Shard.of(
                scratch, spool.write(scratch, name, content.scan_records(kind, records, tokenizer))
            )
            for name, records in splits.items()
        ]
        spools = {name: spool.Spool([x], Workers(scratch)) for name, x in zip(splits, shards, strict=True)}
        return {
            name: (x.summarise if name == "train" else x.gather)(np.ones(len(x.sizes), bool))
            for name, x in spools.items()
        }

    # The splits are read together, since a text of one may be a phrase in another's.
    records = {name: list(split) for name, split in splits.items()}
    every_record = (record for split in records.values() for record in split)
    fingerprints = content.of_records(kind, every_record, tokenizer) if splits else None
    if fingerprints is None:
        return {}
    sizes = np.array(list(map(len, records.values())))
    owners = np.repeat(list(splits), sizes * len(fingerprints) // sizes.sum())
    return {name: fingerprints[owners == name] for name in splits}
