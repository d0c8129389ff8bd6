"""Runs a command, and ends it, with all that it started, once standard input closes.

    python guard.py GRACE_SECONDS COMMAND...

The runner holds the other end of that pipe. So a job frees the card however the runner ends, even by SIGKILL.
"""

import contextlib
import os
import signal
import subprocess
import sys
import threading
import time


def main(grace: float, command: list[str]) -> int:
    """The command's exit status as a shell gives it: 128 + N after signal N."""
    job = subprocess.Popen(command, stdin=subprocess.DEVNULL, start_new_session=True)

    def send(number: int) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(job.pid, number)

    def stop_when_input_closes() -> None:
        os.read(sys.stdin.fileno(), 1)
        send(signal.SIGTERM)
        time.sleep(grace)
        send(signal.SIGKILL)

    threading.Thread(target=stop_when_input_closes, daemon=True).start()
    status = job.wait()
    send(signal.SIGKILL)  # whatever it left behind
    return status if status >= 0 else 128 - status


if __name__ == "__main__":
    sys.exit(main(float(sys.argv[1]), sys.argv[2:]))
