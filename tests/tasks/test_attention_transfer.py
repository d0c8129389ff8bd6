"""Converting a model to another encoding: matching its attention, and then healing."""

import shutil

import jax
import numpy as np
import pytest

import pe_jax as pe
from pe_jax.cli import main
from pe_jax.models import capture
from pe_jax.models.token_info import TokenInfo
from pe_jax.tasks.attention_transfer import layer_errors
from tests import processes, toys


def test_each_layers_error_is_that_of_its_attention_on_the_teachers_states():
    teacher = toys.model(encoding="rope, alibi", layers=6, init_scale=0.3)
    student = toys.model(encoding="2*pope+window(3), nope", layers=6, init_scale=0.3)
    tokens = np.arange(1, 10, dtype=np.int32)[None]
    info, expected = TokenInfo.from_segments(tokens), []
    for layer in capture.layers(teacher, tokens):
        repeat, place = divmod(layer.number, 3)
        ours = jax.tree.map(lambda x, repeat=repeat: x[repeat], student.body.stacks[place]).attention
        found, wanted = (
            jax.jit(lambda own, x, kind=kind: own(x, kind, info, None, None).output)(own, layer.inputs.x)
            for own, kind in [(ours, student.body.pattern[place]), (layer.block.attention, layer.kind)]
        )
        expected.append((np.square(found - wanted).sum(axis=2) / np.square(layer.after).sum(axis=2)).sum())
    errors = jax.jit(lambda *both: layer_errors(*both, tokens, info, None))
    np.testing.assert_allclose(errors(student.body, teacher.body), expected, rtol=1e-4)
    assert min(expected) > 0.01


@pytest.fixture(scope="module")
def base(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("base")
    settings = "model.encoding=rope", "model.init_scale=0.3", "train.steps=4", f"run_dir={folder}"
    assert main(["train", *tiny, *settings]) == 0
    return folder


def arguments(preset, source, folder, *more):
    small = "train.steps=30", "train.log_every=1", "eval.tokens=32", "eval.lengths=16"
    return ["train", preset, f"init_from={source}", f"run_dir={folder}", *small, *more]


def test_matching_trains_attention_alone_and_healing_starts_where_it_ended(base, tmp_path):
    matched, healed = tmp_path / "matched", tmp_path / "healed"
    assert main(arguments("attention_transfer", base, matched, "train.learning_rate=0.02")) == 0
    rows, (before, after) = processes.rows(matched), map(processes.final_weights, (base, matched))
    assert [row["step"] for row in rows] == list(range(31))
    assert rows[-1]["loss"] < rows[0]["loss"] / 2
    changed = {name.split(".")[3] for name in before if (before[name] != after[name]).any()}
    assert (changed, after.keys() - before.keys()) == (
        {"attention"},
        {"body.stacks.0.attention.encoding.phase"},
    )

    assert main(arguments("heal", matched, healed, "train.steps=1")) == 0
    first, last = processes.rows(healed)
    assert first["validation_loss/16"] == pytest.approx(rows[-1]["validation_loss/16"], abs=1e-6)
    assert (first["step"], first["loss"]) == (0, last["loss"])
    assert last["validation_loss/16"] != first["validation_loss/16"]


def test_with_the_same_encoding_there_is_nothing_to_learn_and_a_teacher_may_not_change(
    base, tmp_path, capsys
):
    source = shutil.copytree(base, tmp_path / "source")
    same = arguments(
        "attention_transfer", source, tmp_path / "same", "model.encoding=rope", "train.accumulate=2"
    )
    assert main([*same, "train.steps=1"]) == 0
    assert processes.rows(tmp_path / "same")[0]["loss"] < 1e-10
    assert main(["train", str(source / "config.yaml"), f"run_dir={source}", "train.steps=5"]) == 0
    assert main([*same, "train.steps=2"]) != 0
    assert "learns from step 4" in capsys.readouterr().err


def test_what_cannot_be_matched_is_refused(base, tiny):
    with pytest.raises(pe.UserError, match="name one in init_from"):
        pe.train("attention_transfer", dict(setting.split("=") for setting in tiny))
    with pytest.raises(pe.UserError, match="Learned acts outside it"):
        pe.train("attention_transfer", {"init_from": str(base), "model.encoding": "learned"})
