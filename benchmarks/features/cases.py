"""What a feature is, and how it is timed."""

import os
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import jax

from benchmarks.features.inputs import Inputs

_COMPILING = "/jax/core/compile/backend_compile_duration"
_TOO_LONG_TO_REPEAT = 30  # seconds, beside which compiling is small


class Case(NamedTuple):
    """One feature at one size.

    Attributes:
        size: The input, in words.
        python: Does the work through the Python API.
        against: The peer or the floor, in words.
        peer: Gives the CPU seconds of that peer or floor. It is called after `python`.
        command: The arguments of `pe-jax` that do the same work, if there is such a command.
        reset: Removes whatever a call leaves behind that would spare the next one its work.
        is_cold: Whether compiling is what is timed. If so, each call has an empty cache, and none is repeated.
    """

    size: str
    python: Callable[[], object]
    against: str
    peer: Callable[[], float]
    command: Sequence[str] | None = None
    reset: Callable[[], object] = lambda: None
    is_cold: bool = False


Feature = Callable[[Inputs, int], Case]  # given the scale: 1 for the small input

_compilations: list[str] = []
jax.monitoring.register_event_duration_secs_listener(
    lambda event, seconds, **_: _compilations.append(event) if event == _COMPILING else None
)


def seconds(call: Callable[[], object]) -> float:
    """The CPU seconds of one call, summed over the threads."""
    time.sleep(0.05)  # the threads of the call before spin for a while after it ends
    start = time.process_time()
    jax.block_until_ready(call())
    return time.process_time() - start


def first_and_warm(
    call: Callable[[], object], reset: Callable[[], object] = lambda: None
) -> tuple[float, float]:
    """The CPU seconds of a first call, and of one that has nothing left to compile."""
    reset()
    _compilations.clear()
    first = seconds(call)
    if not _compilations or first > _TOO_LONG_TO_REPEAT:
        return first, first
    reset()
    return first, seconds(call)


def warm(call: Callable[[], object]) -> Callable[[], float]:
    """A `Case.peer` that times a second call."""
    return lambda: min(seconds(call), seconds(call))


def of_process(
    command: Sequence[str], folder: Path, environment: Mapping[str, str] = {}
) -> tuple[float, float, int]:
    """The CPU seconds of `python *command`, its longest silence in seconds by the clock, and its exit status."""
    paths = os.pathsep.join(map(os.path.abspath, sys.path))
    with subprocess.Popen(
        [sys.executable, *command],
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        cwd=folder,
        env=os.environ | {"PYTHONPATH": paths} | dict(environment),
    ) as process:
        heard, longest = time.monotonic(), 0.0
        with (folder / "command.log").open("wb") as log:
            while output := process.stdout.read1():
                longest, heard = max(longest, time.monotonic() - heard), time.monotonic()
                log.write(output)
        _, status, usage = os.wait4(process.pid, 0)
        longest = max(longest, time.monotonic() - heard)
    return usage.ru_utime + usage.ru_stime, longest, os.waitstatus_to_exitcode(status)
