"""Training from Python, with objects that a notebook could have defined."""

import dataclasses
import json
import logging
import runpy
import signal
import sys

import chex
import jax
import numpy as np
import optax
import pytest
from flax import nnx

import pe_jax as pe
from pe_jax.api import training
from pe_jax.cli import main
from pe_jax.errors import UserError
from tests import processes

EXAMPLE = processes.ROOT / "examples/compare.py"
TASK = """
import numpy as np, pe_jax as pe
POWER = 2
class Sum(pe.Task):
    vocab_size, outputs = 10, 1
    def arrays(self, split):
        tokens = np.random.default_rng(self.splits.index(split)).integers(10, size=(16, self.length))
        return {"tokens": tokens, "value": tokens.mean(1)}
    def losses(self, model, batch, key):
        return abs(model(batch["tokens"], key)[:, -1, 0] - batch["value"]) ** POWER
"""
SMALL = {
    "model": {"layers": 1, "width": 16, "heads": 2, "attention": "reference"},
    "train": {"length": 16, "batch_size": 4, "steps": 2, "log_every": 1},
}


@pytest.fixture(scope="module")
def example(tmp_path_factory):
    """What the example defines, once it has run on this project's own guides."""
    folder = tmp_path_factory.mktemp("example")
    settings = {f"{name}.{key}": x for name, section in SMALL.items() for key, x in section.items()}
    settings |= {"data.path": processes.ROOT / "docs/guides/*.md", "data.tokenizer": "bytes"}
    settings |= {"eval.lengths": 16, "eval.tokens": 128, "run_dir": folder / "sweep"}
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        patch.setattr(sys, "argv", ["compare.py", *(f"{key}={x}" for key, x in settings.items())])
        return runpy.run_path(str(EXAMPLE)) | {"folder": folder, "given": settings | {"seed": 0}}


def test_the_example_compares_its_encoding_with_rope(example):
    assert len(EXAMPLE.read_text().splitlines()) < 40
    assert (example["folder"] / "compare.png").read_bytes().startswith(b"\x89PNG")
    assert [run.encodings for run in example["runs"]] == [[pe.RoPE()], [example["Damped"]()]]
    assert example["runs"][0].directory.name == "encoding=rope"
    losses = [row["loss"] for row in example["rows"]]
    assert len(set(losses)) == 4
    assert max(losses) < example["runs"][0].metrics[0]["loss"]


def test_a_run_reopens_only_with_its_object_and_an_edited_one_is_another_run(example):
    run, damped = example["runs"][1], example["Damped"]
    chex.assert_trees_all_equal(pe.runs.load(run.directory, encoding=damped()).params, run.params)
    with pytest.raises(UserError, match=r"made with the object Damped@.* as encoding="):
        pe.evaluate("length", run.directory)
    with pytest.raises(UserError, match=r"Those given \(Damped@\w+\(start=-2\)\) differ"):
        pe.runs.load(run.directory, encoding=damped(start=-2))
    with pytest.raises(UserError, match="was not made with Damped"):
        pe.runs.load(example["runs"][0].directory, encoding=damped())
    with pytest.raises(UserError, match=r"name that in model\.encoding"):
        pe.train(run.directory / "config.yaml")
    settings = example["given"] | {"run_dir": run.directory, "model.encoding": damped(start=-2)}
    with pytest.raises(UserError, match=r"holds a different run: model\.encoding is Damped@"):
        pe.train("lm_tiny", settings)


def test_logits_work_under_jit_and_grad(example):
    run = pe.runs.Trained(example["runs"][1]._source)  # whose weights are first read inside jit
    tokens = np.array([[0, 5, 6, 7], [0, 5, 9999, 7]])
    traced = jax.jit(run.logits)(tokens)
    np.testing.assert_allclose(traced[:1], run.logits(tokens[:1]), atol=1e-5)
    assert np.isnan(traced[1]).all()
    assert isinstance(run.module, nnx.Module)

    def logit(rate):
        return run.logits(tokens[:1], {name: rate})[0, -1, 7]

    name = "body.stacks.0.attention.encoding.rate"
    rate, step = run.params[name] + 3, np.array([[0.1, 0]], np.float32)
    slope = float(logit(rate + step) - logit(rate - step)) / 0.2
    assert float(jax.grad(logit)(rate)[0, 0]) == pytest.approx(slope, rel=0.05)
    assert slope != 0


def test_a_task_and_an_optimiser_are_part_of_the_run(tmp_path, monkeypatch):
    def process():
        handlers = [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)]
        return handlers, list(logging.root.handlers), jax.sharding.get_mesh(), dict(jax.config.values)

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(logging.root, "handlers", [])
    exec(TASK, cell := {"__name__": "__main__"})
    rows, before = [], process()
    run = pe.train(None, SMALL, task=cell["Sum"](), optimizer=optax.sgd(0.1), on_metrics=rows.append)
    assert process() == before
    assert [row["step"] for row in rows] == [1, 2]
    assert rows == run.metrics
    manifest = json.loads((run.directory / "run.json").read_text())
    assert manifest["optimizer"] == {"name": "sgd", "learning_rate": "0.1"}
    again = pe.train(None, SMALL, task=cell["Sum"](), optimizer=optax.sgd(0.1), on_metrics=rows.append)
    assert (again.directory, len(rows)) == (run.directory, 2)
    assert pe.runs.load(run.directory, task=cell["Sum"]()).module(np.zeros((1, 16), int)).shape == (1, 16, 1)
    with pytest.raises(UserError, match="needs a language model"):
        run.encode("text")

    with pytest.raises(UserError, match=r"train\.optimizer is optax@\w+ there"):
        pe.train(None, SMALL | {"run_dir": run.directory}, task=cell["Sum"](), optimizer=optax.sgd(0.2))
    cell["POWER"] = 1
    with pytest.raises(UserError, match="has been edited since"):
        pe.evaluate("loss", run)
    (edited,) = training._experiment(None, SMALL, cell["Sum"](), optax.sgd(0.1)).runs
    assert edited.run_dir != str(run.directory)


def test_a_task_in_a_file_is_kept_and_needs_trust(tmp_path, capsys):
    (tmp_path / "Mine.py").write_text(TASK)
    settings = SMALL | {"run_dir": tmp_path / "run"}
    run = pe.train(None, settings, task=f"{tmp_path}/Mine.py:Sum")
    (tmp_path / "Mine.py").write_text("raise SystemExit('it ran')")
    assert (tmp_path / "run/code/0-Mine.py").read_text() == TASK
    assert main(["eval", "loss", str(run.directory)]) == 2
    assert "--trust-code" in capsys.readouterr().err
    assert main(["eval", "loss", str(run.directory), "--trust-code", "--json"]) == 0
    assert json.loads(capsys.readouterr().out) == pe.evaluate("loss", run.directory, trust_code=True)
    assert main(["train", f"{run.directory}/config.yaml"]) == 2
    assert "name that in task.name" in capsys.readouterr().err
    before = run.params
    (tmp_path / "Mine.py").unlink()
    chex.assert_trees_all_equal(pe.runs.load(run.directory, trust_code=True).params, before)


def test_objects_become_the_text_of_a_config():
    @dataclasses.dataclass(frozen=True)
    class Scaling(pe.scalings.Linear):
        pass

    pattern = [pe.Compose(pe.T5Bias(), pe.RoPE(base=5e5)), "nope", pe.RoPE(scaling=Scaling(2.0)), pe.PoPE()]
    settings = {"model.encoding": pattern, "sweep": {"seed": np.arange(2)}, "eval.lengths": (8, 16)}
    _, config = training._experiment(None, settings, None, None).runs
    assert config.model.encoding.startswith("t5+rope(base=500000.0), nope, RoPE@")
    assert (config.seed, config.eval.lengths, len(config.objects)) == (1, (8, 16), 1)
    assert config.model.pattern(8)[2].encoding == pattern[2]


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        (["quickstart"], {}, "use pe.sweep"),
        ([{"seed": 1}], {}, "Give keys as settings="),
        ([None, {"model.encoding": pe.RoPE}], {}, "make an instance"),
        ([None, {"train.learning_rate": 1}], {"optimizer": optax.sgd(1)}, "optimizer= replaces it"),
        ([None, {"task": "copy"}], {"task": "lego"}, "given twice"),
    ],
)
def test_mistakes_are_explained(arguments, options, message):
    with pytest.raises(UserError, match=message):
        pe.train(*arguments, **options)
