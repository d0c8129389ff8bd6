"""Runs the command line in processes of its own, and reads what it leaves."""

import contextlib
import json
import os
import resource
import socket
import subprocess
import sys
import time
from pathlib import Path

import numpy as np

from pe_jax import storage
from pe_jax.models import sharding, weights
from pe_jax.runs.run import Run

ROOT = Path(__file__).parent.parent


def start(*arguments, devices=1, before="", **options):
    """`before` is Python that the process runs first."""
    environment = {
        # Many of these processes compile the same programs.
        "JAX_COMPILATION_CACHE_DIR": str(storage.cache() / "compiled"),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
        **os.environ,
        "JAX_PLATFORMS": "cpu",
        "JAX_NUM_CPU_DEVICES": str(devices),
    }
    script = f"{before}\nimport runpy; runpy.run_module('pe_jax', run_name='__main__')"
    command = [sys.executable, "-c", script, *map(str, arguments)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen(command, cwd=ROOT, env=environment, **pipes, **options)


def free_address():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return f"127.0.0.1:{probe.getsockname()[1]}"


def start_hosts(count, *arguments, **options):
    job = f"--coordinator={free_address()}", f"--hosts={count}"
    return [start(*arguments, *job, f"--host-index={index}", **options) for index in range(count)]


def finish(process, status=0):
    """Waits for the process to end with `status`, and gives its output and its errors."""
    try:
        output, errors = process.communicate(timeout=400)
    finally:
        process.kill()
    assert process.returncode == status, errors
    return output, errors


def wait_until(condition, process):
    """Whether `condition()` came true before the process ended."""
    deadline = time.monotonic() + 400
    while process.poll() is None and time.monotonic() < deadline:
        if condition():
            return True
        time.sleep(0.002)
    return False


def rows(folder):
    path = Path(folder, "metrics.jsonl")
    return [json.loads(line) for line in path.read_text().split("\n")[:-1]] if path.exists() else []


def losses(folder):
    return [(row["step"], row["loss"]) for row in rows(folder)]


def final_weights(folder):
    model = Run(storage.path(folder), trust_code=True).model(sharding.make_mesh(sharding.MeshConfig()))
    return {name: np.asarray(x) for name, x in weights.split(model)[1].items()}


def assert_same_run(folder, other):
    """Bit for bit, with no step logged twice."""
    assert losses(folder) == losses(other)
    np.testing.assert_equal(final_weights(folder), final_weights(other))


@contextlib.contextmanager
def no_room(limit):
    """Writes past this size fail, as on a full disk."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (limit, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
