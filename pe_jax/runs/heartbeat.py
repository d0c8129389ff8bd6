"""A small file that a trainer keeps rewriting, to show that it is alive and how far it has come.

The lock cannot show this, as some shared disks hide one host's locks from another. Nor can the metrics, which reach
a bucket only with each checkpoint.
"""

import collections
import contextlib
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

from etils import epath

from pe_jax import storage
from pe_jax.runs.metrics import Row

FORMAT = 1
FILENAME = ".heartbeat.json"

_PERIOD = 5.0  # seconds between two beats
_SILENCE = 30.0  # seconds without a beat, after which the trainer counts as dead
_RECENT_ROWS = 100  # over which the pace is measured


@contextlib.contextmanager
def beating(folder: epath.Path, start: int, last_step: int) -> Iterator[Callable[[Row], None]]:
    """Rewrites the file from a thread, and removes it at the end. It gives a function to call with each logged row."""
    path, done = folder / FILENAME, threading.Event()
    logged: collections.deque[tuple[int, float]] = collections.deque(maxlen=_RECENT_ROWS)  # steps and times
    progress: Row = {"step": start}

    def record(row: Row) -> None:
        nonlocal progress
        logged.append((row["step"], time.monotonic()))
        latest = {key: row.get(key) for key in ("step", "loss", "tokens_per_second")}
        (first_step, first_time), (step, now) = logged[0], logged[-1]
        if step > first_step:  # this pace includes evaluating and saving, which the throughput leaves out
            latest["seconds_left"] = (last_step - step) * (now - first_time) / (step - first_step)
        progress = latest

    def beat() -> None:
        with contextlib.suppress(OSError):  # a missed beat must not stop the run
            storage.write_json(path, {"format": FORMAT, "time": time.time()} | progress)

    def keep_beating() -> None:
        while not done.wait(_PERIOD):
            beat()

    beat()
    thread = threading.Thread(target=keep_beating, daemon=True)
    thread.start()
    try:
        yield record
    finally:
        done.set()
        thread.join()
        with contextlib.suppress(OSError), storage.writing(path):
            path.unlink()


def read(folder: epath.Path, tries: int = 2) -> dict[str, Any] | None:
    """The latest beat, or None if no trainer is alive. In a bucket, a read that meets a beat fails and is repeated."""
    path = folder / FILENAME
    try:
        beat = storage.read_manifest(path, FORMAT, "time", "step")
    except FileNotFoundError:
        return None
    except Exception:  # each bucket's client has errors of its own
        if tries > 1:
            return read(folder, tries - 1)
        raise
    return beat if time.time() - beat["time"] < _SILENCE else None
