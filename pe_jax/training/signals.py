"""Stopping a run between steps, when a signal asks for that."""

import contextlib
import signal
import threading
from collections.abc import Iterator

from pe_jax.errors import RunError


class Interrupted(RunError):
    """A signal stopped the run, after its state was saved."""

    def __init__(self, number: int, step: int) -> None:
        super().__init__(
            f"stopped by {signal.Signals(number).name} and saved at step {step}; run again to resume"
        )
        self.exit_status = 128 + number


@contextlib.contextmanager
def collected() -> Iterator[list[int]]:
    """Collects SIGTERM and Ctrl-C, for the loop to act on between steps. A second Ctrl-C acts at once."""
    received: list[int] = []

    def handle(number: int, _: object) -> None:
        if number == signal.SIGINT and number in received:
            raise KeyboardInterrupt
        received.append(number)

    numbers = (signal.SIGTERM, signal.SIGINT) if threading.current_thread() is threading.main_thread() else ()
    handlers = {number: signal.signal(number, handle) for number in numbers}
    try:
        yield received
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler or signal.SIG_DFL)
