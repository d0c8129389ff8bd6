"""Tasks with symbols of their own, from training to a report."""

import json

import pytest

import pe_jax as pe
from pe_jax.cli import main
from pe_jax.config import loading
from pe_jax.training.trainer import Trainer

pytestmark = pytest.mark.system

SMALL = "model.layers=1", "model.width=16", "model.heads=2", "train.steps=2", "seed=0", "model.encoding=pope"


def test_problems(tmp_path, capsys, monkeypatch, rows):
    monkeypatch.chdir(tmp_path)
    assert (
        main(["train", "position_indexing", *SMALL, "task.held_out=20", "task.test_length=20", "run_dir=run"])
        == 0
    )
    stored = [
        row
        for row in json.loads((tmp_path / "run/results/accuracy.json").read_text())
        if row["split"] == "test"
    ]
    assert [r["loss"] for r in rows("accuracy", "run")] == pytest.approx([r["loss"] for r in stored])
    assert max(row["length"] for row in rows("accuracy", "run", "--longest=40")) > 20
    assert len(rows("frequencies", "run", "--sequences=2")) == 8
    assert [(row["run"], row["reciprocal_rank"]) for row in rows("ranks", "run")] == [("pope", 1)]
    assert pe.evaluate("ranks", "run") == rows("ranks", "run")
    assert main(["report", "run"]) == 0
    assert "phase" in (tmp_path / "report/report.csv").read_text()
    assert main(["eval", "perplexity", "run", "--data=other.txt"]) == 2
    assert "makes its own problems" in capsys.readouterr().err


def test_sequences(tmp_path, capsys, monkeypatch, rows):
    monkeypatch.chdir(tmp_path)
    chorale = [[65, 60, 57, 53], [72, -1, 55, 52]]
    (tmp_path / "a.json").write_text(
        json.dumps({"train": [chorale] * 9, "valid": [chorale[::-1]], "test": [chorale * 3]})
    )
    assert main(["train", "jsb", *SMALL, "data.path=a.json", "train.length=16", "run_dir=run"]) == 0
    last = json.loads((tmp_path / "run/metrics.jsonl").read_text().splitlines()[-1])
    (row,) = rows("perplexity", "run", "--split=test")
    assert (row["tokens"], row["loss"]) == (24, pytest.approx(last["test_loss/16"]))
    assert main(["eval", "accuracy", "run"]) == 2
    assert main(["eval", "retrieval", "run", "--tasks=span", "--lengths=40", "--trials=1"]) == 0
    assert Trainer(loading.load(["init_from=run", "run_dir=tuned"]).runs[0]).config.data.vocab_size == 90
    assert main(["train", "init_from=run", "eval.trials=3"]) == 2
    assert "eval.trials cannot apply to task=jsb" in capsys.readouterr().err
    assert main(["generate", "run", "--prompt=65 C#"]) == 2
    assert "no symbol 'C#'" in capsys.readouterr().err
    assert main(["train", "jsb", *SMALL, "run_dir=other"]) == 2
    assert "needs data.path: the file Jsb16thSeparated.json" in capsys.readouterr().err
