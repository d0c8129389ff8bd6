import shutil
from pathlib import Path

import numpy as np
import pytest

from pe_jax.cli import main
from pe_jax.config import loading
from pe_jax.errors import UserError
from pe_jax.models import weights
from pe_jax.training import warm_start
from pe_jax.training.trainer import Trainer
from tests import processes
from tests.runs.test_run import ready


@pytest.fixture(scope="module")
def base(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("base")
    encoding = (
        "model.encoding=learned+pope",
        "model.layers=2",
        "data.tokenizer=sentencepiece",
        "data.vocab_size=280",
    )
    assert main(["train", *tiny, *encoding, "train.steps=2", "eval.lengths=4", f"run_dir={folder}"]) == 0
    return folder


def config(base, tmp_path, *settings):
    return loading.load(
        [f"init_from={base}", f"run_dir={tmp_path / 'new'}", "eval.lengths=4", *settings]
    ).runs[0]


def test_a_longer_run_with_other_encodings_keeps_every_weight_that_it_can(base, tmp_path, caplog):
    caplog.set_level("INFO", "pe_jax")
    changes = "train.length=24", "model.encoding=[t5+pope+learned, nope]", "model.qk_norm=whole"
    trainer = Trainer(config(base, tmp_path, *changes))
    state, old = warm_start.plan(trainer.program)(), processes.final_weights(base)
    new = {name: np.asarray(x) for name, x in state.weights.items()}
    for name in (name for name in old if "encoding" not in name):
        layers = [name.replace("stacks.0", f"stacks.{n}") for n in range(2)] if "stacks" in name else [name]
        np.testing.assert_array_equal(np.concatenate([new[layer] for layer in layers]), old[name])
    phases = old["body.stacks.0.attention.encoding.1.phase"]
    assert phases.any()
    np.testing.assert_array_equal(new["body.stacks.0.attention.encoding.1.phase"], phases[:1])
    table = new["body.encoding.2.table"]
    np.testing.assert_array_equal(table[:16], old["body.encoding.0.table"])
    assert table[16:].shape == (8, 16)
    assert table[16:].all()
    assert not any(np.any(x) for x in weights.split(state.optimizer)[1].values())
    assert caplog.messages[-2].endswith(", attention.key_norm.scale, attention.query_norm.scale")  # once each
    assert caplog.messages[-1].endswith("this run drops: PoPE.phase")


@pytest.mark.slow
def test_the_command_trains_from_those_weights_and_resumes(base, tmp_path):
    command = [
        "train",
        f"init_from={base}",
        f"run_dir={tmp_path}",
        "model.encoding=nope",
        "eval.lengths=4",
        "train.learning_rate=1e-9",
    ]
    assert main([*command, "train.steps=1"]) == main([*command, "train.steps=2"]) == 0
    old = processes.final_weights(base)
    for name, x in processes.final_weights(tmp_path).items():
        np.testing.assert_allclose(x, old[name], atol=1e-7)


@pytest.mark.slow
def test_only_the_weights_that_start_afresh_learn_at_the_fresh_rate(tiny, tmp_path):
    old, settings = tmp_path / "old", ("train.steps=1", "train.warmup_steps=0", "train.weight_decay=0")
    hybrid = "model.layers=2", "model.encoding=[pope, nope]", "eval.lengths=4", f"run_dir={old}"
    assert main(["train", *tiny, *settings, *hybrid]) == 0
    settings += "train.learning_rate=1e-3", "train.fresh_rate=8", "model.encoding=learned+pope"
    trainer = Trainer(config(old, tmp_path, *settings))
    before = {name: np.asarray(x) for name, x in warm_start.plan(trainer.program)().weights.items()}
    trainer.train()
    # Adam's first step moves a weight by its learning rate.
    moved = {name: abs(x - before[name]) for name, x in processes.final_weights(tmp_path / "new").items()}
    phases, table = moved.pop("body.stacks.0.attention.encoding.1.phase"), moved.pop("body.encoding.0.table")
    np.testing.assert_allclose([phases[0].max(), phases[1].max(), table.max()], [1e-3, 8e-3, 8e-3], rtol=0.05)
    np.testing.assert_allclose([x.max() for x in moved.values()], 1e-3, rtol=0.05)
    for idle in (["model.encoding=[pope, nope]"], ["train.only=mlp"]):
        with pytest.raises(UserError, match="fresh_rate cannot apply"):
            Trainer(config(old, tmp_path / "idle", *settings, *idle))


def test_the_model_and_the_tokenizer_are_inherited_but_not_the_schedule(base, tmp_path):
    new = config(base, tmp_path, f"data.path={tmp_path}")
    assert (new.model.encoding, new.model.width, new.train.length, new.train.steps) == (
        "learned+pope",
        16,
        16,
        600,
    )
    assert (new.data.path, new.data.tokenizer) == (str(tmp_path), str(base))


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("model.heads=4", "has heads 2, and this run's model has 4"),
        ("data.tokenizer=bytes", "another tokenizer"),
        ("init_from=nowhere", "is not a run"),
    ],
)
def test_a_source_that_does_not_fit_is_refused_before_training(base, tmp_path, setting, message):
    with pytest.raises(UserError, match=message):
        Trainer(config(base, tmp_path, setting))
    assert not (tmp_path / "new").exists()


def test_code_that_only_the_source_names_is_never_run(base, tmp_path):
    shutil.copytree(base, source := tmp_path / "source")
    (tmp_path / "mine.py").write_text("raise SystemExit('imported')")
    stored = source / "config.yaml"
    stored.write_text(stored.read_text().replace("learned+pope", f"{tmp_path}/mine.py:Mine"))
    for settings in ([], ["model.encoding=rope"]):
        with pytest.raises(UserError, match=r"name that in model\.encoding"):
            Trainer(config(source, tmp_path, *settings))


@pytest.mark.parametrize(
    ("settings", "rate"), [([], 3e-5), (["train.lora=2"], 3e-4), (["train.learning_rate=3e-3"], 3e-3)]
)
def test_the_default_rate_suits_fine_tuning(base, tmp_path, settings, rate):
    assert config(base, tmp_path, *settings).train.learning_rate == rate


def test_a_run_that_took_the_earlier_default_keeps_it_in_its_sweep(base, tmp_path):
    def rates(*settings):
        runs = loading.load([*common, f"run_dir={tmp_path}", *settings], resuming=True).runs
        return [(Path(run.run_dir).name, run.train.learning_rate) for run in runs]

    common = [f"init_from={base}", "eval.lengths=4"]
    ready([*common, "train.learning_rate=3e-3", f"run_dir={tmp_path}/seed=0"], 0)
    assert rates("sweep.seed=[0,1]") == [("seed=0", 3e-3), ("seed=1", 3e-5)]
    assert rates("sweep.seed=[0]", "sweep.train.beta1=[0.9]") == [("seed=0", 3e-3)]
    assert rates("sweep.seed=[0]", "train.learning_rate=1e-4") == [("seed=0", 1e-4)]
