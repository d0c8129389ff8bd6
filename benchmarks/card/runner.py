"""Gives each job a process of its own and a time limit, since a kernel with a wrong barrier never returns."""

import json
import os
import re
import signal
import subprocess
import sys
import time
from collections.abc import Iterator
from concurrent import futures
from pathlib import Path
from typing import Any

from benchmarks.card import guard
from benchmarks.card.stages import Job, Setting, Stage

ROOT = Path(__file__).parents[2]

GRACE = 30  # seconds for a stopped run to save itself in
SKIPPED = 3  # the exit status of a job that does not apply here
_SHORTEST = 20  # with fewer seconds left, no job starts
_JOB_MEMORY = 8e9

# What comes just before an error's message in a log.
_BEFORE_ERRORS = (
    r"Traceback .*\n(?:[ \t].*\n)+",  # of an exception
    r"(?:pe-jax|error): ",  # of train.py, and of a job that does not apply
    r"F\d{4} [^]\n]*\] (?=\w)",  # of a failed check in C++
)
_ERROR_START = re.compile(f"^(?:{'|'.join(_BEFORE_ERRORS)})", re.MULTILINE)
_IGNORED_ERROR = re.compile(r"^Exception ignored .*\n(?:Traceback .*\n(?:[ \t].*\n)+.*)?", re.MULTILINE)

Outcome = dict[str, Any]  # a status, and the rows that the job wrote until then


def probe(work: Path) -> Outcome:
    """Asks a job what the machine is, so that this process never takes the card."""
    return run(Job("machine", "machine", {}), work, seconds=120)


def run_stage(stage: Stage, setting: Setting) -> Iterator[tuple[Job, Outcome]]:
    """Each job with its outcome, as it ends."""
    deadline = time.monotonic() + stage.seconds
    room = max(int(min((os.cpu_count() or 1) / 2, setting.machine["memory"] / _JOB_MEMORY)), 1)

    def attempt(job: Job) -> tuple[Job, Outcome]:
        left = deadline - time.monotonic()
        if left < _SHORTEST:
            return job, {"status": "not reached", "rows": []}
        is_patient = stage.patience is not None and stage.patience < left
        return job, run(job, setting.work, stage.patience if is_patient else left, may_pause=not is_patient)

    with futures.ThreadPoolExecutor(1) as aside, futures.ThreadPoolExecutor(min(stage.at_once, room)) as pool:
        if stage.meanwhile:
            aside.submit(attempt, stage.meanwhile)
        for ended in futures.as_completed([pool.submit(attempt, job) for job in stage.jobs]):
            yield ended.result()


def run(job: Job, work: Path, seconds: float, may_pause: bool = False) -> Outcome:
    """Runs a job. It is stopped, with all that it started, after `seconds` or when this process ends."""
    (work / "logs").mkdir(parents=True, exist_ok=True)
    log, rows = (work / "logs" / (re.sub(r"\W+", "-", job.name) + end) for end in (".log", ".jsonl"))
    rows.write_text("")
    environment = os.environ | {
        "PE_JAX_CARD": job.imitate,
        "PE_JAX_CACHE": str(work / "cache"),
        "PJRT_NPROC": os.environ.get("PJRT_NPROC", "8"),  # the threads that the interpreter needs
        "HF_HUB_OFFLINE": "1",
        "JAX_TRACEBACK_FILTERING": "off",  # the whole traceback, and no footnote after it
        "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
        "XLA_PYTHON_CLIENT_MEM_FRACTION": "0.95",
    }
    environment.setdefault("JAX_COMPILATION_CACHE_DIR", str(work / "cache/compiled"))
    command = [sys.executable, "-m", "benchmarks.card.jobs", job.function, json.dumps(job.arguments), rows]
    with (
        log.open("w") as output,
        subprocess.Popen(
            [sys.executable, guard.__file__, str(GRACE), *command],
            cwd=ROOT,
            env=environment,
            stdin=subprocess.PIPE,  # leaving this block closes it, and waits for the guard to stop the job
            stdout=output,
            stderr=output,
            start_new_session=True,
        ) as process,
    ):
        try:
            status = describe(process.wait(seconds), log.read_text(errors="replace"))
        except subprocess.TimeoutExpired:
            status = "paused" if may_pause else f"failed: no end in {seconds:.0f} s"
    return {"status": status, "rows": [json.loads(line) for line in rows.read_text().split("\n")[:-1]]}


def describe(exit_status: int, log: str) -> str:
    """How a job ended, in one line, with the last error in its log."""
    if exit_status == 0:
        return "done"
    _, *errors = _ERROR_START.split(_IGNORED_ERROR.sub("", log))
    reason = " ".join(errors[-1].split())[:300] if errors else f"exit status {exit_status}"
    if exit_status == SKIPPED:
        return f"skipped: {reason}"
    if exit_status - 128 in signal.valid_signals():
        return f"failed: {signal.strsignal(exit_status - 128)}: {reason}"
    return f"failed: {reason}"
