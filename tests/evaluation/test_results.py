"""What is stored, and what a report makes of it. The runs are copies of the one that release 1 stored."""

import json
import re
import shutil

import pytest

import pe_jax as pe
from pe_jax import storage
from pe_jax.cli import main
from pe_jax.evaluation import plots
from pe_jax.evaluation.measures.length import Length
from pe_jax.runs import run
from tests import processes
from tests.evaluation.test_rows import Toy, toy_models

STORED = processes.ROOT / "tests/stored/format-1/run"
(ROW,) = json.loads((STORED / "results/length.json").read_text())
ENCODING = run.Run(storage.path(STORED)).config.model.encoding


@pytest.fixture(autouse=True)
def _here_with_no_figures(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("pe_jax.reports.figures.figure", lambda table, groups: None)


def seed(number, **results):
    """A run with these results, by the name of their file. Each is the changes to the stored row."""
    folder = storage.path(shutil.copytree(STORED, f"sweep/seed={number}"))
    config = folder / "config.yaml"
    config.write_text(config.read_text().replace("seed: 0", f"seed: {number}"))
    for name, changes in results.items():
        storage.write_json(folder / f"results/{name}.json", [ROW | changes])
    return folder


def reported(*names, metric="loss"):
    """Each line's settings, its group less the encoding's name, its mean and its seeds."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(plots, "render", lambda *figure: b"")
        lines = pe.report(names or "sweep")
    own = (x for x in lines if x["metric"] == metric)
    return sorted((x["settings"], x["group"].removeprefix(ENCODING), x["mean"], x["seeds"]) for x in own)


def test_options_as_release_1_stored_them_meet_typed_ones():
    old = {"evaluation": "length", "variant": None}
    new = old | {"options": {"lengths": [8, 1024]}, "settings": "--lengths 8,1k", "format": 1}
    seed(
        0,
        a=old | {"settings": "--lengths 8,1024", "loss": 1},
        b=old | {"settings": "--lengths 8, 1k", "loss": 1},
    )
    seed(1, a=old | {"settings": "--lengths 1k,8", "loss": 9}, b=new | {"loss": 3})
    assert reported() == [("--lengths 8,1k", "", 2, 2), ("after training", "", ROW["loss"], 2)]


def test_seeds_that_were_scored_on_other_targets_are_not_averaged():
    for number, (targets, loss) in enumerate([("a", 1), ("a", 3), ("b", 5), (None, 7)]):
        seed(number, length={"targets": targets, "loss": loss})
    found = reported()
    assert sorted(line[2:] for line in found) == [(2, 2), (5, 1), (7, 1)]
    assert [group for _, group, _, _ in found] == [" (targets 1)", " (targets 2)", " (targets unknown)"]
    assert "scored on different targets" in storage.path("report/report.md").read_text()


def test_rows_of_one_model_at_two_steps_are_not_averaged():
    for step in (1, 2):
        row = ROW | {"run": ENCODING, "evaluation": "length", "settings": "", "step": step, "loss": step}
        storage.write_json(storage.path(f"{step}.json"), [row])
    assert reported("1.json", "2.json") == [("", " (step 1)", 1, 1), ("", " (step 2)", 2, 1)]


def test_an_extended_or_unfinished_run_is_no_seed_of_a_fresh_one_and_earlier_results_are_kept():
    end = ROW["step"]
    seed(0, length={"loss": 1})
    extended = seed(
        1, length={"loss": 2}, **{"step-1/length": {"step": 1, "loss": 3, "evaluation": "length"}}
    )
    manifest = json.loads((extended / "run.json").read_text())
    storage.write_json(extended / "run.json", manifest | {"extensions": [{"step": 1, "steps": 1}]})
    unfinished = seed(2, length={"step": 1, "loss": 4})
    (unfinished / "checkpoints").rmtree()
    (unfinished / "metrics.jsonl").write_text('{"step": 1, "loss": 9}\n')
    assert [line[1:] for line in reported()] == [
        (", steps=1", 3, 1),
        (f", steps={end}", 1, 1),
        (f", steps={end}, extended at step 1", 2, 1),
        (f", steps={end}, unfinished at step 1", 4, 1),
    ]


def test_a_pseudo_likelihood_has_tables_and_panels_of_its_own():
    seed(0, length={"loss": 1})
    seed(1, length={"loss": 2, "targets": ROW["targets"] + ", masked"})
    assert [[line[2:] for line in reported(metric=x)] for x in ("loss", "pseudo loss")] == [
        [(1, 1)],
        [(2, 1)],
    ]
    rows = [ROW, ROW | {"run": "encoder", "targets": ROW["targets"] + ", masked"}]
    decoder, encoder = Length.view.table_rows(rows)
    assert decoder.keys() - encoder == {"loss", "control_loss", "gain", "perplexity", "bits_per_byte"}
    assert encoder.keys() - decoder <= Length.view.columns.keys()
    labels = [axes.get_ylabel() for axes in Length.view.plot(rows).axes[::2]]
    assert labels == ["loss (nats a token)", "pseudo loss (nats a token)"]


def test_what_was_cut_is_in_every_file_of_a_report():
    row = {"evaluation": "lambada", "settings": "", "accuracy": 0.5}
    seed(0, lambada=row | {"cut": 0})
    assert reported(metric="items cut") == []
    seed(1, lambada=row | {"cut": 94})
    assert reported(metric="items cut") == [("", "", 47, 2)]
    for suffix in ("md", "tex", "html", "csv"):
        assert "items cut" in storage.path(f"report/report.{suffix}").read_text()


@pytest.mark.parametrize("name", ["report.tex", "length-loss.pdf"])
@pytest.mark.parametrize("is_edited", [False, True])
def test_a_report_replaces_only_files_that_it_wrote(name, is_edited):
    folder, mine = seed(0), storage.path("report") / name
    if is_edited:
        assert reported() == reported()
    storage.write(mine, "my thesis")
    before = {path: path.read_bytes() for path in mine.parent.iterdir()}
    storage.write_json(folder / "results/length.json", [ROW | {"loss": 1}])
    with pytest.raises(pe.UserError, match=f"has {name}, which no report"):
        reported()
    assert {path: path.read_bytes() for path in mine.parent.iterdir()} == before
    mine.unlink()
    assert reported() == [("after training", "", 1, 1)]


def test_a_format_from_the_future_is_refused():
    seed(0, length={"format": 2})
    with pytest.raises(pe.UserError, match="upgrade pe_jax"):
        reported()


def test_a_result_has_the_step_that_was_loaded_and_replaces_only_its_like(tmp_path, monkeypatch):
    def evaluate(loaded, lengths, train_length):
        monkeypatch.setattr(Toy, "step", 6)
        monkeypatch.setattr(Toy, "load", lambda self: monkeypatch.setattr(Toy, "step", loaded) or load(self))
        monkeypatch.setattr(Toy, "train_length", train_length)  # which decides the targets
        pe.evaluate("length", "decoder", lengths=lengths, tokens=16)

    load = Toy.load
    monkeypatch.setattr(Toy, "folder", storage.path("kept"))
    with toy_models(tmp_path):
        evaluate(4, "16,24", 16)
        evaluate(4, "24, 16", 16)
        evaluate(2, [16, 24], 16)
        evaluate(2, [16, 24], 8)
    stored = [json.loads(path.read_text())[0] for path in tmp_path.glob("kept/results/*")]
    assert sorted(row["step"] for row in stored) == [2, 2, 4]
    assert all(row["options"] == {"lengths": [16, 24], "tokens": 16} for row in stored)


def test_the_default_plot_replaces_no_file_of_the_users(tmp_path):
    (tmp_path / "discriminability.png").write_text("mine")
    for _ in range(2):
        assert main(["eval", "discriminability", "--encoding=sinusoidal", "--length=4", "--width=4"]) == 0
    assert sorted(path.name for path in tmp_path.iterdir()) == [
        "discriminability-2.png",
        "discriminability.png",
    ]
    assert (tmp_path / "discriminability.png").read_text() == "mine"


def test_nothing_that_a_report_writes_has_an_absolute_path(tmp_path):
    """The parents are two seeds of one sweep, of which the first was trained before it had seeds."""
    asked = {
        "evaluation": "length",
        "settings": f"--data {tmp_path}/my books/a.txt --tokens 8",
        "options": {},
    }
    parents = [
        seed(0, a=asked).rename("sweep/old"),
        seed(1, a=asked, b=asked | {"step": 1, "variant": "yarn"}),
    ]
    for number, parent in enumerate(parents):
        config = seed(5 + number, a=asked) / "config.yaml"
        config.write_text(config.read_text().replace("init_from: null", f"init_from: {tmp_path / parent}"))
    shutil.copytree("sweep/old", "sweep/again")
    storage.write_json(storage.path("hf.json"), [ROW | asked | {"run": f"{tmp_path}/models/mine"}])
    found = [line[:2] + line[3:] for line in reported(tmp_path / "sweep", "hf.json") if "--data" in line[0]]
    assert found == [("--data a.txt --tokens 8", *x) for x in [("", 2), (", from old", 2), ("mine", 1)]]
    written = "".join(path.read_text() for path in storage.path("report").iterdir())
    assert all(words in written for words in ("count once", "is left out", "data a.txt; tokens 8"))
    assert tmp_path.name not in written


def test_a_default_picture_replaces_only_that_of_the_same_options(tmp_path, monkeypatch):
    def pictures():
        return sorted(path.name for path in folder.glob("*.png"))

    monkeypatch.setattr(Length, "view", Length.view._replace(plot=lambda rows: plots.new(1, 1)))
    monkeypatch.setattr("pe_jax.api.evaluations.measure", lambda evaluation, names: [ROW | {"targets": ""}])
    folder = seed(0)
    assert main(["eval", "length", str(folder), f"--plot={folder}/length.png"]) == 0
    named_by_the_user = (folder / "length.png").read_bytes()
    for options, count in [
        ("--lengths=8,16", 2),
        ("--lengths=16,8", 2),
        ("--lengths=8", 3),
        ("--scaling=ntk", 4),
    ]:
        assert main(["eval", "length", str(folder), options]) == 0
        assert len(pictures()) == count
    assert (folder / "length.png").read_bytes() == named_by_the_user


def test_show_replaces_no_picture_of_the_users(tmp_path, monkeypatch):
    monkeypatch.setattr("pe_jax.evaluation.show.figure.draw", lambda rows: plots.new(1, 1))
    monkeypatch.setattr("pe_jax.api.encodings.show", lambda *arguments, **sizes: [])
    (tmp_path / "encodings.png").write_text("mine")
    assert main(["show", "rope"]) == 0
    assert (tmp_path / "encodings.png").read_text() == "mine"
    assert (tmp_path / "encodings-2.png").read_bytes().startswith(b"\x89PNG")


def test_a_report_shows_no_key_that_an_optax_transformation_replaced():
    for number, rate in enumerate(("0.1", "0.2")):
        config = seed(number) / "config.yaml"
        text = re.sub(
            "learning_rate: .*", f"learning_rate: {rate}\n  optimizer: optax@0123456789ab", config.read_text()
        )
        config.write_text(text)
    assert [(group, seeds) for _, group, _, seeds in reported()] == [("", 2)]
