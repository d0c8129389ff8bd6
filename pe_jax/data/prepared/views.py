"""Columns that are made of parts of others, and copy only what is asked for."""

import abc
from collections.abc import Sequence
from typing import Any

import numpy as np


class View(abc.ABC):
    """It stands for an array, and takes a slice or an array of places. Part n lies between edges n and n + 1."""

    def __init__(self, edges: np.ndarray, dtype: np.dtype) -> None:
        self._edges, self.dtype = edges, dtype

    def __len__(self) -> int:
        return int(self._edges[-1])

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        return np.asarray(self[:], dtype)

    def __getitem__(self, where: slice | np.ndarray) -> np.ndarray:
        if not isinstance(where, slice):
            runs = np.split(where, np.flatnonzero(np.diff(where) != 1) + 1)
            return np.concatenate([self[:0], *(self[run[0] : run[-1] + 1] for run in runs if len(run))])
        start, stop, step = where.indices(len(self))
        values = np.empty(max(stop - start, 0), self.dtype)
        part, at = int(self._edges.searchsorted(start, "right")) - 1, start
        while at < stop:
            edge, end = self._edges[part : part + 2].tolist()
            end = min(end, stop)
            self._fill(values[at - start : end - start], part, at - edge)
            part, at = part + 1, end
        return values[::step]

    @abc.abstractmethod
    def _fill(self, target: np.ndarray, part: int, start: int) -> None:
        """Copies from that place of one part."""


class Chain(View):
    """Several columns, end to end."""

    def __init__(self, parts: Sequence[Any]) -> None:
        super().__init__(np.cumsum([0, *map(len, parts)]), np.result_type(*(part.dtype for part in parts)))
        self._parts = parts

    def _fill(self, target: np.ndarray, part: int, start: int) -> None:
        target[:] = self._parts[part][start : start + len(target)]


class Records(View):
    """Record n is read from `starts[n]` of the source, after the `separator` if one is given, as `dtype`."""

    def __init__(
        self,
        source: Any,
        starts: np.ndarray,
        offsets: np.ndarray,
        separator: int | None = None,
        dtype: Any = None,
    ) -> None:
        super().__init__(offsets, source.dtype if dtype is None else np.dtype(dtype))
        self._source, self._starts, self._separator = source, starts, separator

    def _fill(self, target: np.ndarray, part: int, start: int) -> None:
        if self._separator is not None:
            if start == 0:
                target[:1], target = self._separator, target[1:]
            else:
                start -= 1
        start += int(self._starts[part])
        target[:] = self._source[start : start + len(target)]
