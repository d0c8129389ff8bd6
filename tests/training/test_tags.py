"""Adding SiPE to a trained model, and training it on its own guesses."""

import jax
import numpy as np
import pytest

from pe_jax.cli import main
from pe_jax.config import loading
from pe_jax.data import per_token
from pe_jax.errors import UserError
from pe_jax.models import weights
from pe_jax.models.config import ModelConfig
from pe_jax.models.heads.tagged import TaggedDecoder
from pe_jax.runs import sources
from pe_jax.training import warm_start
from pe_jax.training.trainer import Trainer
from tests import toys
from tests.data.test_tagging import treebank


@pytest.fixture(scope="module")
def parsed(tmp_path_factory):
    trees = {f"gulls see {n} boats": [2, 0, 4, 2] for n in range(20)}
    path = treebank(tmp_path_factory.mktemp("trees") / "a.conllu", trees)
    return f"data.path={path}", "data.tokenizer=bytes", "train.length=16"


@pytest.fixture(scope="module")
def base(tiny, parsed, tmp_path_factory):
    folder = tmp_path_factory.mktemp("base")
    settings = "model.encoding=alibi", "model.init_scale=0.3", "train.steps=1", "eval.lengths=4"
    assert main(["train", *tiny, *parsed, *settings, f"run_dir={folder}"]) == 0
    return folder


@pytest.mark.parametrize("site", ["input", "multiplicative", "key_value"])
def test_sipe_joins_a_trained_model_with_no_effect_and_can_learn(site, base, tmp_path):
    settings = f"init_from={base}", f"model.encoding=sipe(of=alibi,site={site})", "eval.lengths=4"
    program = Trainer(loading.load([*settings, f"run_dir={tmp_path}/new"]).runs[0]).program
    structure, tokens = (
        weights.split(program.abstract_model)[0],
        program.task.example("train", 0, None)["tokens"],
    )
    assert per_token.get(tokens, "tags").any()

    def states(own):
        found = structure.merge(own).body(tokens[None])
        return found[..., 0].sum(), found

    gradients, found = jax.jit(jax.grad(states, has_aux=True))(warm_start.plan(program)().weights)
    expected = jax.jit(lambda model: model.body(per_token.ids(tokens)[None]))(
        sources.one(str(base)).load().model
    )
    np.testing.assert_allclose(found, expected, atol=1e-6)
    assert any(np.any(x) for name, x in gradients.items() if "encoding" in name)


def test_with_its_own_tags_a_model_reads_its_guesses_and_predicts_the_parsers(parsed):
    model = toys.model(encoding="sipe", kind=TaggedDecoder, attention="reference")
    usual, own = toys.task(*parsed), toys.task(*parsed, "task.own_tags=true")
    batch = usual.examples("train", [0, 1], ())
    guessed = jax.jit(TaggedDecoder.inputs)(model, per_token.ids(batch["tokens"]), batch["segment_ids"])
    assert (guessed != batch["tokens"]).any()

    def both(task, batch):
        return jax.jit(jax.value_and_grad(lambda model: task.loss(model, batch, None)[0]))(model)

    jax.tree.map(
        lambda x, y: np.testing.assert_allclose(x, y, rtol=1e-4, atol=1e-4),
        both(own, batch),
        both(usual, batch | {"tokens": guessed}),
    )
    with pytest.raises(UserError, match="own_tags cannot apply"):
        own.model(ModelConfig("rope"), jax.random.key(0))
