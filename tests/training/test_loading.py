import dataclasses

import pytest
from etils import epath

from pe_jax.errors import UserError
from pe_jax.training import files, loading
from pe_jax.training.config import Config


def test_no_arguments_give_one_small_pope_run():
    (config,) = loading.load([]).runs
    assert config == Config()
    assert (config.model.encoding, config.train.length) == ("pope", 128)


def test_settings_override_the_file_and_name_the_run(tmp_path):
    text = "model:\r\n  encoding: [RoPE(base=5e5, fraction=0.5), nope]\r\ntrain: {length: 8k, learning_rate: 3e-4}\r\n"
    (tmp_path / "mine.yaml").write_text(text + "seed: 1", encoding="utf-8-sig")
    (config,) = loading.load(
        [str(tmp_path / "mine.yaml"), "seed=2", "train.steps=5", "model.window=[32,null]"]
    ).runs
    assert config.model.encoding == "rope(base=5e5, fraction=0.5), nope"
    assert (config.seed, config.train.length, config.train.learning_rate) == (2, 8192, 3e-4)
    assert config.model.window == (32, None)
    assert config.run_dir == "runs/mine-seed=2,window=32_null"


def test_a_sweep_is_a_product_and_a_setting_replaces_its_axis():
    folder, runs = loading.load(["quickstart", "sweep.seed=[0,1]", "run_dir=x"])
    assert [(run.model.encoding, run.seed) for run in runs] == [
        ("rope", 0),
        ("rope", 1),
        ("pope", 0),
        ("pope", 1),
    ]
    assert runs[1].run_dir == str(folder / "encoding=rope,seed=1")
    assert [run.model.encoding for run in loading.load(["quickstart", "model.encoding=t5"]).runs] == ["t5"]
    patterns = loading.load(["sweep.model.encoding=[rope(base=9, fraction=0.5),[rope,nope]]"]).runs
    assert [run.model.encoding for run in patterns] == ["rope(base=9, fraction=0.5)", "rope, nope"]


def test_task_is_short_for_its_name_in_a_sweep_too():
    for setting, names in [("task=copy", ["copy"]), ("sweep.task=[lego,parity]", ["lego", "parity"])]:
        assert [
            run.task.name
            for run in loading.load(["length_tasks", setting, "seed=0", "model.encoding=t5"]).runs
        ] == names


def test_naming_a_runs_own_corpus_again_keeps_its_split(tmp_path):
    (config,) = loading.load([f"data.path={tmp_path}/a", "data.hold_out_every=7"]).runs
    (tmp_path / "config.yaml").write_text(files.dump(config))
    found = [loading.load([f"init_from={tmp_path}", f"data.path={tmp_path}/{name}"]).runs[0] for name in "ab"]
    assert [each.data.hold_out_every for each in found] == [7, 10]


def test_a_file_extends_another_or_a_preset(tmp_path):
    (tmp_path / "base.yaml").write_text(
        "extends: quickstart\ntask: retrieval\nmodel: {encoding: t5, layers: 2}"
    )
    (tmp_path / "mine.yaml").write_text("extends: base.yaml\nmodel: {layers: 6}\ntask: {share: 0.1}")
    (config,) = loading.load([str(tmp_path / "mine.yaml")]).runs
    assert (config.model.encoding, config.model.layers, config.train.batch_size) == ("t5", 6, 8)
    assert (config.task.name, config.task.share) == ("retrieval", 0.1)
    (tmp_path / "base.yaml").write_text("extends: mine.yaml")
    with pytest.raises(UserError, match="extends itself"):
        loading.load([str(tmp_path / "mine.yaml")])


@pytest.mark.parametrize("preset", loading.presets())
def test_every_preset_loads_and_is_stored_without_loss(preset, tmp_path):
    for config in loading.load([preset]).runs:
        config = dataclasses.replace(config, run_dir="odd ${name}: é")
        (tmp_path / "config.yaml").write_text(files.dump(config))
        assert loading.build(files.read(epath.Path(tmp_path / "config.yaml"), interpolate=False)) == config


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["model.encodng=rope"], "unknown key 'model.encodng'; did you mean 'model.encoding'"),
        (["steps=5"], "did you mean 'train.steps'"),
        (["model.learning_rate=1"], "did you mean 'train.learning_rate'"),
        (["trian.steps=5"], "did you mean 'train.steps'"),
        (["train.steps=many"], "train.steps must be a whole number"),
        (["train.steps=0"], "train.steps must be positive"),
        (["train=5"], "train is a section"),
        (["model.encoding.base=5"], r"rope\(base="),
        (["task=langauge"], "did you mean 'language'"),
        (["quickstrat"], "did you mean 'quickstart'"),
        (["missing.yaml"], "does not exist"),
        (["quickstart", "seed"], "expected key=value"),
        (["sweep.seed=[1,1]"], "twice"),
        (["sweep.sed=[1,2]"], "did you mean 'seed'"),
        (["train.accumulate=5"], "not a multiple"),
    ],
)
def test_bad_settings_are_explained(arguments, message):
    with pytest.raises(UserError, match=message):
        loading.load(arguments)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("seed: 1\n\tmodel: 2", "line 2: not valid YAML"),
        ("seed: 1\nseed: 2", "duplicate"),
        ("- 1", "must map keys"),
        ("5", "not a config"),
    ],
)
def test_bad_files_are_explained(tmp_path, text, message):
    (tmp_path / "a.yaml").write_text(text)
    with pytest.raises(UserError, match=message):
        loading.load([str(tmp_path / "a.yaml")])
