"""A sweep in which a run diverges, and what later commands make of it."""

import json
import re
import shutil

import optax
import pytest

import pe_jax as pe
from pe_jax import storage
from pe_jax.api import training
from pe_jax.cli import main
from pe_jax.evaluation import plots
from pe_jax.runs import sweeps
from tests import processes

RATES = "sweep.train.learning_rate=[1e30,3e-3,1e-3]"  # which is not the order of their names


@pytest.fixture(scope="module")
def swept(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("swept") / "runs"
    settings = [*tiny, "model.attention=reference", "train.steps=4", RATES]
    assert main(["train", *settings, f"run_dir={folder}"]) == 1
    return folder, settings


@pytest.fixture
def folder(swept, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return shutil.copytree(swept[0], tmp_path / "runs")


def differences(table, gains=0):
    """Each rate in the order of the table, with its difference if it has one: the signed figure after any `gains`."""
    lines = [line for line in table.splitlines() if "learning_rate=" in line]
    return [(re.search(r"learning_rate=(\S+)", x)[1], re.findall(r" [+-]\d\.\d+", x)[gains:]) for x in lines]


def test_a_retry_and_an_evaluation_show_the_other_runs_against_one_baseline(swept, folder, capsys):
    capsys.readouterr()
    assert main(["train", *swept[1], f"run_dir={folder}", "eval.tokens=64"]) == 1
    trained, errors = capsys.readouterr()
    assert errors.count("measured with other `eval` keys") == 2
    assert re.fullmatch(r"pe-jax: 1 of 3 runs diverged: \S+=1e30 at step \d", errors.splitlines()[-1])
    assert main(["eval", "length", str(folder), "--lengths=16", "--tokens=32"]) == 0
    evaluated, errors = capsys.readouterr()
    assert re.search(r"=1e30 diverged at step \d, and is left out", errors)
    (first, none), (second, (gap,)) = differences(trained)
    assert (first, none, second) == ("3e-3", [], "1e-3")
    assert float(gap) > 0
    assert differences(evaluated, gains=1) == differences(trained)


def test_a_report_marks_the_run_that_diverged_and_never_chooses_it(folder, monkeypatch):
    monkeypatch.setattr(plots, "render", lambda *figure: b"")
    step = json.loads((folder / "learning_rate=1e30/run.json").read_text())["diverged_at"]
    pe.report(folder, "all")
    assert f"learning_rate=1e+30, diverged at step {step}" in (folder.parent / "all/report.html").read_text()
    lines = pe.report(folder, "best", best="train.learning_rate")
    (loss,) = (line["mean"] for line in lines if (line["evaluation"], line["metric"]) == ("length", "loss"))
    assert loss == json.loads((folder / "learning_rate=3e-3/results/length.json").read_text())[0]["loss"]


def test_training_a_part_of_a_sweep_keeps_its_first_run(tmp_path):
    folder = storage.path(tmp_path)

    def order_after(names):
        sweeps.record_order(folder, [folder / name for name in names])
        return "".join(run.name for run in sweeps.in_order(folder, [folder / name for name in "abcd"]))

    assert [order_after(names) for names in ("cb", "b", "db", "bdca")] == ["cbad", "cbad", "cbda", "bdca"]


@pytest.mark.parametrize(
    "text",
    [
        "sweep: {train.learning_rate: [1e-4, 1e-1]}",
        "arms: {plain: {}, decayed: {train.weight_decay: 0.1}}",
        "arms: {plain: {sweep: {train.clip: [1, 2]}}}",
    ],
)
def test_a_key_that_the_optimiser_replaces_cannot_tell_runs_apart(tmp_path, text):
    (tmp_path / "c.yaml").write_text(text)
    with pytest.raises(pe.UserError, match=r"train\.\w+ cannot be swept, or set by an arm, where optimizer="):
        pe.sweep(tmp_path / "c.yaml", {"run_dir": tmp_path}, optimizer=optax.sgd(0.1))


def test_an_arm_with_a_built_in_optimiser_may_sweep_its_rate_beside_one_with_an_object():
    arms = {"own": {"train.optimizer": optax.sgd(0.1)}, "adamw": {"sweep.train.learning_rate": [0.1, 0.2]}}
    assert len(training._experiment(None, {"arms": arms}, None, None).runs) == 3
    with pytest.raises(pe.UserError, match=r"train\.clip cannot be swept"):
        training._experiment(None, {"arms": arms, "arms.own.train.clip": 2}, None, None)


@pytest.mark.slow
@pytest.mark.system
def test_two_hosts_go_on_together_after_a_run_diverges(swept, tmp_path):
    started = processes.start_hosts(2, "train", *swept[1], f"run_dir={tmp_path}")
    (table, errors), _ = (processes.finish(process, 1) for process in started)
    assert [rate for rate, _ in differences(table)] == ["3e-3", "1e-3"]
    assert "1 of 3 runs diverged" in errors


def test_status_names_the_run_that_diverged(folder):
    assert [row["state"] for row in pe.status(folder)] == ["diverged", "finished", "finished"]
