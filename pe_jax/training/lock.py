"""Keeps a second trainer out of a run directory. A trainer that dies leaves no lock to remove by hand."""

import contextlib
import fcntl
import threading
import time
import uuid
from collections.abc import Iterator
from pathlib import Path

from etils import epath

from pe_jax import storage
from pe_jax.errors import UserError, require

FILENAME = ".lock"

_LEASE_SECONDS = 60


def hold(folder: epath.Path) -> contextlib.AbstractContextManager[None]:
    return _flock(folder) if storage.is_local(folder) else _lease(folder)


@contextlib.contextmanager
def _flock(folder: epath.Path) -> Iterator[None]:
    with Path(folder, FILENAME).open("a") as file:
        fallback: contextlib.AbstractContextManager = contextlib.nullcontext()
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise UserError(f"another trainer is running in {folder}") from None
        except OSError:  # a network file system without locks
            fallback = _lease(folder)
        with fallback:
            yield


@contextlib.contextmanager
def _lease(folder: epath.Path) -> Iterator[None]:
    """Where there are no locks, the trainer keeps rewriting a time, which runs out if it dies."""
    path, name, done = folder / FILENAME, uuid.uuid4().hex, threading.Event()

    def holder() -> tuple[str, float]:
        owner, _, until = (path.read_text() if path.exists() else "").partition(" ")
        return owner, float(until or 0) - time.time()

    def renew() -> None:
        storage.write(path, f"{name} {time.time() + _LEASE_SECONDS}")

    def keep_renewing() -> None:
        while not done.wait(_LEASE_SECONDS / 4):
            with contextlib.suppress(OSError):  # the next try may succeed in time
                renew()

    _, left = holder()
    require(left <= 0, f"another trainer is running in {folder}; if it has died, try again in {left:.0f} s")
    renew()
    time.sleep(_LEASE_SECONDS / 30)  # of two that start at once, the later writer wins
    require(holder()[0] == name, f"another trainer is starting in {folder}")
    (thread := threading.Thread(target=keep_renewing, daemon=True)).start()
    try:
        yield
    finally:
        done.set()
        thread.join()
        path.unlink(missing_ok=True)
