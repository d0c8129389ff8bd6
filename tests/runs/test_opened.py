"""Whatever an opened run computes, evaluates or exports is of the same weights."""

import shutil

import chex
import numpy as np
import pytest
from flax import nnx

import pe_jax as pe
from pe_jax import storage
from pe_jax.api import training
from pe_jax.runs import Trained, sources

ASKED = {"lengths": [16], "tokens": 32}


def loss(run, **options):
    (row,) = pe.evaluate("length", run, **ASKED, **options)
    return row["step"], row["loss"], row["variant"]


def results(folder):
    return sorted(path.name for path in (folder / "results").glob("length.*.json"))


@pytest.fixture(scope="module")
def stages(tiny, tmp_path_factory):
    """A run after 4 steps, and the same after it was extended to 8. Each has its loss, as training measured it."""
    home = tmp_path_factory.mktemp("stages")
    settings = dict(each.split("=") for each in tiny) | {"model.encoding": "rope", "run_dir": home / "late"}
    first = pe.train(None, settings | {"train.steps": 4})
    shutil.copytree(home / "late", home / "early")
    second = pe.train(None, settings | {"train.steps": 8})
    early, late = (row["validation_loss/16"] for row in second.metrics if "validation_loss/16" in row)
    assert late < early - 0.01
    return home, first, (4, pytest.approx(early), None), (8, pytest.approx(late), None)


@pytest.fixture
def folder(stages, tmp_path):
    return shutil.copytree(stages[0] / "early", tmp_path / "run")


def train_on(stages, folder):
    shutil.copytree(stages[0] / "late", folder, dirs_exist_ok=True)


def test_what_train_returned_is_not_changed_by_training_on(stages):
    home, first, early, late = stages
    assert (loss(first), loss(home / "late")) == (early, late)
    chex.assert_trees_all_equal(first.params, pe.runs.load(home / "early").params)


def test_an_opened_run_keeps_its_weights_when_its_folder_moves_on(stages, folder):
    run = pe.runs.load(folder)
    train_on(stages, folder)
    assert loss(run) == stages[2]
    with pytest.raises(pe.UserError, match="has been trained since it was opened at step 4"):
        training._experiment(None, {"init_from": run}, None, None)


def test_weights_that_replace_others_at_one_step_share_no_results_with_them(stages, folder):
    _, _, early, late = stages
    run, unread = pe.runs.load(folder), Trained(sources.pinned(str(folder), ()))
    assert loss(run) == early
    shutil.rmtree(folder / "checkpoints/4")
    shutil.copytree(stages[0] / "late/checkpoints/8", folder / "checkpoints/4")
    assert loss(folder) == (4, *late[1:])
    stored = (folder / "results" / results(folder)[0]).read_text()
    assert loss(run) == early
    assert (folder / "results" / results(folder)[0]).read_text() == stored
    with pytest.raises(pe.UserError, match="no longer has the weights that it had at step 4"):
        loss(unread)


def test_an_edit_to_the_module_is_evaluated_and_exported_but_never_stored(stages, folder, tmp_path):
    pytest.importorskip("safetensors")
    pytest.importorskip("tokenizers")
    run = pe.runs.load(folder)
    nnx.update(run.module, nnx.state(nnx.clone(run.module)))
    assert loss(run, scaling="linear(factor=4)")[2] == "linear(factor=4)"
    assert loss(run) == stages[2]
    before = results(folder)

    table = run.module.body.embed.embedding
    table.set_value(0 * table.get_value())  # which is tied to the head, so every token is equally likely
    assert loss(run) == (4, pytest.approx(np.log(run.module.vocab_size)), "edited")
    assert results(folder) == before
    assert not pe.runs.load(run.export(tmp_path / "out")).params["body.embed.embedding"].any()
    assert loss(storage.path(folder)) == stages[2]
    with pytest.raises(pe.UserError, match=r"cannot start from .* \+ edited"):
        training._experiment(None, {"init_from": run}, None, None)
