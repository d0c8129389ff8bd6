"""A sweep whose runs are trained one at a time, and the status of its runs."""

import json
import shutil
import subprocess
import sys
import time

import pytest

import pe_jax as pe
from pe_jax import storage
from pe_jax.cli import main
from pe_jax.runs import heartbeat
from tests import processes

NAMES = ["seed=2", "seed=0", "seed=1"]  # which is not the order of their names


@pytest.fixture(scope="module")
def settings(tiny):
    """Those of tests/api/test_sweeps.py, which share their compiled programs."""
    return [*tiny, "model.attention=reference", "train.steps=4", "sweep.seed=[2,0,1]"]


def as_dict(settings):
    return dict(setting.split("=", 1) for setting in settings) | {"sweep.seed": [2, 0, 1]}


@pytest.fixture(scope="module")
def trained(settings, tmp_path_factory):
    """The sweep's folder with only its second run trained, and that run's status at each logged step."""
    folder, seen = tmp_path_factory.mktemp("array") / "sweep", []

    def watch(row):
        while (heartbeat.read(storage.path(folder / NAMES[1])) or {}).get("step") != row["step"]:
            time.sleep(0.01)
        seen.append(pe.status(folder)[1])

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(heartbeat, "_PERIOD", 0.05)
        (run,) = pe.sweep(None, as_dict(settings) | {"run_dir": folder}, index=1, on_metrics=watch)
    assert run.directory == folder / NAMES[1]
    return folder, seen


@pytest.fixture
def folder(trained, tmp_path):
    return shutil.copytree(trained[0], tmp_path / "runs/sweep")


def states(rows):
    return [row["state"] for row in rows]


def test_listing_writes_nothing(settings, tmp_path, capsys):
    assert main(["train", *settings, f"run_dir={tmp_path}/sweep", "--list"]) == 0
    table, errors = capsys.readouterr()
    expected = [[str(n), "not", "started", f"{tmp_path}/sweep/{name}"] for n, name in enumerate(NAMES)]
    assert [line.split() for line in table.splitlines()[2:]] == expected
    assert errors.endswith("--array=0-2\n")
    assert not list(tmp_path.iterdir())


def test_an_index_trains_one_run_where_the_whole_sweep_finds_it(settings, folder, capsys):
    command = ["train", *settings, f"run_dir={folder}"]
    assert [path.parent.name for path in folder.glob("*/run.json")] == [NAMES[1]]
    assert main([*command, "--list", "--json"]) == 0
    rows = json.loads(capsys.readouterr().out)
    assert rows == pe.list_runs(None, as_dict(settings) | {"run_dir": folder})
    assert states(rows) == ["not started", "finished", "not started"]
    assert main([*command, "--list"]) == 0
    assert capsys.readouterr().err.endswith("--array=0,2\n")

    assert main([*command, "--index", "1"]) == 0
    table, errors = capsys.readouterr()
    assert f"{folder / NAMES[1]} is finished" in errors
    assert [name for name in NAMES if name in table] == [NAMES[1]]
    assert [path.parent.name for path in folder.rglob("*.png")] == [NAMES[1]]


def test_a_run_that_is_stored_under_another_name_keeps_its_index(settings, folder):
    grown = as_dict(settings) | {"run_dir": folder, "sweep.model.encoding": ["rope", "pope"]}
    finished = [row for row in pe.list_runs(None, grown) if row["state"] == "finished"]
    assert finished == [{"index": 3, "run": str(folder / NAMES[1]), "state": "finished"}]


@pytest.mark.parametrize(
    ("change", "state"),
    [
        ({"train.steps": 8}, "stopped"),
        ({"train.steps": 2}, "other settings"),
        ({"train.learning_rate": 0.5}, "other settings"),
        ({"train.log_every": 3}, "finished"),
    ],
)
def test_a_listed_state_is_that_of_the_run_that_is_asked_for(settings, folder, change, state):
    assert pe.list_runs(None, as_dict(settings) | {"run_dir": folder} | change)[1]["state"] == state


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--index=3"], "no run has the index 3: this sweep's go from 0 to 2"),
        (["--index=-1"], "no run has the index -1"),
        (["--index="], "--index must be a whole number"),  # as an unset variable gives it
        (["--index=0", "--list"], "either --list or --index"),
        (["--json"], "applies only to --list"),
    ],
)
def test_mistakes_in_the_flags(settings, tmp_path, capsys, flags, message):
    assert main(["train", *settings, f"run_dir={tmp_path}", *flags]) == 2
    assert message in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


def test_status_follows_a_run_as_it_trains(trained):
    folder, seen = trained
    logged = processes.rows(folder / NAMES[1])
    figures = "step", "loss", "tokens_per_second"
    assert [[row[key] for key in figures] for row in seen] == [
        [row[key] for key in figures] for row in logged
    ]
    assert states(seen) == ["running"] * 4
    assert [row["seconds_left"] > 0 for row in seen] == [True, True, True, False]
    assert not (folder / NAMES[1] / heartbeat.FILENAME).exists()


def test_the_time_left_includes_pauses(tmp_path, monkeypatch):
    monkeypatch.setattr(heartbeat, "_PERIOD", 0.01)
    with heartbeat.beating(storage.path(tmp_path), 0, 100) as record:
        with monkeypatch.context() as patch:
            for step, seconds in (10, 500.0), (20, 510.0), (30, 560.0):
                patch.setattr(heartbeat.time, "monotonic", lambda seconds=seconds: seconds)
                record({"step": step, "loss": 1.0, "tokens_per_second": 1e9})
        while (beat := heartbeat.read(storage.path(tmp_path)))["step"] != 30:
            time.sleep(0.01)
    assert beat["seconds_left"] == 70 * 3


def test_status_needs_no_jax(folder):
    script = f"""
import sys
sys.modules.update(dict.fromkeys(["jax", "jaxlib", "flax", "orbax", "matplotlib"]))
import pe_jax as pe
from pe_jax import cli
assert len(pe.status({str(folder)!r})) == 3
sys.exit(cli.main(["status", {str(folder.parent)!r}]))
"""
    command = [sys.executable, "-c", script]
    table = subprocess.run(command, check=True, cwd=processes.ROOT, capture_output=True, text=True).stdout
    last = processes.rows(folder / NAMES[1])[-1]
    finished = ["finished", "4/4", f"{last['loss']:.3f}", f"{last['tokens_per_second']:,.0f}", "-"]
    waiting = ["not", "started", *"----"]
    assert [line.split() for line in table.splitlines()[2:]] == [
        [str(folder / name), *cells] for name, cells in zip(NAMES, [waiting, finished, waiting], strict=True)
    ]


def test_a_run_that_was_killed_is_stopped_once_its_heartbeat_is_old(folder):
    run = folder / NAMES[1]
    (run / "checkpoints/4").rename(run / "checkpoints/1")
    (run / "checkpoints/4.orbax-checkpoint-tmp").mkdir()
    rows = [{"step": step, "loss": 2.5, "tokens_per_second": 64.0} for step in (1, 2, 3)]
    (run / "metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows) + '{"step": 4, "lo')
    for age, state in (1, "running"), (31, "stopped"):
        (run / heartbeat.FILENAME).write_text(json.dumps({"format": 1, "time": time.time() - age, "step": 3}))
        (row,) = pe.status(run)
        assert row["state"] == state
    assert (row["step"], row["saved_step"], row["loss"]) == (3, 1, 2.5)
    assert row["seconds_left"] == 3 * 8 * 16 / 64


@pytest.mark.parametrize("name", ["run.json", "config.yaml", "metrics.jsonl", heartbeat.FILENAME])
def test_a_damaged_run_does_not_hide_the_others(folder, name, capsys):
    shutil.copytree(folder / NAMES[1], folder / NAMES[0])
    (folder / NAMES[0] / name).write_text("{]\n")
    assert main(["status", str(folder), "--json"]) == 0
    output, errors = capsys.readouterr()
    assert states(json.loads(output)) == ["unreadable", "finished", "not started"]
    assert str(folder / NAMES[0] / name) in errors


def test_the_status_of_a_run_of_the_first_release_and_of_no_run(tmp_path):
    (row,) = pe.status(processes.ROOT / "tests/stored/format-1/run")
    assert (row["state"], row["step"]) == ("finished", row["steps"])
    with pytest.raises(pe.UserError, match="has no runs"):
        pe.status(tmp_path)
    with pytest.raises(pe.UserError, match="does not exist"):
        pe.status(tmp_path / "nowhere")
