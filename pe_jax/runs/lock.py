"""Keeps a second trainer out of a run directory. A trainer that dies leaves no lock to remove by hand."""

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
from pe_jax.errors import RunError, UserError, require

log = logging.getLogger(__name__)

FILENAME = ".lock"

_LEASE_SECONDS = 60.0
_leases: dict[epath.Path, "_Lease"] = {}  # that this process holds, by their folder


@contextlib.contextmanager
def hold(folder: epath.Path) -> Iterator[None]:
    """Locks the folder, which is made if it is missing."""
    with contextlib.ExitStack() as stack:
        if not (storage.is_local(folder) and _flock(folder, stack)):
            _leases[folder] = stack.enter_context(_Lease(folder).held())
            stack.callback(_leases.pop, folder)
        yield


def check(folder: epath.Path) -> None:
    """Raises if another trainer took the folder while this one could not renew its lease."""
    if (lease := _leases.get(folder)) and time.time() > lease.until - _LEASE_SECONDS / 2:
        lease.renew()


def _flock(folder: epath.Path, stack: contextlib.ExitStack) -> bool:
    with storage.writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
        file = stack.enter_context(Path(folder, FILENAME).open("a"))  # noqa: SIM115
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise UserError(f"another trainer is running in {folder}") from None
    except OSError:  # a network file system without locks
        return False
    return True


class _Lease:
    """Where there are no locks, the trainer keeps rewriting a time, which runs out if it dies."""

    def __init__(self, folder: epath.Path) -> None:
        self._folder, self._path, self._name = folder, folder / FILENAME, uuid.uuid4().hex
        self._done, self._turn, self.until = threading.Event(), threading.Lock(), 0.0

    @contextlib.contextmanager
    def held(self) -> Iterator["_Lease"]:
        self._outwait()
        self._write(_LEASE_SECONDS)
        time.sleep(_LEASE_SECONDS / 30)  # of two that start at once, the later writer wins
        require(self._read()[0] == self._name, f"another trainer is starting in {self._folder}")
        (thread := threading.Thread(target=self._keep_renewing, daemon=True)).start()
        try:
            yield self
        finally:
            self._done.set()
            thread.join()
            with contextlib.suppress(OSError, RunError):  # it then runs out by itself
                self.renew(0)

    def renew(self, seconds: float | None = None) -> None:
        with self._turn:
            if self._read()[0] not in (self._name, ""):
                raise RunError(f"another trainer has taken over {self._folder}, so this one stops")
            self._write(_LEASE_SECONDS if seconds is None else seconds)

    def _outwait(self) -> None:
        """A pre-empted job may be back before its lease has run out. Only a live holder renews it."""
        first = self._read()
        end = min(first[1], time.time() + _LEASE_SECONDS)
        if end > time.time():
            log.info("Waiting up to %.0f s for the last trainer of %s.", end - time.time(), self._folder)
        while end > time.time():
            time.sleep(_LEASE_SECONDS / 60)
            if (now := self._read()) != first:
                require(now[1] <= time.time(), f"another trainer is running in {self._folder}")
                return

    def _keep_renewing(self) -> None:
        while not self._done.wait(_LEASE_SECONDS / 6):
            with contextlib.suppress(OSError, RunError):  # the next try may succeed, or else `check` raises
                self.renew()

    def _read(self, tries: int = 2) -> tuple[str, float]:
        """The holder's name, and when its lease ends. In a bucket, a read that meets a renewal fails."""
        try:
            name, until = self._path.read_text().split()
            return name, float(until)
        except (FileNotFoundError, ValueError):
            return "", 0.0
        except Exception as error:  # each bucket's client has errors of its own
            if tries > 1:
                return self._read(tries - 1)
            raise OSError(f"cannot read {self._path}: {error}") from error

    def _write(self, seconds: float) -> None:
        until = time.time() + seconds
        storage.write(self._path, f"{self._name} {until}")
        self.until = until
