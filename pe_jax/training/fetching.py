"""Fetches from a bucket the tokens that the next batches will read, into a local cache of bounded size.

A batch is a function of the seed and the step. So it can be made early, from a column that only notes what is read of
it. The ranges of many batches are then fetched together, while the batches before them are trained on.
"""

import concurrent.futures
import contextlib
import copy
import os
import threading
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from pe_jax import storage, values
from pe_jax.data.prepared import parts, views
from pe_jax.data.prepared.dataset import Split
from pe_jax.errors import require
from pe_jax.tasks.base import Task

_VARIABLE, _DEFAULT_GIGABYTES = "PE_JAX_CACHE_GB", 4
_GROWTH = 4  # of each round over the last, so that training starts soon

Rehearse = Callable[
    [Sequence[Task], int], object
]  # makes the examples of a numbered group from these corpora


@contextlib.contextmanager
def ahead(corpora: Sequence[Task], groups: int, rehearse: Rehearse) -> Iterator[Callable[[int], None]]:
    """Gives a function that waits until the tokens of a group of batches are here. Groups must be asked for in order.

    Tokens that are on a disk need no waiting for.
    """
    if not any(_in_bucket(corpus) is not None for corpus in corpora):
        yield lambda _: None
        return
    with contextlib.closing(_Fetcher(corpora, groups, rehearse)) as fetcher:
        yield fetcher.wait_for


class _Recorder(views.View):
    """Stands for a column of tokens, and notes the ranges that are read."""

    def __init__(self, column: parts.Column, token: int) -> None:
        super().__init__(np.array([0, len(column)]), column.dtype)
        self.column, self._token = column, token
        self.ranges: list[tuple[int, int]] = []
        self.size = 0  # of those, in bytes

    def _fill(self, target: np.ndarray, part: int, start: int) -> None:
        self.ranges.append((start, start + len(target)))
        self.size += target.nbytes
        target[:] = self._token


class _Fetcher:
    """Holds two rounds of groups, each in half of the cache: the round in use, and the one that is arriving."""

    def __init__(self, corpora: Sequence[Task], groups: int, rehearse: Rehearse) -> None:
        gigabytes = values.convert(float, os.environ.get(_VARIABLE) or _DEFAULT_GIGABYTES, _VARIABLE)
        require(gigabytes > 0, f"{_VARIABLE} must be positive, not {gigabytes}")
        self._corpora, self._groups, self._rehearse, self._room = (
            corpora,
            groups,
            rehearse,
            gigabytes * 1e9 / 2,
        )
        self._thread, self._closed = concurrent.futures.ThreadPoolExecutor(1), threading.Event()
        self._in_use = range(0)
        self._arriving = self._thread.submit(self._fetch, 0, 1)

    def wait_for(self, group: int) -> None:
        while group >= self._in_use.stop:
            self._in_use, fetched = self._arriving.result()
            for column, held in fetched:
                column.held = held
            if self._in_use.stop < self._groups:
                self._arriving = self._thread.submit(
                    self._fetch, self._in_use.stop, _GROWTH * len(self._in_use)
                )

    def close(self) -> None:
        self._closed.set()
        self._thread.shutdown(cancel_futures=True)
        for column in map(_in_bucket, self._corpora):
            if column is not None:
                column.held = None

    def _fetch(self, first: int, most: int) -> tuple[range, list[tuple[parts.Column, parts.Held]]]:
        """Up to `most` groups, as far as they fit, and their tokens."""
        stand_ins, recorders = _recording(self._corpora)
        stop = first
        while stop < min(first + most, self._groups):
            self._require_open()
            before = [len(recorder.ranges) for recorder in recorders]
            self._rehearse(stand_ins, stop)
            if stop > first and sum(recorder.size for recorder in recorders) > self._room:
                for recorder, count in zip(recorders, before, strict=True):
                    del recorder.ranges[count:]
                break
            stop += 1
        held = [(x.column, parts.Held(x.column.files, x.ranges, self._require_open)) for x in recorders]
        return range(first, stop), held

    def _require_open(self) -> None:
        if self._closed.is_set():
            raise concurrent.futures.CancelledError


def _in_bucket(corpus: Task) -> parts.Column | None:
    """The training tokens of a corpus, if they are read from a bucket."""
    column: object = corpus.dataset.splits["train"].columns.get("tokens")
    return column if isinstance(column, parts.Column) and not storage.is_local(column.files.folder) else None


def _recording(corpora: Sequence[Task]) -> tuple[list[Task], list[_Recorder]]:
    """Copies of the corpora, in which each column that is in a bucket is replaced by a recorder."""
    stand_ins, recorders = [], []
    for corpus in corpora:
        stand_ins.append(stand_in := copy.copy(corpus))
        if (column := _in_bucket(corpus)) is not None:
            recorders.append(_Recorder(column, token=int(corpus.dataset.tokenizer.separator == 0)))
            columns: dict = {"tokens": recorders[-1]}
            stand_in.dataset = copy.copy(corpus.dataset)
            stand_in.dataset.splits = {"train": Split(columns, corpus.dataset.splits["train"].offsets)}
    return stand_ins, recorders
