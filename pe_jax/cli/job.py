"""The process that a command runs in: its compilation cache, and its part in a job of many hosts."""

import contextlib
import logging
import os
import select
import signal
import socket
import sys
import threading
import time
import traceback
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NoReturn

import jax

from pe_jax import compilation, hosts
from pe_jax.errors import RunError, explain, printable
from pe_jax.models import cpu
from pe_jax.options import flag
from pe_jax.training import launchers

_GRACE = 5  # seconds that a host has to clear up, once another has failed
_leaving = threading.Lock()

# What may differ between hosts. A config is compared once it is read.
_PER_HOST = "coordinator", "host_index", "settings"


@contextlib.contextmanager
def joined(command: str, given: Mapping[str, Any], paths: Sequence[str | None]) -> Iterator[None]:
    """With many hosts, all start once they agree on the command and its inputs, and all end with one status.

    `given` has the value of each option, and `paths` has those values that name files.
    """
    if "coordinator" in given:
        cpu.keep_freed_memory()
        launchers.connect(given["coordinator"], given["hosts"], given["host_index"])
    if hosts.count() == 1:
        is_planning = "topology" in given  # a program for chips that are not here cannot be loaded again
        with contextlib.nullcontext() if is_planning else compilation.cached():
            yield
        return
    with _watched():
        launchers.share_gpus()
        _quieten()
        _agree(command, given, paths)
        yield


def _agree(command: str, given: Mapping[str, Any], paths: Sequence[str | None]) -> None:
    from pe_jax.training import inputs  # which loads the whole trainer, as `check` need not

    shared = {key: value for key, value in given.items() if key not in _PER_HOST}
    hosts.agree({"the command": command})
    hosts.agree({"RUN" if key == "runs" else flag(key): value for key, value in shared.items()})
    devices = f"{jax.local_device_count()} x {jax.local_devices()[0].device_kind}"
    facts: dict[str, object] = {"the hardware": devices, **inputs.of_software()}
    for name in filter(None, [*given.get("runs", ()), given.get("against")]):
        facts |= inputs.of_model(name)
    for path in filter(None, [*paths, given.get("parser")]):
        facts |= inputs.of_files(path)
    hosts.agree(facts)


def _quieten() -> None:
    """Only the leader prints results and notes."""
    # Collective libraries write notes to file descriptor 1, where they would spoil the JSON.
    results = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    sys.stdout = results if hosts.is_leader() else Path(os.devnull).open("w")  # noqa: SIM115
    if not hosts.is_leader():
        logging.getLogger("pe_jax").setLevel(logging.ERROR)


@contextlib.contextmanager
def _watched() -> Iterator[None]:
    """Ends the process when this host or another fails, or is told to stop, whatever the main thread waits for."""
    done, (signals, wakeup) = threading.Event(), socket.socketpair()

    def left_to_the_watcher(number: int, frame: object) -> None:
        """Python would run a handler only once a compilation or a collective has ended."""

    def watch() -> None:
        while not done.is_set():
            arrived = signals.recv(64) if select.select([signals], [], [], 0.5)[0] else b""
            # The training loop has a handler of its own, and saves first.
            if signal.SIGTERM in arrived and signal.getsignal(signal.SIGTERM) is left_to_the_watcher:
                _leave(128 + signal.SIGTERM, "stopped by SIGTERM")
            if (cause := hosts.ending()) and not done.wait(_GRACE * (cause.status < 128)):
                _leave(cause.status, "")

    wakeup.setblocking(False)
    signal.set_wakeup_fd(wakeup.fileno())
    signal.signal(signal.SIGTERM, left_to_the_watcher)
    (watcher := threading.Thread(target=watch, daemon=True)).start()
    stopped = None
    try:
        try:
            yield
        except RunError as error:
            if error.exit_status < 128:
                raise
            stopped = error  # by a signal, at a step that all hosts agreed on
        hosts.exchange(topic="finished")  # JAX's own wait at exit has a time limit
    except BaseException as error:
        _leave(*(explain(error) or _unexpected(error)))
    done.set()
    watcher.join()
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    signal.set_wakeup_fd(-1)
    signals.close()
    wakeup.close()
    if stopped:
        raise stopped


def _unexpected(error: BaseException) -> tuple[int, str]:
    summary = traceback.format_exception_only(error)[0].partition("\n")[0]
    if "Gloo" in summary or "NCCL" in summary:
        return 1, f"lost contact with another host: {summary}"
    if not hosts.ending():  # or else it follows from that
        traceback.print_exception(error)
    return 1, summary


def _leave(status: int, message: str) -> NoReturn:
    """Exits with the job's first failure. A normal exit would wait for hosts that are waiting for this one."""
    with _leaving:
        try:
            first = hosts.end(status, message)
            status, named = first.status, f"host {first.host}: {first.message}"
            sys.stdout.flush()
            shown = printable(message if message == first.message else named)
            print(f"pe-jax: {shown}", file=sys.stderr, flush=True)
            # The coordinator goes last, since JAX aborts a host that loses it.
            left, deadline = hosts.tally("pe_jax/left", 1), time.monotonic() + _GRACE + 2
            while hosts.index() == 0 and left < hosts.count() and time.monotonic() < deadline:
                time.sleep(0.1)
                left = hosts.tally("pe_jax/left")
            time.sleep(0.5 * (hosts.index() == 0))
        finally:
            os._exit(status)
