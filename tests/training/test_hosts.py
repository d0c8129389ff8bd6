"""Two real processes on loopback."""

import json
import shutil
import signal

import numpy as np
import pytest

from pe_jax.cli import main
from tests import processes

pytestmark = pytest.mark.system


def test_two_hosts_train_stop_and_evaluate_and_one_resumes(tiny, tmp_path, capsys):
    pod, laptop = tmp_path / "pod", tmp_path / "laptop"
    settings = [*tiny, "train.steps=60", "train.checkpoint_every=20", "eval.every=4", "eval.tokens=24"]
    leader, other = processes.start_hosts(
        2, "train", *settings, f"run_dir={pod}", "mesh.fsdp=2", "mesh.context=2", devices=2
    )
    try:
        assert processes.wait_until(lambda: len(processes.rows(pod)) >= 5, leader), leader.communicate()
        other.send_signal(signal.SIGTERM)  # one host hears it, and both stop at the same step
        assert "Training" in processes.finish(leader, 143)[1]
        assert "Training" not in processes.finish(other, 143)[1]
    finally:
        leader.kill()
        other.kill()

    evaluation = "eval", "length", str(pod), "--lengths=16,40", "--tokens=24", "--json"
    outputs = [
        processes.finish(host)[0] for host in processes.start_hosts(2, *evaluation, "--mesh=context=2")
    ]
    assert main(evaluation) == 0
    scores = [[row["loss"] for row in json.loads(text)] for text in (outputs[0], capsys.readouterr().out)]
    np.testing.assert_allclose(*scores, atol=1e-5)
    assert outputs[1] == ""

    for folder in (pod, laptop):
        assert main(["train", *settings, f"run_dir={folder}"]) == 0
    np.testing.assert_allclose(processes.losses(pod), processes.losses(laptop), atol=1e-4)
    scores = [[row["validation_loss/16"] for row in processes.rows(folder)[3::4]] for folder in (pod, laptop)]
    np.testing.assert_allclose(*scores, atol=1e-4)


@pytest.fixture
def started():
    """Starts two hosts, and leaves neither behind."""
    found = []

    def start(*arguments, **options):
        found.extend(processes.start_hosts(2, *arguments, **options))
        return found

    yield start
    for process in found:
        process.kill()
        process.communicate()


def pausing(function, host, marker, seconds):
    """Python that has one host pause before it first calls `function`, where no signal handler can run."""
    module, _, name = function.rpartition(".")
    return f"""
import ctypes, pathlib, pkgutil, signal, time
from pe_jax import hosts
owner, marker = pkgutil.resolve_name({module!r}), pathlib.Path({str(marker)!r})
def paused(*arguments, real=getattr(owner, {name!r}), **options):
    if hosts.index() == {host} and not marker.exists():
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
        marker.touch()
        ctypes.CDLL(None).sleep({seconds})
    return real(*arguments, **options)
setattr(owner, {name!r}, paused)
"""


PREPARING, SCORING = "pe_jax.data.prepared.assembly.copy", "pe_jax.evaluation.measures.length.evaluate"


@pytest.fixture
def commands(tiny, tmp_path):
    stored = shutil.copytree(processes.ROOT / "tests/stored/format-1/run", tmp_path / "stored")
    return {
        PREPARING: ["train", *tiny, f"run_dir={tmp_path}/run", f"data.cache_dir={tmp_path}/data"],
        SCORING: [
            "eval",
            "length",
            stored,
            "--data",
            tiny[0].partition("=")[2],
            "--lengths=16",
            "--tokens=24",
        ],
    }


def test_one_hosts_mistake_stops_all_with_its_message(tiny, started):
    mistake = "import sys; sys.argv += ['train.step=3'] * ('--host-index=1' in sys.argv)"
    leader, other = (
        processes.finish(host, 2)[1].splitlines() for host in started("train", *tiny, before=mistake)
    )
    assert "'train.step'" in other[-1]
    assert leader[-1] == other[-1].replace("pe-jax:", "pe-jax: host 1:")


@pytest.mark.parametrize(
    ("stage", "host"), [(PREPARING, 0), pytest.param(SCORING, 1, marks=pytest.mark.slow)]
)
def test_sigterm_outside_the_loop_stops_every_host(stage, host, commands, started, tmp_path):
    both = started(*commands[stage], before=pausing(stage, host, tmp_path / "paused", 999))
    assert processes.wait_until((tmp_path / "paused").exists, both[host]), both[host].communicate()
    both[host].terminate()
    for each in both:
        assert processes.finish(each, 143)[1].endswith("stopped by SIGTERM\n")


@pytest.mark.slow
@pytest.mark.parametrize(("stage", "host"), [(PREPARING, 0), (SCORING, 1)])
def test_hosts_wait_for_one_that_is_slow(stage, host, commands, started, tmp_path):
    """For longer than Gloo's 30 s, and with collectives among only some of the devices."""
    mesh = "--mesh=context=2,fsdp=2" if stage == SCORING else "mesh.fsdp=2"
    for each in started(
        *commands[stage], mesh, devices=2, before=pausing(stage, host, tmp_path / "paused", 45)
    ):
        processes.finish(each)
    assert (tmp_path / "paused").exists()


@pytest.mark.slow
@pytest.mark.parametrize("killed", [0, 1])
def test_a_host_that_is_killed_takes_the_other_with_it(killed, commands, started, tmp_path):
    both = started(*commands[PREPARING], before=pausing(PREPARING, 0, tmp_path / "paused", 999))
    assert processes.wait_until((tmp_path / "paused").exists, both[0]), both[0].communicate()
    both[killed].kill()
    assert both[1 - killed].wait(timeout=80) != 0  # JAX's default is 100 s
