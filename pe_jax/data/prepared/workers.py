"""Maps a function over shards, on every core of every host that prepares the data.

Every host runs the same code, and so reaches the same maps with the same jobs. Each does its share of a map and leaves
the results in the cache. It then waits for the others, and does whatever it cannot see there. So hosts that do not
share a cache get the same results, only no sooner than one host would.
"""

import concurrent.futures
import contextlib
import contextvars
import io
import logging
import logging.handlers
import os
import signal
import threading
import time
import uuid
import zipfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Self

import fsspec
import loky
import numpy as np
from etils import epath

from pe_jax import storage
from pe_jax.data import rules
from pe_jax.data.prepared import turns
from pe_jax.errors import RunError, UserError

log = logging.getLogger(__name__)

Result = dict[str, np.ndarray]
Job = Callable[[], Result]  # which is pickled, to be run in another process

_BYTES_FOR_A_PROCESS = 1 << 23  # of files; less is not worth the second that a process takes to start
_REPORT_SECONDS = 10.0
_ONE_THREAD = {"TOKENIZERS_PARALLELISM": "false", "OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}


class _OneHost:
    """Stands for the module `pe_jax.hosts`, which would load JAX."""

    together = contextlib.nullcontext

    def index(self) -> int:
        return 0

    def count(self) -> int:
        return 1

    def exchange(self, value: Any = None, topic: str = "") -> list[Any]:
        return [value]


_ALONE = _OneHost()
_hosts: contextvars.ContextVar[Any] = contextvars.ContextVar("hosts", default=_ALONE)


@contextlib.contextmanager
def shared_by(hosts: Any) -> Iterator[None]:
    """Has the hosts of a job prepare data together. Inside, each must ask for the same sets in the same order.

    Args:
        hosts: The module `pe_jax.hosts`.
    """
    token = _hosts.set(hosts)
    try:
        yield
    finally:
        _hosts.reset(token)


@contextlib.contextmanager
def making(target: epath.Path, is_made: Callable[[], bool]) -> Iterator[bool]:
    """Keeps other jobs from making `target` at the same time, and gives whether it is still to be made.

    The hosts of this job work together only if they all lack the same target.
    """
    wanted = None if is_made() else storage.absolute(str(target))
    is_shared = all(theirs == wanted for theirs in _exchange(wanted))
    if wanted is None:
        yield False
        return
    with shared_by(_hosts.get() if is_shared else _ALONE), contextlib.ExitStack() as stack:
        with _hosts.get().together():
            if _hosts.get().index() == 0:
                stack.enter_context(turns.take(target))
        yield not on_every_host(is_made())


def on_every_host(condition: bool) -> bool:
    return all(_exchange(condition))


def once(make: Callable[[], None], is_made: Callable[[], bool]) -> None:
    """Has the first host make something, and then any other that cannot see it."""
    hosts = _hosts.get()
    for is_my_turn in (hosts.index() == 0, hosts.index() != 0):
        with hosts.together():
            if is_my_turn and not is_made():
                make()


class Workers:
    """This host's processes for a corpus of `size` bytes. The results of their jobs are kept in `folder`.

    Without a size, this process does every job by itself.
    """

    def __init__(self, folder: epath.Path, size: int | None = None) -> None:
        self.folder, self._hosts = folder, _ALONE if size is None else _hosts.get()
        self._processes = max(min(loky.cpu_count(), (size or 0) // _BYTES_FOR_A_PROCESS), 1)
        self._pool: loky.ProcessPoolExecutor | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error: type | None, *_: object) -> None:
        if self._pool is not None:
            self._pool.shutdown(kill_workers=error is not None)

    def keep(self, label: str, jobs: Sequence[tuple[str, Job]]) -> list[Result]:
        """The result of each job, which is given after its name. A job whose name has a kept result is not run."""
        return self._run_kept(label, self.folder, jobs)

    def map(self, label: str, jobs: Sequence[Job]) -> list[Result]:
        """The result of each job. Nothing is kept, so these jobs should be quick."""
        if self._hosts.count() == 1:
            return self._run(label, [(None, job) for job in jobs], lambda finished: finished, len(jobs))
        folder = self.folder / _exchange(uuid.uuid4().hex)[0]
        results = self._run_kept(label, folder, [(str(number), job) for number, job in enumerate(jobs)])
        _exchange()  # every host has read them
        once(folder.rmtree, lambda: not storage.names(folder))
        return results

    def _run_kept(self, label: str, folder: epath.Path, jobs: Sequence[tuple[str, Job]]) -> list[Result]:
        hosts, by_file = self._hosts, {f"{name}.npz": job for name, job in jobs}

        def missing() -> list[str]:
            present = storage.names(folder)
            return [name for name in by_file if name not in present]

        def run(names: Sequence[str]) -> None:
            tasks = [(folder / name, by_file[name]) for name in names]
            self._run(label, tasks, lambda _: len(by_file) - len(missing()), len(by_file))

        names = missing()
        if 0 < len(names) < len(by_file):
            log.info(
                "  %s: %d of %d shards are done already.", label, len(by_file) - len(names), len(by_file)
            )
        # The shares follow each other, since consecutive shards of a compressed file are read in one go.
        processes = np.cumsum([0, *_exchange(self._processes)])
        start, stop = processes[hosts.index() : hosts.index() + 2] * len(names) // processes[-1]
        with hosts.together():
            run(names[start:stop])
        with hosts.together():
            run(missing())
        return storage.at_once(_load, [folder / f"{name}.npz" for name, _ in jobs])

    def _run(
        self,
        label: str,
        tasks: Sequence[tuple[epath.Path | None, Job]],
        count_done: Callable[[int], int],
        total: int,
    ) -> list[Result]:
        """Runs the jobs on this host. `count_done` gives all that are done, from those that have returned here."""
        progress = _Progress(label, count_done, total)
        if self._processes == 1 or len(tasks) < 2:
            results: list[Result] = []
            for task in tasks:
                results.append(_finish(*task))
                progress.report(len(results))
            return results

        self._pool = self._pool or loky.ProcessPoolExecutor(
            self._processes, initializer=_start, initargs=(os.getpid(), fsspec.config.conf), env=_ONE_THREAD
        )
        try:
            batches = _batches(tasks, self._processes)
            futures = [self._pool.submit(_finish_all, rules.version(), batch) for batch in batches]
            pending, finished = set(futures), 0
            while pending:
                done, pending = concurrent.futures.wait(pending, _REPORT_SECONDS, "FIRST_COMPLETED")
                for returned, records in (future.result() for future in done):
                    finished += len(returned)
                    for record in records:
                        log.log(record.levelno, "%s", record.getMessage())
                progress.report(finished)
        except concurrent.futures.BrokenExecutor:
            raise RunError(
                "a process that was preparing the data has been killed, perhaps for lack of memory. Run again to go "
                "on from the finished shards. LOKY_MAX_CPU_COUNT limits the number of processes"
            ) from None
        return [result for future in futures for result in future.result()[0]]


class _Progress:
    """Logs a line every so often, which suits a batch job's log as well as a terminal."""

    def __init__(self, label: str, count_done: Callable[[int], int], total: int) -> None:
        self._label, self._count_done, self._total = label, count_done, total
        self._start = self._last = time.monotonic()
        self._done_at_start = count_done(0)

    def report(self, finished: int) -> None:
        if time.monotonic() - self._last < _REPORT_SECONDS:
            return
        self._last, done = time.monotonic(), self._count_done(finished)
        line = f"  {self._label}: {done:,} of {self._total:,} shards"
        if done > self._done_at_start:
            seconds = (self._last - self._start) * (self._total - done) / (done - self._done_at_start)
            line += (
                f", about {seconds:.0f} s left" if seconds < 120 else f", about {seconds / 60:.0f} min left"
            )
        log.info("%s.", line)


def _exchange(value: Any = None) -> list[Any]:
    return _hosts.get().exchange(value, "preparing the data")


def _batches(tasks: Sequence[Any], processes: int) -> Iterator[Sequence[Any]]:
    """Runs of consecutive tasks, which grow shorter so that all processes end together."""
    while tasks:
        count = max(len(tasks) // (2 * processes), 1)
        yield tasks[:count]
        tasks = tasks[count:]


def _start(parent: int, bucket_settings: Mapping[str, Any]) -> None:
    """Sets up a worker, which ends when its parent does."""

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.2)
        os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent gets it too, and stops the workers
    threading.Thread(target=watch, daemon=True).start()
    fsspec.config.conf.update(bucket_settings)


def _finish_all(
    version: int, tasks: Sequence[tuple[epath.Path | None, Job]]
) -> tuple[list[Result], list[logging.LogRecord]]:
    """In a worker: the results of some tasks, and what they logged."""
    logger, handler = logging.getLogger("pe_jax"), logging.handlers.BufferingHandler(1 << 20)
    logger.handlers = [handler]
    logger.setLevel(logging.INFO)
    with rules.of_version(version):
        return [_finish(*task) for task in tasks], handler.buffer


def _finish(path: epath.Path | None, job: Job) -> Result:
    """Runs a job, and returns its result or else stores it at `path`. That file is the sign that the job is done."""
    result = job()
    if path is None:
        return result
    np.savez(content := io.BytesIO(), allow_pickle=False, **result)
    storage.write(path, content.getvalue())
    return {}


def _load(path: epath.Path) -> Result:
    try:
        with np.load(io.BytesIO(storage.read(path))) as arrays:
            return dict(arrays)
    except (zipfile.BadZipFile, ValueError, EOFError):
        raise UserError(f"{path} is damaged: delete it, and run again") from None
