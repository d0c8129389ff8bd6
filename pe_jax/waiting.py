"""Breaks a long silence with a line that says what the process is doing, and how long that has left."""

import collections
import contextlib
import logging
import os
import threading
import time
from collections.abc import Iterator

from pe_jax import values
from pe_jax.errors import require

log = logging.getLogger(__name__)

_VARIABLE = "PE_JAX_PROGRESS_SECONDS"
_LONGEST_SILENCE = 4  # seconds, unless that variable is set
_RECENT = 60  # seconds over which the speed is measured


class Wait:
    """Some work that a person waits for. Its `label` may change as it goes."""

    def __init__(self, label: str) -> None:
        self.label, self._began = label, time.monotonic()
        self._marks = collections.deque([(self._began, 0.0)])  # times, each with the share that was then done

    def advance(self, share: float) -> None:
        """Notes what share of the work is done."""
        now = time.monotonic()
        self._marks.append((now, share))
        # The first part of the work includes compiling, so it sets the speed only until a second part is done.
        while len(self._marks) > 2 and (self._marks[0][1] == 0 or self._marks[1][0] < now - _RECENT):
            self._marks.popleft()

    def seconds_left(self) -> float | None:
        """An estimate from the recent speed. None before there is one, and once it has been overrun."""
        (first_time, first_share), (last_time, last_share) = self._marks[0], self._marks[-1]
        if last_share <= first_share:
            return None
        end = last_time + (1 - last_share) * (last_time - first_time) / (last_share - first_share)
        left = end - time.monotonic()
        return left if left > 0 else None

    def __str__(self) -> str:
        left = self.seconds_left()
        if left is None:
            return f"{self.label}: {clock(time.monotonic() - self._began)} so far"
        return f"{self.label}: {clock(left)} left"


_waits: list[Wait] = []  # the outermost first
_last_output = time.monotonic()


def note_output() -> None:
    """Whatever prints calls this, since that ends a silence."""
    global _last_output
    _last_output = time.monotonic()


@contextlib.contextmanager
def on(label: str) -> Iterator[Wait]:
    """Names the work that is done inside. The outermost use starts the thread that logs."""
    with contextlib.ExitStack() as stack:
        if not _waits:
            stack.enter_context(_logging_in_silences())
        _waits.append(wait := Wait(label))
        stack.callback(_waits.remove, wait)
        yield wait


@contextlib.contextmanager
def _logging_in_silences() -> Iterator[None]:
    longest = values.convert(float, os.environ.get(_VARIABLE) or _LONGEST_SILENCE, _VARIABLE)
    require(longest >= 0, f"{_VARIABLE} must be 0 or more, not {longest:g}")
    is_over = threading.Event()
    if longest == 0:
        yield
        return

    def watch() -> None:
        note_output()
        while not is_over.wait(_last_output + longest - time.monotonic()):
            if time.monotonic() >= _last_output + longest:
                _log_waits()
                note_output()

    thread = threading.Thread(target=watch, daemon=True)
    thread.start()
    try:
        yield
    finally:
        is_over.set()
        thread.join()


def _log_waits() -> None:
    """The innermost wait, after each one around it whose time left is known."""
    waits = list(_waits)
    shown = [wait for wait in waits if wait is waits[-1] or wait.seconds_left() is not None]
    if shown:
        log.info("  %s", "; ".join(map(str, shown)))


def clock(seconds: float) -> str:
    """As Slurm writes a time limit.

    >>> clock(61), clock(90_000)
    ('0:01:01', '1-01:00:00')
    """
    minutes, seconds = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    days, hours = divmod(hours, 24)
    return f"{days}-{hours:02}:{minutes:02}:{seconds:02}" if days else f"{hours}:{minutes:02}:{seconds:02}"
