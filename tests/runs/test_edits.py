"""Editing the file of an encoding leaves a sweep's finished runs alone, unless their own code has changed."""

import shutil
from pathlib import Path

import numpy as np
import pytest

import pe_jax as pe
from pe_jax.config import loading
from pe_jax.training import parent
from tests.runs.test_run import ready, restart

CODE = """import dataclasses, pe_jax as pe
RATE = 0.1
@dataclasses.dataclass(frozen=True)
class A(pe.Encoding):
    def lag_bias(self, params, lag, context):
        return -RATE * abs(lag)
"""
MORE = "# A comment.\nclass B(A):\n    pass\n"


@pytest.fixture(scope="module")
def trained(tiny, tmp_path_factory):
    home = tmp_path_factory.mktemp("home")
    (home / "mine.py").write_text(CODE)
    settings = dict(setting.split("=") for setting in [*tiny, "model.attention=reference", "train.steps=1"])
    pe.sweep(None, settings | {"sweep.model.encoding": [f"{home}/mine.py:A"], "run_dir": home / "runs"})
    return home, settings


@pytest.fixture
def sweep(trained, tmp_path):
    """Writes the file, and gives the arguments of a sweep over some of its classes."""
    home, settings = trained
    shutil.copytree(home / "runs", tmp_path / "runs")

    def edited(code, *classes):
        (home / "mine.py").write_text(code)
        restart()
        encodings = [f"{home}/mine.py:{name}" for name in classes]
        return None, settings | {"sweep.model.encoding": encodings, "run_dir": str(tmp_path / "runs")}

    return edited


def states(arguments):
    return [row["state"] for row in pe.list_runs(*arguments)]


def test_another_class_and_a_comment_leave_a_run_finished(sweep):
    assert states(sweep(CODE + MORE, "A", "B")) == ["finished", "not started"]
    (run,) = pe.sweep(*sweep(CODE + MORE, "A"))
    assert (run.directory / "code/0-mine.py").read_text() == CODE


def test_a_run_starts_from_one_whose_file_has_grown(trained, sweep):
    (row,) = pe.list_runs(*sweep(CODE + MORE, "A"))
    file = f"{trained[0]}/mine.py"
    (config,) = loading.load([f"init_from={row['run']}", f"model.encoding={file}:A"]).runs
    assert parent.find(config).code_files == [file]


def test_changed_code_trains_beside_the_old_run_and_the_report_tells_them_apart(sweep, tmp_path, monkeypatch):
    monkeypatch.setattr("pe_jax.evaluation.plots.render", lambda *figure: b"")
    changed, tokens = CODE.replace("0.1", "3.0"), np.arange(9)[None]
    (old,) = pe.sweep(*sweep(CODE, "A"))
    before = old.logits(tokens)
    (new,) = pe.sweep(*sweep(changed, "A"))
    assert new.directory.name.startswith(f"{old.directory.name},code=")
    np.testing.assert_array_equal(pe.runs.load(old.directory, trust_code=True).logits(tokens), before)
    groups = {line["group"] for line in pe.report(tmp_path / "runs", tmp_path / "report")}
    assert len(groups) == 2
    assert f"A ({new.directory.name.rpartition(',')[2]})" in groups

    for code, run in [(changed + MORE, new), (CODE, old)]:
        for more in ({}, {"sweep.seed": [0]}):  # which gives the runs other names
            (row,) = pe.list_runs(None, sweep(code, "A")[1] | more)
            assert (Path(row["run"]).name, row["state"]) == (run.directory.name, "finished")


def test_a_folder_that_the_user_named_never_takes_other_code(trained, sweep):
    (row,) = pe.list_runs(*sweep(CODE, "A"))
    sweep(CODE.replace("0.1", "3.0"))
    settings = [f"{key}={value}" for key, value in trained[1].items()]
    with pytest.raises(pe.UserError, match=r"mine\.py has been edited"):
        ready([*settings, f"model.encoding={trained[0]}/mine.py:A", f"run_dir={row['run']}"], 1)
