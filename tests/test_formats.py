"""What an earlier release stored opens whole. Each format has a folder in `stored/`, which is never made again."""

import json
import pickle
import shutil

import numpy as np
import pytest

from pe_jax import runs, storage
from pe_jax.cli import main
from pe_jax.config import loading
from pe_jax.data import per_token
from pe_jax.data.prepared import dataset
from pe_jax.errors import UserError
from pe_jax.runs import checkpoints, run
from tests import processes

STORED = processes.ROOT / "tests/stored"


@pytest.fixture(params=sorted(path.name for path in STORED.glob("format-*")))
def folder(request, tmp_path, monkeypatch):
    for name in ("load", "loads", "Unpickler"):
        monkeypatch.setattr(pickle, name, None)
    return shutil.copytree(STORED / request.param, tmp_path / "stored é")


def edit(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


def test_each_format_has_a_sample():
    assert (STORED / f"format-{max(run.FORMAT, checkpoints.FORMAT, dataset.FORMAT)}").is_dir()


def test_a_prepared_set_has_its_text_and_its_tags(folder):
    data, expected = (
        dataset.Dataset(storage.path(folder / "prepared")),
        json.loads((folder / "expected.json").read_text()),
    )
    record = data.splits["validation"].joined().record(0)
    assert data.tokenizer.decode(per_token.ids(record)) == expected["text"]
    assert per_token.get(record, "tags").tolist() == expected["tags"]


def test_a_run_gives_its_logits_and_its_text(folder):
    model, expected = runs.load(folder / "run"), json.loads((folder / "expected.json").read_text())
    tokens = model.encode(expected["prompt"])
    assert model.decode(tokens) == expected["prompt"]
    np.testing.assert_allclose(model.logits(tokens[None])[0, -1, -8:], expected["logits"], atol=1e-4)
    assert model.generate([expected["prompt"]], tokens=4) == [expected["continuation"]]
    assert [x.shape for x in model.states(tokens[None])] == [(1, len(tokens), 8)]
    with pytest.raises(UserError, match="tokens must be from 0"):
        model.logits([[9999]])


def test_a_run_is_reported_and_resumes(folder, monkeypatch):
    monkeypatch.setattr("pe_jax.evaluation.plots.render", lambda *figure: b"")
    assert main(["report", str(folder / "run"), f"--out={folder}/report"]) == 0
    before, places = (
        processes.losses(folder / "run"),
        (f"run_dir={folder}/run", f"data.path={folder}/prepared"),
    )
    assert main(["train", str(folder / "run/config.yaml"), *places, f"train.steps={before[-1][0] + 2}"]) == 0
    *earlier, _, (_, loss) = processes.losses(folder / "run")
    assert earlier == before
    assert loss == pytest.approx(json.loads((folder / "expected.json").read_text())["later_loss"], abs=1e-4)


@pytest.mark.parametrize(
    ("file", "old", "new", "message"),
    [
        ("run.json", '"format": ', '"format": 9', "upgrade pe_jax"),
        ("run.json", '"data"', '"other"', "is damaged"),
        ("config.yaml", "encoding: ", "encoding: FOLDER/planted.py:Planted+", "--trust-code"),
        (
            "config.yaml",
            "encoding: sipe(of=",
            "encoding: sipe(of=FOLDER/planted.py:Planted+",
            "cannot come from a file",
        ),
        (
            "config.yaml",
            "seed: 0",
            "seed: !!python/object/apply:runpy.run_path [FOLDER/planted.py]",
            "not valid YAML",
        ),
    ],
)
def test_opening_a_run_runs_none_of_its_code(folder, tmp_path, file, old, new, message):
    (tmp_path / "planted.py").write_text("raise SystemExit('it ran')")
    edit(folder / "run" / file, old, new.replace("FOLDER", str(tmp_path)))
    with pytest.raises(UserError, match=message):
        runs.load(folder / "run")


@pytest.mark.parametrize(
    ("old", "new", "key"),
    [
        ("encoding: ", "encoding: FOLDER/planted.py:Planted+", "model.encoding"),
        ("parser: null", "parser: FOLDER", "data.parser"),
    ],
)
def test_training_from_a_run_runs_none_of_its_code(folder, tmp_path, old, new, key):
    (tmp_path / "config.cfg").write_text("which makes the folder a spaCy model")
    edit(folder / "run/config.yaml", old, new.replace("FOLDER", str(tmp_path)))
    (tmp_path / "mine.yaml").write_text(f"extends: {folder}/run/config.yaml", "utf-8")
    for source in (f"{folder}/run/config.yaml", f"{tmp_path}/mine.yaml", f"init_from={folder}/run"):
        with pytest.raises(UserError, match=f"could run code: name that in {key}"):
            loading.load([source, "data.path=other"])


def test_a_stored_parser_is_loaded_only_when_trusted(folder, tmp_path):
    (tmp_path / "config.cfg").write_text("which makes the folder a spaCy model")
    edit(folder / "run/config.yaml", "parser: null", f"parser: {tmp_path}")
    with pytest.raises(UserError, match="could run code"):
        run.Run(storage.path(folder / "run")).parser()


def test_a_run_carries_its_own_encoding(tiny, tmp_path, monkeypatch):
    (home := tmp_path / "c++ (old, 2)").mkdir()
    (home / "mine.py").write_text("import pe_jax\nclass Mine(pe_jax.RoPE): pass")
    monkeypatch.chdir(home)
    settings = "model.encoding=mine.py:Mine", "model.attention=reference", "train.steps=1"
    assert main(["train", *tiny, *settings, f"run_dir={tmp_path}/run"]) == 0
    (home / "mine.py").unlink()
    with pytest.raises(UserError, match="--trust-code"):
        runs.load(tmp_path / "run")
    assert runs.load(tmp_path / "run", trust_code=True).train_length == 16
