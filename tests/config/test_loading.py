import dataclasses
import random
import shutil

import pytest
from etils import epath

from pe_jax.config import files, loading
from pe_jax.config.sections import Config
from pe_jax.errors import UserError
from tests import processes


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
    assert config.run_dir == "runs/mine-seed=2,window=32_null,steps=5"


def test_a_sweep_is_a_product_and_a_setting_replaces_its_axis():
    folder, runs, _ = loading.load(["quickstart", "sweep.seed=[0,1]", "run_dir=x"])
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
        assert loading.build(files.read(epath.Path(tmp_path / "config.yaml"))) == config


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
        (["seed=1", "sweep.seed=[2,3]"], "both set and swept"),
        (["train.steps=1e10"], "train.steps may be at most"),
        (["train.batch_size=1e9"], "train.batch_size may be at most"),
        (["train.length=1e9"], "train.length may be at most"),
        (["run_dir=gcs://bucket/run"], "neither a local path nor in a bucket"),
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
        ("words", "must map keys"),
        ("seed: 1:30", "seed must be a whole number"),
        ("seed: 1\nrun_dir: a${b", "line 2: run_dir has a"),
        ("run_dir: a${sed}", "'sed' not found"),
    ],
)
def test_bad_files_are_explained(tmp_path, text, message):
    (tmp_path / "a.yaml").write_text(text)
    with pytest.raises(UserError, match=message):
        loading.load([str(tmp_path / "a.yaml")])


def from_file(folder, text, *settings, **options):
    (folder / "my.yaml").write_text(text)
    return loading.load([str(folder / "my.yaml"), *settings], **options).runs


@pytest.mark.parametrize("word", ["1.10", "12:30", "1e3", "1_000", "0x1F", "+5", "no", "2024-01-02", ".inf"])
def test_text_is_kept_as_it_is_written(tmp_path, word):
    text = f"run_dir: {word}\ntask: {{name: classify, classes: [{word}, b]}}\nsweep: {{data.path: [{word}]}}"
    (config,) = from_file(tmp_path, text)
    assert (config.run_dir.split("/")[0], config.task.classes[0], config.data.path) == (word,) * 3


def test_a_sweep_in_a_file_names_its_runs_as_release_1_did(tmp_path):
    text = "sweep: {train.learning_rate: [3e-4], model.bias: [yes], train.clip: [null], train.length: [1k]}"
    (config,) = from_file(tmp_path, text, "run_dir=x")
    assert config.run_dir == "x/learning_rate=0.0003,bias=True,clip=None,length=1k"


def test_a_reference_is_to_each_runs_own_value(tmp_path):
    (tmp_path / "base.yaml").write_text("seed: 0\ndata:\n  path: part${seed}\n  cache_dir: ${.path}/cache")
    for text, settings in [("sweep: {seed: [1, 2]}", []), ("", ["sweep.seed=[1,2]"])]:
        found = from_file(tmp_path, f"extends: base.yaml\n{text}", *settings)
        assert [run.data.cache_dir for run in found] == ["part1/cache", "part2/cache"]
    assert from_file(tmp_path, "extends: base.yaml\nseed: 3")[0].data.path == "part3"
    assert from_file(tmp_path, "extends: base.yaml", "seed=4")[0].data.path == "part4"
    found = from_file(tmp_path, "run_dir: x${seed}\nsweep: {data.path: ['a${seed}'], seed: [5, 6]}")
    assert [run.run_dir for run in found] == ["x5/path=a5,seed=5", "x6/path=a6,seed=6"]


def test_any_path_survives_the_command_line_and_a_stored_config(tmp_path):
    rng, pieces = random.Random(0), [*"\\\\${}'\"#: \n?é1.", "${", "${seed}"]
    (tmp_path / "run.json").touch()
    for _ in range(40):
        name = "".join(rng.choices(pieces, k=rng.randint(1, 6)))
        (config,) = from_file(
            tmp_path, "seed: 0\ndata:\n  cache_dir: ${.path}", f"data.path={name}", "run_dir=x"
        )
        assert config.data.path == config.data.cache_dir == name
        (tmp_path / "config.yaml").write_text(files.dump(config), "utf-8")
        assert loading.load([str(tmp_path / "config.yaml")]).runs == [config]


def test_values_with_one_short_name_get_folders_of_their_own():
    found = loading.load(["run_dir=x", "sweep.data.path=[a/t.txt,b/t.txt,c/u.txt,d e/v,d_e/v]"]).runs
    assert [run.run_dir for run in found[:3]] == ["x/path=a_t.txt", "x/path=b_t.txt", "x/path=u.txt"]
    assert len({run.run_dir for run in found}) == 5


@pytest.mark.parametrize(
    ("settings", "warmup"),
    [
        ("train.steps=6000", 60),
        ("train.steps=50", 5),
        ("train.steps=9", 0),
        ("train.steps=50 train.warmup_steps=60", 60),
        ("lm_124m", 1000),
        ("lm_124m train.steps=2000", 200),
        ("translation", 200),
        ("translation train.steps=100", 20),
    ],
)
def test_a_warm_up_that_the_user_did_not_choose_fits_the_run(settings, warmup):
    assert loading.load(settings.split()).runs[0].train.warmup_steps == warmup


def test_with_no_run_dir_other_steps_are_another_run(tmp_path, monkeypatch):
    def place(text, *settings):
        (config,) = from_file(tmp_path, text, *settings, resuming=True)
        return config.run_dir, config.train.warmup_steps

    monkeypatch.chdir(tmp_path)
    assert place("", "train.steps=4") == ("runs/my-steps=4", 0)
    assert place("train: {steps: 4}") == ("runs/my", 0)
    # Release 1 put this run of 4 steps here, wherever its steps were set.
    shutil.copytree(processes.ROOT / "tests/stored/format-1/run", "runs/my")
    assert place("", "train.steps=4") == place("train: {steps: 4}") == ("runs/my", 8)
    assert place("", "train.steps=40") == place("train: {steps: 40}") == ("runs/my-steps=40", 4)
    assert place("") == ("runs/my-steps=600", 60)
    assert place("", "train.steps=40", "run_dir=runs/my") == ("runs/my", 8)
    shutil.copytree("runs/my", "runs/my-steps=40")
    with pytest.raises(UserError, match=r"another train\.steps"):
        place("", "train.steps=40")
