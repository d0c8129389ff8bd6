"""What a run keeps when it is trained again: its results, its milestones and its code."""

import json
import shutil

import numpy as np
import pytest

from pe_jax import runs, storage
from pe_jax.cli import main
from pe_jax.config import loading
from pe_jax.encodings import parse
from pe_jax.errors import UserError
from pe_jax.models import sharding
from pe_jax.runs import checkpoints, run
from pe_jax.training import limits
from pe_jax.training.trainer import Trainer
from tests import processes
from tests.runs.test_checkpoints import save

CODE = """import dataclasses, pe_jax
@dataclasses.dataclass(frozen=True)
class Mine(pe_jax.RoPE):
    base: float = {}
"""


def restart():
    """Forgets the files that were imported, as a new process has."""
    parse.import_file.cache_clear()
    parse._imported.clear()


@pytest.fixture(scope="module")
def trained(tiny, tmp_path_factory):
    """A finished run of 6 steps. Its encoding's file was edited between the import and the first step."""
    home = tmp_path_factory.mktemp("home")
    (home / "mine.py").write_text(CODE.format(100.0))
    settings = [*tiny, f"model.encoding={home}/mine.py:Mine", "model.attention=reference"]
    settings += ["train.steps=6", "train.checkpoint_every=1", "model.init_scale=0.5"]
    trainer = Trainer(loading.load([*settings, f"run_dir={home}/run", "train.keep_every=2"]).runs[0])
    (home / "mine.py").write_text(CODE.format(2.0))
    trainer.train()
    return home, settings


@pytest.fixture
def again(trained, tmp_path):
    """The run's copy, and the settings that train it, with its encoding's file as it was."""
    home, settings = trained
    (home / "mine.py").write_text(CODE.format(100.0))
    restart()
    return storage.path(shutil.copytree(home / "run", tmp_path / "run")), [
        *settings,
        f"run_dir={tmp_path}/run",
    ]


def ready(settings, start):
    """Does what training does to a folder before its first step."""
    (config,) = loading.load(settings, resuming=True).runs
    data = config.make_task().dataset
    with run.claim(config := run.resolve(config, data), data) as folder:
        run.describe(folder, config, data, {"parameters": 1}, start)
    return run.Run(folder)


def test_an_extended_run_keeps_its_results_and_milestones_and_says_so(again):
    folder, settings = again
    before, losses = (folder / "results/length.json").read_text(), processes.losses(folder)
    assert run.Run(folder).extensions == []
    assert main(["train", *settings, "train.steps=9"]) == 0
    assert run.Run(folder).extensions == [{"step": 6, "steps": 6}]
    assert (folder / "results/step-6/length.json").read_text() == before
    assert json.loads((folder / "results/length.json").read_text())[0]["step"] == 9
    assert processes.losses(folder)[:6] == losses
    assert checkpoints.steps(folder / "checkpoints") == [2, 4, 6, 8, 9]


@pytest.mark.parametrize(
    ("changes", "kept"),
    [
        ("train.keep_every=2", [2, 4, 6, 7, 11]),
        ("train.keep_every=5", [2, 4, 5, 6, 7, 11]),
        ("train.keep_every=2 train.keep_checkpoints=1", [2, 4, 5, 6, 11]),
    ],
)
def test_other_keys_for_checkpoints_remove_none_that_was_to_stay(again, changes, kept):
    folder, settings = again
    train = ready([*settings, *changes.split()], 6).config.train
    save(folder / "checkpoints", 7, 11, **vars(train))
    assert checkpoints.steps(folder / "checkpoints") == kept


def test_only_steps_that_stand_count_as_extensions(again):
    _, settings = again
    for steps, start, expected in [
        (20, 6, [(6, 6)]),
        (20, 6, [(6, 6)]),  # killed before its first save
        (30, 6, [(6, 6)]),
        (30, 4, [(4, 6)]),  # fallen back
        (6, 4, []),
    ]:
        found = ready([*settings, f"train.steps={steps}"], start).extensions
        assert [(each["step"], each["steps"]) for each in found] == expected
    with pytest.raises(UserError, match="is at step 4 of 6, which is not the end"):
        ready([*settings, "train.steps=4"], 4)


def test_the_step_is_that_of_the_weights_that_loaded(again):
    folder, _ = again
    shutil.rmtree(folder / "checkpoints/6/weights")
    opened = run.Run(folder, trust_code=True)
    assert opened.step == 6
    opened.model(sharding.make_mesh(sharding.MeshConfig()))
    assert opened.step == 5


def test_a_run_uses_the_code_that_it_was_trained_with_or_refuses(trained, again):
    (folder, settings), file, tokens = again, trained[0] / "mine.py", np.arange(9)[None]
    before, name = runs.load(folder, trust_code=True).logits(tokens), run.Run(folder).code.by_content()
    file.write_text(CODE.format(200.0))
    with pytest.raises(UserError, match="edited since it was imported"):
        ready(settings, 6)
    restart()
    np.testing.assert_array_equal(runs.load(folder, trust_code=True).logits(tokens), before)
    for steps in (6, 9):
        with pytest.raises(UserError, match=r"mine.py has been edited \(to go on, name .*/code/0-mine.py"):
            ready([*settings, f"train.steps={steps}"], 6)
    with pytest.raises(UserError, match=r"has its encoding or task in .*/code/0-mine.py"):
        Trainer(loading.load([*settings, f"init_from={folder}", f"run_dir={folder}/child"]).runs[0])
    assert ready([*settings, f"model.encoding={folder}/code/0-mine.py:Mine"], 6).code.by_content() == name
    assert [path.read_text() for path in (folder / "code").iterdir()] == [CODE.format(100.0)]

    shutil.move(folder / "code", folder / "lost")
    with pytest.raises(UserError, match="the run's code is not known"):
        runs.load(folder, trust_code=True)
    for part in ("checkpoints", "results"):  # with nothing trained, the code may change
        shutil.rmtree(folder / part)
    assert ready(settings, 0).code.by_content() != name


@pytest.mark.parametrize(
    ("setting", "cause"),
    [
        ("model.width=60000", "weights and their optimiser"),
        ("train.batch_size=1e6", "16,000,000 tokens at once"),
    ],
)
def test_what_cannot_fit_is_refused_before_it_is_compiled(tiny, tmp_path, monkeypatch, setting, cause):
    monkeypatch.setattr(limits.resource, "getrlimit", lambda _: (2**30, -1))
    with pytest.raises(UserError, match=f"a device has 1.0 GiB.*{cause}"):
        Trainer(loading.load([*tiny, setting, f"run_dir={tmp_path}"]).runs[0])
