import jax
import numpy as np
import pytest

import pe_jax as pe
from pe_jax.models import sharding
from pe_jax.training.trainer import Trainer
from tests import hugging_face, processes
from tests.training.test_lora import TOKENS, config, lora_settings

pytestmark = pytest.mark.skipif(jax.device_count() != 8, reason="needs JAX_NUM_CPU_DEVICES=8")


@pytest.mark.parametrize(
    "mesh",
    ["mesh.fsdp=2 mesh.tensor=2", pytest.param("mesh.fsdp=4 train.accumulate=2", marks=pytest.mark.slow)],
)
def test_a_sharded_run_is_the_same_run(tiny, tmp_path, mesh):
    settings = lora_settings(tiny, hugging_face.write_chat_model(tmp_path / "base", "bfloat16"))
    trainers = [
        Trainer(
            config(*settings, "train.batch_size=16", "train.lora=4", *own, f"run_dir={tmp_path}/{len(own)}")
        )
        for own in ([], mesh.split())
    ]
    for trainer in trainers:
        trainer.train()
    sharded = trainers[1].program
    assert not sharded.frozen.shapes["body.stacks.0.mlp.up.kernel"].sharding.is_fully_replicated
    assert not sharded.state.weights["body.stacks.0.mlp.up.lora_a.kernel"].sharding.is_fully_replicated
    np.testing.assert_allclose(*(processes.losses(tmp_path / name) for name in "02"), rtol=1e-5)
    expected = pe.runs.load(tmp_path / "0").logits(TOKENS)
    with jax.set_mesh(sharding.make_mesh(sharding.MeshConfig(fsdp=2, tensor=2))):
        opened = pe.runs.load(tmp_path / "2")
        assert not opened.params["body.stacks.0.mlp.up.kernel"].sharding.is_fully_replicated
        np.testing.assert_allclose(opened.logits(np.tile(TOKENS, (2, 1)))[:2], expected, atol=1e-3)
