"""A column that is stored in several files, on a disk or in a bucket, and is read by ranges.

A part is two files. `NAME.part` has its values, and `NAME.crc` has the CRC-32 of each block of those. Whoever lists the
part keeps the SHA-256 of `NAME.crc`. So whatever is read can be checked, without reading the rest.
"""

import dataclasses
import functools
import os
import tempfile
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from etils import epath

from pe_jax import storage
from pe_jax.data.prepared import views
from pe_jax.data.prepared.guarded import BLOCK, checksums_of
from pe_jax.digests import sha256
from pe_jax.errors import UserError

SUFFIXES = ".part", ".crc"

_LONGEST_REQUEST = 1 << 22  # bytes
_REQUESTS = 1 << 12  # that are planned at once
_LONGEST_GAP = 1 << 19  # bytes; reading past so many costs about as much as another request


class Part(NamedTuple):
    name: str
    length: int  # in values
    sha256: str  # of its checksums

    @classmethod
    def of(cls, result: Mapping[str, np.ndarray]) -> "Part":
        """From the result of a job, which holds its `as_result`."""
        return cls(str(result["name"]), int(result["length"]), str(result["sha256"]))

    def as_result(self) -> dict[str, np.ndarray]:
        return {field: np.array(value) for field, value in self._asdict().items()}


class _Range(NamedTuple):
    """Some bytes of a part, and the byte of the output at which they belong."""

    start: int
    stop: int
    place: int


def write(folder: epath.Path, name: str, arrays: Iterable[np.ndarray]) -> Part:
    """Stores the arrays, end to end, as one part."""
    length, checksums, unchecked = 0, list[int](), b""
    with storage.new_file(folder / f"{name}.part") as write_bytes:
        for array in arrays:
            write_bytes(content := array.tobytes())
            length += len(array)
            unchecked += content
            whole_blocks = len(unchecked) // BLOCK * BLOCK
            checksums += checksums_of(memoryview(unchecked)[:whole_blocks])
            unchecked = unchecked[whole_blocks:]
    content = np.array(checksums + checksums_of(unchecked), "<u4").tobytes()
    storage.write(folder / f"{name}.crc", content)
    return Part(name, length, sha256(content))


@dataclasses.dataclass(frozen=True)
class Files:
    """The values of some parts of a folder, end to end."""

    folder: epath.Path
    parts: Sequence[Part]
    dtype: np.dtype

    def __len__(self) -> int:
        return int(self._edges[-1]) // self.dtype.itemsize

    def blocks(self, size: int) -> Iterator[np.ndarray]:
        """Every value, so many at a time."""
        return (self.gather([start], [min(start + size, len(self))]) for start in range(0, len(self), size))

    def gather(self, starts: Any, stops: Any) -> np.ndarray:
        """The values from each start to its stop, end to end."""
        output = np.empty(int(np.subtract(stops, starts).sum()) * self.dtype.itemsize, np.uint8)

        def put(place: int, content: memoryview) -> None:
            output.data[place : place + len(content)] = content

        self.fetch(starts, stops, put)
        return output.view(self.dtype)

    def fetch(self, starts: Any, stops: Any, put: Callable[[int, memoryview], object]) -> None:
        """Calls `put` with the bytes of `gather`, a few at a time and in any order, each after its place.

        Ranges that follow each other closely share a request, and a bucket is sent many requests at once.
        """

        def request(part_and_ranges: tuple[Part, list[_Range]]) -> None:
            part, ranges = part_and_ranges
            first = ranges[0].start // BLOCK * BLOCK
            content = memoryview(self._read(f"{part.name}.part", first, _round_up(ranges[-1].stop)))
            checksums = self._checksums(part)
            for start, stop, place in ranges:
                low, high = start // BLOCK * BLOCK, _round_up(stop)
                expected = checksums[low // BLOCK : high // BLOCK].tolist()
                if checksums_of(content[low - first : high - first]) != expected:
                    raise self._damaged(f"{part.name}.part")
                put(place, content[start - first : stop - first])

        for requests in batches(self._requests(starts, stops), _REQUESTS, lambda _: 1):
            storage.at_once(request, requests, self.folder)

    @functools.cached_property
    def _edges(self) -> np.ndarray:
        """The byte at which each part starts, and the last one ends."""
        return np.cumsum([0, *(part.length for part in self.parts)]) * self.dtype.itemsize

    @functools.cached_property
    def _known_checksums(self) -> dict[str, np.ndarray]:
        return {}

    def _requests(self, starts: Any, stops: Any) -> Iterator[tuple[Part, list[_Range]]]:
        current, ranges = 0, list[_Range]()
        for number, span in self._ranges(starts, stops):
            is_near = bool(ranges) and 0 <= span.start - ranges[-1].stop <= _LONGEST_GAP
            if ranges and not (
                is_near and number == current and span.stop - ranges[0].start <= _LONGEST_REQUEST
            ):
                yield self.parts[current], ranges
                ranges = []
            current = number
            ranges.append(span)
        if ranges:
            yield self.parts[current], ranges

    def _ranges(self, starts: Any, stops: Any) -> Iterator[tuple[int, _Range]]:
        """The ranges, cut so that each fits one request, and each after the number of its part."""
        starts, stops = (np.asarray(x, np.int64) * self.dtype.itemsize for x in (starts, stops))
        numbers, place = self._edges.searchsorted(starts, "right") - 1, 0
        for number, start, stop in zip(numbers.tolist(), starts.tolist(), stops.tolist(), strict=True):
            while start < stop:
                low, high = self._edges[number : number + 2].tolist()
                end = min(stop, high, start + _LONGEST_REQUEST)
                if end > start:
                    yield number, _Range(start - low, end - low, place)
                place, start, number = place + end - start, end, number + (end == high)

    def _checksums(self, part: Part) -> np.ndarray:
        if part.name not in self._known_checksums:
            content = self._read(f"{part.name}.crc")
            if sha256(content) != part.sha256:
                raise self._damaged(f"{part.name}.crc")
            self._known_checksums[part.name] = np.frombuffer(content, "<u4")
        return self._known_checksums[part.name]

    def _read(self, name: str, start: int = 0, stop: int | None = None) -> bytes:
        try:
            return storage.read(f"{self.folder}/{name}", start, stop)
        except FileNotFoundError:
            raise self._damaged(name, "missing") from None

    def _damaged(self, name: str, fault: str = "damaged") -> UserError:
        return UserError(f"{self.folder / name} is {fault}: delete {self.folder} and prepare the data again")


class Held:
    """Some ranges of `Files`, copied to a local file. That has no name, so a kill leaves nothing.

    `check` is called all through the copying, and may raise to stop it.
    """

    def __init__(self, files: Files, ranges: Sequence[tuple[int, int]], check: Callable[[], None]) -> None:
        self._starts, self._stops = merged(*np.array(ranges, np.int64).reshape(-1, 2).T)
        self._places, self._dtype = np.append(0, np.cumsum(self._stops - self._starts)), files.dtype
        folder = storage.cache()
        with storage.writing(folder):
            folder.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryFile(dir=folder) as file:
                self._descriptor = os.dup(file.fileno())
        weakref.finalize(self, os.close, self._descriptor)

        def put(place: int, content: memoryview) -> None:
            check()
            with storage.writing(folder):
                while content:
                    written = os.pwrite(self._descriptor, content, place)
                    place, content = place + written, content[written:]

        files.fetch(self._starts, self._stops, put)

    def get(self, start: int, stop: int) -> np.ndarray | None:
        """Those values, if they are all here."""
        number = int(self._starts.searchsorted(start, "right")) - 1
        if number < 0 or stop > self._stops[number]:
            return None
        place, width = int(self._places[number] + start - self._starts[number]), self._dtype.itemsize
        return np.frombuffer(os.pread(self._descriptor, (stop - start) * width, place * width), self._dtype)


class Column(views.View):
    """`Files`, standing for an array. What is `held` is not read from them again."""

    def __init__(self, files: Files) -> None:
        super().__init__(np.array([0, len(files)]), files.dtype)
        self.files = files
        self.held: Held | None = None

    def _fill(self, target: np.ndarray, part: int, start: int) -> None:
        stop, held = start + len(target), self.held
        values = None if held is None else held.get(start, stop)
        target[:] = self.files.gather([start], [stop]) if values is None else values


def merged(starts: np.ndarray, stops: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The fewest ranges that cover these ones, in order.

    >>> [x.tolist() for x in merged(np.array([7, 0, 2, 3]), np.array([9, 2, 5, 4]))]
    [[0, 7], [5, 9]]
    """
    order = np.argsort(starts, kind="stable")
    starts, stops = starts[order], np.maximum.accumulate(stops[order])
    gaps = np.flatnonzero(starts[1:] > stops[:-1])
    return np.append(starts[:1], starts[gaps + 1]), np.append(stops[gaps], stops[-1:])


def batches(items: Iterable, size: int, size_of: Callable[..., int]) -> Iterator[list]:
    """Runs of items, each of which ends once it has that size."""
    batch, total = [], 0
    for item in items:
        batch.append(item)
        total += size_of(item)
        if total >= size:
            yield batch
            batch, total = [], 0
    if batch:
        yield batch


def _round_up(size: int) -> int:
    return -(-size // BLOCK) * BLOCK
