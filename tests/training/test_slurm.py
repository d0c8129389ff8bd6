"""Preparing data and training a job array under a real Slurm, on this one machine."""

import json
import random
import re
import sys
import tempfile
from pathlib import Path

import pytest

import pe_jax as pe
from pe_jax.cli import main
from tests import processes, slurm

pytestmark = [pytest.mark.slow, pytest.mark.system]

# The command as it is, but that it names each shard that it makes, and waits before a step while `hold` exists.
PE_JAX = """#!{python}
import os, sys, time
sys.path.insert(0, {root!r})
from pe_jax import cli
from pe_jax.data.prepared import workers
from pe_jax.training.monitor import Monitor

finish, before = workers._finish, Monitor.before

def named(path, job):
    print(f"task {{os.environ['SLURM_PROCID']}} makes {{path}}", file=sys.stderr, flush=True)
    return finish(path, job)

def paced(*arguments):
    time.sleep(1 if os.path.exists("hold") else 0)
    before(*arguments)

workers._finish, Monitor.before = named, paced
sys.exit(cli.main())
"""


@pytest.fixture(scope="module")
def cluster():
    """Its folder has a short name, since that of a socket is limited."""
    with tempfile.TemporaryDirectory() as name:
        (command := Path(name, "bin/pe-jax")).parent.mkdir()
        command.write_text(PE_JAX.format(python=sys.executable, root=str(processes.ROOT)))
        command.chmod(0o755)
        with slurm.started(Path(name)) as started:
            yield started


def listening(cluster):
    """The address on which each program listens, without the port."""
    lines = cluster.run("ss", "--listening", "--tcp", "--udp", "--numeric", "--processes", "--no-header")
    return set(re.findall(r'(\S+):\d+ +\S+ +users:\(\("([^"]+)"', lines))


def test_the_cluster_can_be_reached_only_on_loopback(cluster):
    assert listening(cluster) == {("127.0.0.1", "slurmctld"), ("127.0.0.1", "slurmd")}
    assert [link["ifname"] for link in json.loads(cluster.run("ip", "-json", "link", "show", "up"))] == ["lo"]


def test_two_tasks_share_the_shards_and_prepare_the_set_of_one(cluster, tmp_path, capsys):
    (corpus := tmp_path / "corpus").mkdir()
    rng = random.Random(0)
    for number in range(4):  # each is large enough to be a shard
        texts = ("".join(rng.choices("abcdefghij   ", k=4000)) for _ in range(300))
        (corpus / f"{number}.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    command = ["prepare", "--json", f"data.path={corpus}", "data.tokenizer=bytes"]
    errors = tmp_path / "errors"
    shared = cluster.run(
        "srun", "--ntasks=2", f"--error={errors}", "pe-jax", *command, f"data.cache_dir={tmp_path}/two"
    )
    made = re.findall(r"task (\d) makes (\S+npz)", errors.read_text())
    assert {task for task, _ in made} == {"0", "1"}
    assert len({shard for _, shard in made}) == len(made)

    assert main([*command, f"data.cache_dir={tmp_path}/one"]) == 0
    assert json.loads(shared.replace("/two/", "/one/")) == json.loads(capsys.readouterr().out)


def test_a_job_array_trains_a_sweep_through_a_time_limit_and_a_cancellation(cluster, tiny, tmp_path, capsys):
    sweep, steps = tmp_path / "sweep", 400
    settings = [*tiny, "model.attention=reference", f"train.steps={steps}", "train.log_every=10"]
    settings += [f"train.checkpoint_every={steps}", f"data.cache_dir={tmp_path}/prepared"]
    arguments = [*settings, "sweep.seed=[0,1]", f"run_dir={sweep}"]

    def submit_what_is_left():
        capsys.readouterr()
        assert main(["train", *arguments, "--list"]) == 0
        array = capsys.readouterr().err.split()[-1]
        script = processes.ROOT / "examples/sweep.sbatch"
        return array, cluster.run("sbatch", "--parsable", array, script, *arguments).strip()

    def states():
        return [(row["state"], row["step"]) for row in pe.status(sweep)] if sweep.exists() else []

    def output(task):
        return (cluster.folder / f"slurm-{task}.out").read_text()

    (cluster.folder / "hold").touch()
    array, job = submit_what_is_left()
    first, last = f"{job}_0", f"{job}_1"  # the last has the id of the whole array
    assert array == "--array=0-1"
    cluster.wait_until(lambda: [state for state, step in states() if step] == ["running"] * 2)
    assert {address for address, _ in listening(cluster)} == {"127.0.0.1"}
    assert (output(first) + output(last)).count(f" into {tmp_path}/prepared") == 1

    # Slurm now finds this task within five minutes of its limit. The other must train on.
    cluster.run("scontrol", "update", f"JobId={last}", "TimeLimit=5")
    cluster.wait_until(lambda: cluster.job(last)["JobState"] == "PENDING")
    cluster.run("scontrol", "hold", last)
    assert [state for state, _ in states()] == ["running", "stopped"]
    (saved,) = re.findall(r"stopped by SIGTERM and saved at step (\d+)", output(last))

    cluster.run("scancel", first)
    cluster.wait_until(lambda: cluster.job(first)["JobState"] == "CANCELLED")
    assert (cluster.job(first)["Restarts"], "saved at step" in output(first)) == ("0", True)

    (cluster.folder / "hold").unlink()
    cluster.run("scontrol", "update", f"JobId={last}", "TimeLimit=60", "StartTime=now")
    cluster.run("scontrol", "release", last)
    cluster.wait_until(lambda: not cluster.run("squeue", "--noheader"))
    assert (cluster.job(last)["JobState"], cluster.job(last)["Restarts"]) == ("COMPLETED", "1")
    assert f"Resuming {sweep}/seed=1 from step {saved}" in output(last)

    array, _ = submit_what_is_left()
    assert array == "--array=0"
    cluster.wait_until(lambda: not cluster.run("squeue", "--noheader"))
    assert states() == [("finished", steps)] * 2

    assert main(["train", *settings, "seed=1", f"run_dir={tmp_path}/whole"]) == 0
    processes.assert_same_run(sweep / "seed=1", tmp_path / "whole")
