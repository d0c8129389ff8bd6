"""`eval`, `generate` and `report`, on a run that was really trained."""

import csv
import json
import math
import shutil

import jax
import numpy as np
import pytest

import pe_jax as pe
from pe_jax.cli import main
from pe_jax.evaluation import plots
from pe_jax.runs import sources
from tests import toys
from tests.data import test_benchmarks as samples


@pytest.fixture(scope="module")
def trained(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained")
    settings = "task=retrieval", "task.kinds=span", "model.encoding=rope", "train.steps=4", "eval.trials=2"
    assert main(["train", *tiny, *settings, f"run_dir={folder}"]) == 0
    return folder


@pytest.fixture
def run(trained, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return shutil.copytree(trained, tmp_path / "sweep/seed=0")


def edited(run, name, old, new):
    config = shutil.copytree(run, run.parent / name) / "config.yaml"
    assert old in config.read_text()
    config.write_text(config.read_text().replace(old, new))
    return config.parent


def test_length_repeats_what_training_measured_and_applies_a_scaling(run, rows):
    (stored,) = json.loads((run / "results/length.json").read_text())
    baked = edited(
        run, "baked", "encoding: rope", "encoding: rope(scaling=yarn(factor=8, original_length=16))"
    )
    plain, other, scaled = rows(
        "length", run, baked, "--lengths=16", "--tokens=32", "--scaling=none,yarn(factor=8)"
    )
    assert plain["loss"] == stored["loss"] != scaled["loss"] == other["loss"]
    assert (scaled["run"], scaled["difference"]) == (
        f"{run} + yarn(factor=8)",
        scaled["loss"] - plain["loss"],
    )
    assert (run.parent.parent / "length.png").exists()


def test_retrieval_repeats_what_training_measured(run, rows):
    stored = json.loads((run / "results/retrieval.json").read_text())
    found = rows("retrieval", run, "--tasks=span", "--lengths=16", "--trials=2", "--plot=grid.pdf")
    assert [row["log_likelihood"] for row in found] == [row["log_likelihood"] for row in stored]
    assert len(found) == 5
    assert (run.parent.parent / "grid.pdf").read_bytes().startswith(b"%PDF")


def test_an_opened_run_is_evaluated_and_reported_from_python(run, monkeypatch):
    (stored,) = json.loads((run / "results/length.json").read_text())
    (row,) = pe.evaluate("length", opened := pe.runs.load(run), lengths=[16], tokens=32)
    assert [row[key] for key in ("loss", "step", "targets")] == [stored["loss"], 4, stored["targets"]]
    assert jax.sharding.get_mesh().empty
    monkeypatch.setattr(plots, "render", lambda *figure: b"")
    found = {line["settings"]: line["mean"] for line in pe.report(opened) if line["metric"] == "loss"}
    assert found == dict.fromkeys(["after training", "--lengths 16 --tokens 32"], row["loss"])


def test_perplexity_of_other_text(run, rows, tmp_path):
    (row,) = rows("perplexity", run, "--data", samples.write(tmp_path / "a.txt", "salt wind"))
    expected = toys.losses(sources.one(str(run)).load().model, toys.document("salt wind\n"))
    assert (row["loss"], row["tokens"], row["length"], row["stride"]) == pytest.approx(
        (expected.mean(), 10, 16, 8)
    )


def test_a_finished_run_becomes_an_arm_and_is_not_trained_again(run, tiny, monkeypatch):
    monkeypatch.setattr(plots, "render", lambda *figure: b"")
    before = (run / "metrics.jsonl").read_text()
    settings = "task=retrieval", "task.kinds=span", "train.steps=4", "eval.trials=2", "run_dir=sweep"
    assert main(["train", *tiny, *settings, "arms.R & D.model.encoding=rope"]) == 0
    assert (list(run.parent.glob("*/metrics.jsonl")), (run / "metrics.jsonl").read_text()) == (
        [run / "metrics.jsonl"],
        before,
    )
    assert {line["group"] for line in pe.report("sweep", tables="length-loss")} == {"R & D"}


def test_only_what_is_new_is_evaluated(run, rows, tmp_path, monkeypatch):
    def evaluated(*more):
        loads.clear()
        return rows("length", "sweep", "--data=a.txt", "--lengths=16", "--tokens=8", *more), sorted(loads)

    loads, load = [], sources.ModelSource.load
    monkeypatch.setattr(sources.ModelSource, "load", lambda self: loads.append(self.name) or load(self))
    samples.write(tmp_path / "a.txt", "a" * 16)
    shutil.copytree(run, "new")
    first, _ = evaluated()
    assert evaluated() == (first, [])
    shutil.move("new", "sweep/seed=1")
    assert evaluated()[1] == ["sweep/seed=1"]
    samples.write(tmp_path / "a.txt", "b" + "a" * 15)  # the targets stay, and their context changes
    changed, again = evaluated()
    assert (changed[0]["targets"], again) == (first[0]["targets"], ["sweep/seed=0", "sweep/seed=1"])
    assert changed[0]["loss"] != first[0]["loss"]


def test_each_benchmark_gives_a_table_a_plot_and_results_for_the_report(run, tmp_path, capsys, monkeypatch):
    files = {
        "blimp": [samples.PAIR] * 3,
        "syntaxgym": [samples.suite()],
        "lambada": [{"text": "a b"}] * 3,
        "choice": [samples.ARC] * 3,
    }
    for name, content in files.items():
        assert (
            main(
                [
                    "eval",
                    name,
                    str(run),
                    "--data",
                    samples.write(tmp_path / f"{name}.jsonl", *content),
                    "--limit=2",
                ]
            )
            == 0
        )
        assert "standard error" in capsys.readouterr().out
        assert (run / f"{name}.png").read_bytes().startswith(b"\x89PNG")
        (stored,) = (run / "results").glob(f"{name}.*.json")
        assert json.loads(stored.read_text())[0]["items"] == min(len(content), 2)
    monkeypatch.setattr(plots, "render", lambda *figure: b"")
    assert main(["report", str(run)]) == 0
    with (tmp_path / "report/report.csv").open() as file:
        assert {row["evaluation"] for row in csv.DictReader(file)} == {"length", "retrieval", *files}


def test_the_zero_shot_table_repeats_each_benchmarks_own_figure(run, rows, tmp_path):
    pairs, questions = (
        samples.write(tmp_path / "b.jsonl", samples.PAIR),
        samples.write(tmp_path / "a.jsonl", samples.ARC),
    )
    alone = [
        rows(name, run, "--data", path)[-1]["accuracy"]
        for name, path in [("blimp", pairs), ("choice", questions)]
    ]
    found = {
        row["benchmark"]: row["accuracy"]
        for row in rows("zeroshot", run, "--blimp", pairs, "--arc-easy", questions)
    }
    assert found == {"BLiMP": alone[0], "ARC-Easy": alone[1], "mean": np.mean(alone)}


def test_generate(run, capsys):
    command = ["generate", str(run), "--prompt=salt ", "--tokens=5"]
    capsys.readouterr()
    assert main([*command, "--json"]) == 0
    (row,) = json.loads(capsys.readouterr().out)
    assert row["tokens"] == toys.greedy(sources.one(str(run)).load().model, toys.document("salt "), 5)
    assert main(command) == 0
    assert capsys.readouterr().out == f"salt {row['text']}\n"


def test_report(run, tmp_path, capsys):
    (run / "results/retrieval.json").unlink()
    (row,) = json.loads((run / "results/length.json").read_text())
    second, stale = (
        edited(run, "seed=1", "seed: 0", "seed: 1"),
        edited(run, "small", "batch_size: 8", "batch_size: 4"),
    )
    (second / "results/length.json").write_text(json.dumps([row | {"loss": row["loss"] + 1}]))
    (stale / "results/length.json").write_text(json.dumps([row | {"step": 2}]))
    (tmp_path / "public.json").write_text(json.dumps([row | {"run": "hf:a/b", "evaluation": "length"}]))
    assert main(["report", "sweep", str(run), "public.json", "--out", "paper"]) == 0

    errors = capsys.readouterr().err
    assert "differ in budget" in errors
    assert "it is of step 2, and the run is at 4" in errors
    with (tmp_path / "paper/report.csv").open() as file:
        ours, public = (record for record in csv.DictReader(file) if record["metric"] == "loss")
    assert (ours["group"], ours["seeds"], public["group"]) == ("rope, batch_size=8", "2", "hf:a/b")
    np.testing.assert_allclose(
        [float(ours["mean"]), float(ours["spread"])], [row["loss"] + 0.5, math.sqrt(0.5)]
    )
    written = {path.name for path in (tmp_path / "paper").iterdir()}
    assert {
        "report.md",
        "report.tex",
        "report.html",
        "length-loss.png",
        "length-loss.pdf",
        "training-loss.pdf",
    } < written


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("eval length RUN --lengths 1k", "no held-out document is long enough"),
        ("eval length RUN --lengths big", "--lengths must be a whole number"),
        ("eval length RUN --scaling yarm", "did you mean 'yarn'"),
        ("eval length sweep/pope --scaling yarn", "needs a model with RoPE"),
        ("eval length RUN --plot a.gif", "unknown plot format"),
        ("eval retrieval RUN --lengths 16", "a passkey problem takes about 67"),
        ("eval retrieval RUN --depths 50", "depths must be from 0 to 1"),
        ("eval retrieval RUN --tasks pass", "did you mean 'passkey'"),
        ("eval perplexity RUN --stride 17", "would skip tokens"),
        ("eval blimp RUN --data nowhere", "does not exist"),
        ("eval blimp RUN --data sweep --limit 0", "--limit must be positive"),
        ("eval zeroshot RUN", "name a benchmark's files"),
        ("eval perplexity RUN --split test", "has no test split"),
        ("eval ranks RUN", "has no accuracy on longer problems"),
        ("eval entropy RUN --length 1k", "no held-out document is long enough"),
        ("generate sweep", "this takes one model"),
        ("generate RUN --top-k 3", "give a temperature"),
        ("generate RUN --prompt-file nowhere", "cannot read nowhere"),
        ("report hf:a/b", "keeps no results"),
        ("report sweep/pope/run.json", "is not a list of rows"),
    ],
)
def test_a_mistake_is_one_line_and_status_2(run, capsys, command, message):
    edited(run, "pope", "encoding: rope", "encoding: pope")
    assert main(command.replace("RUN", "sweep/seed=0").split()) == 2
    output, errors = capsys.readouterr()
    assert (output, errors.count("\n")) == ("", 1)
    assert message in errors
