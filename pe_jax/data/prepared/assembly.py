"""Makes a prepared set from a divided corpus: its shards are tokenised, and each split's documents are copied out."""

import dataclasses
import functools
import itertools
import logging
from collections.abc import Callable, Iterator

import numpy as np
from etils import epath

from pe_jax import storage
from pe_jax.data.prepared import dataset, parts, shards, splits, spool, workers, writer
from pe_jax.data.prepared.division import Divided
from pe_jax.data.prepared.fingerprints import Mask
from pe_jax.data.prepared.splits import TRAIN
from pe_jax.data.prepared.workers import Result, Workers
from pe_jax.data.prepared.writer import Writer
from pe_jax.data.tokenizers import Tokenizer

log = logging.getLogger(__name__)

Fill = Callable[[Writer], None]

_PART = 1 << 27  # tokens in a part of the training split
_AT_ONCE = 1 << 24  # tokens that are copied at once


@dataclasses.dataclass(frozen=True)
class _Selection:
    """The tokens from each start to its stop, end to end."""

    tokens: parts.Files
    starts: np.ndarray
    stops: np.ndarray

    def __len__(self) -> int:
        return int((self.stops - self.starts).sum())

    def cut(self, size: int) -> Iterator["_Selection"]:
        """The same tokens, so many at a time."""
        ends = np.cumsum(self.stops - self.starts)
        for low in range(0, len(self), size):
            high = min(low + size, int(ends[-1]))
            first, last = ends.searchsorted(low, "right"), ends.searchsorted(high)
            starts, stops = self.starts[first : last + 1].copy(), self.stops[first : last + 1].copy()
            starts[0] = stops[0] - (ends[first] - low)
            stops[-1] -= ends[last] - high
            yield _Selection(self.tokens, starts, stops)

    def arrays(self) -> Iterator[np.ndarray]:
        return (self.tokens.gather(some.starts, some.stops) for some in self.cut(_AT_ONCE))


def copy(target: epath.Path, divided: Divided, tokenizer: Tokenizer, finish: Fill, pool: Workers) -> None:
    """Writes a set that holds its own tokens. A large training split, or one in a bucket, is written in parts.

    `finish` is given the set's writer, last of all.
    """
    dtype = writer.token_dtype(tokenizer)
    tokens, edges = shards.tokenise(divided.shards, divided.cuts(), tokenizer, dtype, pool)
    selections = {
        name: _Selection(tokens, *parts.merged(edges[:-1][chosen], edges[1:][chosen]))
        for name, chosen in _splits(divided).items()
    }
    in_parts = {}
    if len(selections["train"]) > _PART or not storage.is_local(target):
        jobs = [
            functools.partial(_write_tokens, selection, target, f"train.tokens.{number:05}")
            for number, selection in enumerate(selections["train"].cut(_PART))
        ]
        in_parts["train.tokens"] = list(map(parts.Part.of, pool.map("Writing tokens", jobs)))

    def fill(output: Writer) -> None:
        for name, chosen in _splits(divided).items():
            output.add_split(name, np.diff(edges)[chosen], selections[name].arrays())
        finish(output)

    _write(target, divided, tokenizer, pool, in_parts, fill)


def map_files(
    target: epath.Path, divided: Divided, tokenizer: Tokenizer, finish: Fill, pool: Workers
) -> None:
    """As `copy`, for a set whose tokens stay in the corpus's flat files of ids."""
    paths = [scanned.shard.files[0].path for scanned in divided.shards]
    owners = np.repeat(np.arange(len(paths)), [len(scanned.pieces) for scanned in divided.shards])
    starts = np.concatenate([scanned.starts for scanned in divided.shards])
    lengths = np.concatenate([scanned.document_lengths() for scanned in divided.shards])
    if parted := divided.parted:
        after = parted.document + 1
        owners = np.insert(owners, after, owners[parted.document])
        starts = np.insert(starts, after, starts[parted.document] + parted.edge)
        lengths = np.insert(lengths, after, lengths[parted.document] - parted.edge)
        lengths[parted.document] = parted.edge

    def fill(output: Writer) -> None:
        output.map(list(dict.fromkeys(paths)), tokenizer.vocab_size)
        for name, chosen in _splits(divided).items():
            edges = owners[chosen].searchsorted(np.arange(len(paths) + 1))
            of_split = starts[chosen], lengths[chosen]
            by_file = [
                (path, *(x[first:last] for x in of_split))
                for path, (first, last) in zip(paths, itertools.pairwise(edges), strict=True)
            ]
            output.add_mapped_split(name, by_file, tokenizer.separator)
        finish(output)

    _write(target, divided, tokenizer, pool, {}, fill)


def _splits(divided: Divided) -> dict[str, Mask]:
    """Which records each split has. A parted document is two records."""
    places = divided.record_places()
    return {name: chosen for split, name in enumerate(splits.NAMES) if (chosen := places == split).any()}


def _write(
    target: epath.Path,
    divided: Divided,
    tokenizer: Tokenizer,
    pool: Workers,
    in_parts: dict[str, list[parts.Part]],
    fill: Fill,
) -> None:
    fingerprints = divided.fingerprints()
    if fingerprints["train"].is_summary and (in_parts or divided.spool.is_large):
        jobs = [
            functools.partial(_write_hashes, group, target, f"train.hashes.{number:05}")
            for number, group in enumerate(divided.spool.groups(divided.places == TRAIN))
        ]
        in_parts["train.hashes"] = list(map(parts.Part.of, pool.map("Writing fingerprints", jobs)))
        fingerprints["train"] = dataclasses.replace(fingerprints["train"], stored=None)

    def write() -> None:
        if in_parts:
            log.info("  Reading the tokens once more, for the set's hash.")
        with writer.create(target, tokenizer, in_parts) as output:
            output.fingerprints = fingerprints
            fill(output)

    workers.once(write, lambda: dataset.exists(target))


def _write_tokens(selection: _Selection, folder: epath.Path, name: str) -> Result:
    return parts.write(folder, name, selection.arrays()).as_result()


def _write_hashes(group: list[tuple[spool.Shard, Mask]], folder: epath.Path, name: str) -> Result:
    return parts.write(folder, name, spool.hashes(group)).as_result()
