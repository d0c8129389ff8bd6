"""Makes jobs that start together, such as the tasks of a job array, take turns to prepare one set.

This only saves work. Two jobs that did prepare one set at once would write the same files, each in one step.
"""

import contextlib
import fcntl
import logging
import threading
import time
import uuid
from collections.abc import Iterator
from pathlib import Path

from etils import epath

from pe_jax import storage

log = logging.getLogger(__name__)

_LEASE_SECONDS = 30.0
_WAITING = "Waiting for another job, which is preparing %s"


@contextlib.contextmanager
def take(target: epath.Path) -> Iterator[None]:
    """Waits until no other job is making `target`. A job that dies gives up its turn."""
    path = target.parent / f".{target.name}.lock"
    with contextlib.ExitStack() as stack:
        if not (storage.is_local(path) and _lock(Path(path), target, stack)):
            stack.enter_context(_lease(path, target))
        try:
            yield
        finally:
            if storage.is_local(path):
                path.unlink(missing_ok=True)


def _lock(path: Path, target: epath.Path, stack: contextlib.ExitStack) -> bool:
    """Locks the file until the stack is closed, if its file system has locks."""
    with storage.writing(path.parent):
        path.parent.mkdir(parents=True, exist_ok=True)
        file = stack.enter_context(path.open("a"))
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        log.info(_WAITING, target)
        fcntl.flock(file, fcntl.LOCK_EX)
    except OSError:
        return False
    return True


@contextlib.contextmanager
def _lease(path: epath.Path, target: epath.Path) -> Iterator[None]:
    """The holder keeps rewriting the file. Others wait until it is gone, or has stopped changing."""
    name, released = uuid.uuid4().hex, threading.Event()

    def renew() -> None:
        while not released.wait(_LEASE_SECONDS / 6):
            with contextlib.suppress(OSError):  # the next try may succeed
                storage.write(path, f"{name} {time.time()}")

    while not _read(path).startswith(name):
        _outwait(path, target)
        storage.write(path, name)
        time.sleep(_LEASE_SECONDS / 30)  # of two that start at once, the later writer wins
    (renewer := threading.Thread(target=renew, daemon=True)).start()
    try:
        yield
    finally:
        released.set()
        renewer.join()
        with contextlib.suppress(OSError):  # it then runs out by itself
            path.unlink(missing_ok=True)


def _outwait(path: epath.Path, target: epath.Path) -> None:
    content, changed = _read(path), time.monotonic()
    if content:
        log.info(_WAITING, target)
    while content and time.monotonic() - changed < _LEASE_SECONDS:
        time.sleep(_LEASE_SECONDS / 15)
        if (latest := _read(path)) != content:
            content, changed = latest, time.monotonic()


def _read(path: epath.Path) -> str:
    try:
        return storage.read(path).decode()
    except FileNotFoundError:
        return ""
