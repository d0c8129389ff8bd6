"""Training from the command line, in this process."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from pe_jax import storage
from pe_jax.cli import main
from pe_jax.kernels import dispatch, reference
from pe_jax.kernels.checks import parity, preflight
from pe_jax.runs import checkpoints, lock
from tests import processes


@pytest.fixture(scope="module")
def finished(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs") / "whole"
    extras = "eval.every=8", "train.keep_every=4", "train.tensorboard=true", "train.profile=true"
    assert main(["train", *tiny, f"run_dir={folder}", *extras]) == 0
    return folder


@pytest.fixture
def copy(finished, tmp_path):
    return Path(shutil.copytree(finished, tmp_path / "copy"))


def snapshot(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_a_run_learns_and_describes_itself(finished):
    rows, manifest = processes.rows(finished), json.loads((finished / "run.json").read_text())
    assert [row["step"] for row in rows] == list(range(1, 13))
    assert rows[0]["loss"] == pytest.approx(np.log(257), abs=0.1)
    assert rows[-1]["loss"] < rows[0]["loss"] - 0.3
    assert all(row["tokens_per_second"] > 0 and row["gradient_norm"] > 0 for row in rows)
    assert [row["step"] for row in rows if "validation_loss/16" in row] == [8, 12]
    assert manifest["format"] == 1
    assert manifest["attention"].startswith("xla for PoPE")
    assert checkpoints.steps(storage.path(finished / "checkpoints")) == [4, 8, 12]
    assert any(finished.glob("tensorboard/events.*"))
    assert any(finished.glob("profile/**/*.xplane.pb"))


def test_evaluating_the_checkpoint_repeats_the_last_evaluation(copy, capsys):
    (in_progress := copy / "checkpoints/16.orbax-checkpoint-tmp").mkdir()
    assert main(["eval", "length", str(copy), "--lengths=16", "--tokens=32", "--json"]) == 0
    (row,) = json.loads(capsys.readouterr().out)
    assert row["loss"] == pytest.approx(processes.rows(copy)[-1]["validation_loss/16"], abs=1e-6)
    assert in_progress.exists()


def test_a_finished_run_is_left_alone(tiny, copy, capsys):
    before = snapshot(copy / "checkpoints") | {"rows": processes.rows(copy)}
    assert main(["train", *tiny, f"run_dir={copy}"]) == 0
    assert "is finished" in capsys.readouterr().err
    assert snapshot(copy / "checkpoints") | {"rows": processes.rows(copy)} == before


def test_damaged_checkpoints_fall_back_and_the_run_ends_the_same(tiny, finished, copy, capsys):
    for path in (copy / "checkpoints/12/weights").rglob("d/*"):
        path.write_bytes(path.read_bytes()[:10])
    metadata = copy / "checkpoints/8/_CHECKPOINT_METADATA"
    content = json.loads(metadata.read_text())
    content["custom_metadata"]["checksums"]["optimizer"] ^= 1
    metadata.write_text(json.dumps(content))
    with (copy / "metrics.jsonl").open("a") as file:
        file.write('{"step": 13, "lo')

    assert main(["train", *tiny, f"run_dir={copy}"]) == 0
    errors = capsys.readouterr().err
    assert errors.count("Falling back to step 4") == 2
    assert len(list((copy / "damaged").iterdir())) == 2
    processes.assert_same_run(copy, finished)


def test_with_every_checkpoint_damaged_nothing_is_replaced(tiny, copy, capsys):
    for path in copy.glob("checkpoints/*/weights"):
        shutil.rmtree(path)
    before = snapshot(copy)
    assert main(["train", *tiny, f"run_dir={copy}"]) == 1
    assert "cannot be read" in capsys.readouterr().err
    assert snapshot(copy) == before


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("model.encoding=rope", "holds a different run: model.encoding is pope there and rope here"),
        ("data.tokenizer=sentencepiece data.vocab_size=290", "data.vocab_size is 257 there"),
        ("data.path={corpus}/0*", "the corpus, the tokenizer or the parser has changed"),
        ("train.steps=8", "is at step 12"),
        ("run_dir={corpus}", "is not empty, and is not a run"),
        ("eval.lengths=9k", "no held-out document is long enough for length 9216"),
        ("run_dir={run}/new train.length=9k", "too few for train.length"),
        ("run_dir={run}/new model.encoding=learned eval.lengths=17", "position 16 is past the end"),
        ("mesh.tensor=2", "needs 2 devices"),
        ("model.attention=tpu", "cannot run this attention"),
    ],
)
def test_mistakes_get_one_message_and_change_nothing(tiny, copy, capsys, setting, message):
    before, settings = snapshot(copy), setting.format(corpus=tiny[0].partition("=")[2], run=copy).split()
    assert main(["train", *tiny, f"run_dir={copy}", *settings]) == 2
    assert message in capsys.readouterr().err.splitlines()[-1]
    assert snapshot(copy) == before


def test_a_second_trainer_is_refused(tiny, copy, capsys):
    with lock.hold(storage.path(copy)):
        assert main(["train", *tiny, f"run_dir={copy}", "train.steps=16"]) == 2
    assert "another trainer is running" in capsys.readouterr().err


def test_a_loss_that_is_not_finite_stops_the_run_and_is_never_saved(tiny, tmp_path, capsys):
    settings = (
        "train.learning_rate=1e3",
        "train.weight_decay=10",
        "train.checkpoint_every=1",
        "train.log_every=5",
    )
    assert main(["train", *tiny, f"run_dir={tmp_path}", *settings, "train.keep_checkpoints=1"]) == 1
    (kept,) = checkpoints.steps(storage.path(tmp_path / "checkpoints"))
    assert f"at step {kept + 1}: stopping" in capsys.readouterr().err
    assert all(np.isfinite(x).all() for x in processes.final_weights(tmp_path).values())


@pytest.mark.parametrize(("faulty", "used"), [(["cudnn"], "gpu"), (["gpu"], "xla")])
def test_a_kernel_that_fails_its_check_is_replaced_loudly(tiny, tmp_path, monkeypatch, capsys, faulty, used):
    """cuDNN hands some packed batches to `gpu`, so it is not used beside a faulty one."""

    class Faulty:
        refusal = reference.refusal

        def attend(options, operands):
            return reference.attend(options, operands._replace(k=1.1 * operands.k))

    kernels = {"cudnn": reference, "gpu": reference} | dict.fromkeys(faulty, Faulty)
    real = dispatch.load
    monkeypatch.setattr(dispatch, "_compiled", lambda name, *call: dispatch.load(name).attend(*call))
    monkeypatch.setattr(
        parity, "_results", parity._results.__wrapped__
    )  # these remember an implementation by name
    monkeypatch.setattr(preflight, "_matches", preflight._matches.__wrapped__)
    monkeypatch.setattr(dispatch, "load", lambda name: kernels.get(name) or real(name))
    assert main(["train", *tiny, f"run_dir={tmp_path}", "model.attention=cudnn", "train.steps=1"]) == 0
    assert f"{faulty[0]!r} ATTENTION KERNEL FAILED ITS CHECK" in capsys.readouterr().err
    assert json.loads((tmp_path / "run.json").read_text())["attention"].startswith(used)
