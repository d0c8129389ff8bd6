"""Real processes that are signalled, killed and starved of disk."""

import random
import resource
import shutil
import signal
import time

import numpy as np
import pytest

from pe_jax import storage
from pe_jax.runs import checkpoints
from tests import processes

pytestmark = pytest.mark.system


@pytest.fixture(scope="module")
def settings(tiny):
    return [
        *tiny,
        "model.dropout=0.1",
        "train.steps=90",
        "train.checkpoint_every=3",
        "train.keep_checkpoints=1",
    ]


@pytest.fixture(scope="module")
def unbroken(settings, tmp_path_factory):
    folder = tmp_path_factory.mktemp("unbroken")
    processes.finish(processes.start("train", *settings, f"run_dir={folder}"))
    assert [step for step, _ in processes.losses(folder)] == list(range(1, 91))
    return folder


def saved(folder):
    return max(checkpoints.steps(storage.path(folder / "checkpoints")), default=0)


@pytest.mark.parametrize("kills", [2, pytest.param(20, marks=pytest.mark.slow)])
def test_signals_and_kills_lose_nothing(settings, unbroken, tmp_path, kills):
    command, rng, inside_a_save = ["train", *settings, f"run_dir={tmp_path}"], random.Random(0), 0

    def saving():
        return any(tmp_path.glob("checkpoints/*tmp*"))

    for number in [signal.SIGTERM, signal.SIGINT, *[signal.SIGKILL] * kills]:
        process, before = processes.start(*command), len(processes.rows(tmp_path))
        goal = max(saved(tmp_path) + rng.randint(1, 4), before + 1)
        assert processes.wait_until(lambda goal=goal: len(processes.rows(tmp_path)) >= goal, process)
        if number == signal.SIGKILL and (not inside_a_save or rng.random() < 0.5):
            assert processes.wait_until(saving, process)
        else:
            time.sleep(rng.uniform(0, 0.05))
        process.send_signal(number)
        if number == signal.SIGKILL:
            processes.finish(process, -number)
            inside_a_save += saving()
        else:
            _, errors = processes.finish(process, 128 + number)
            assert f"saved at step {len(processes.rows(tmp_path))};" in errors
            assert saved(tmp_path) == len(processes.rows(tmp_path))

    processes.finish(processes.start(*command))
    assert inside_a_save
    processes.assert_same_run(tmp_path, unbroken)


def test_a_save_that_fails_is_an_error_and_spares_the_last_checkpoint(settings, unbroken, tmp_path):
    folder = shutil.copytree(unbroken, tmp_path / "run")
    process = processes.start("train", *settings, f"run_dir={folder}", "train.steps=96", "train.log_every=50")
    # Writes past this size fail as on a full disk. The metrics fit within it, and the weights do not.
    limit = (folder / "metrics.jsonl").stat().st_size + 1000
    resource.prlimit(process.pid, resource.RLIMIT_FSIZE, (limit, limit))
    _, errors = processes.finish(process, 1)
    assert "saving a checkpoint" in errors.splitlines()[-1]
    assert [path.name for path in (folder / "checkpoints").iterdir()] == ["90"]
    np.testing.assert_equal(processes.final_weights(folder), processes.final_weights(unbroken))
