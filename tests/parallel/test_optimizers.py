import jax
import numpy as np
import pytest

from pe_jax.config.sections import TrainConfig
from pe_jax.models import sharding, weights
from pe_jax.training import counts, optimizer
from tests.training.test_optimizer import arrays

pytestmark = pytest.mark.skipif(jax.device_count() != 8, reason="needs JAX_NUM_CPU_DEVICES=8")


@pytest.mark.parametrize("name", ["muon", "adafactor"])
def test_a_sharded_update_is_one_devices(name):
    own, given = (
        optimizer.make(TrainConfig(optimizer=name, learning_rate=1.0, warmup_steps=0)),
        (arrays(0), arrays(1)),
    )

    def update(gradients, current):
        return own.update(gradients, own.init(current), current)

    def layout(tree):
        return jax.tree.map(lambda x: x.sharding, sharding.placed(tree, mesh))

    mesh, expected = sharding.make_mesh(sharding.MeshConfig(fsdp=4, tensor=2)), jax.jit(update)(*given)
    with jax.set_mesh(mesh):
        found = jax.jit(update, in_shardings=layout(given), out_shardings=layout(expected))(*given)
    for (key, got), want in zip(weights.split(found)[1].items(), jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(got, want, atol=1e-3 * np.abs(want).max(), err_msg=key)
        assert got.size < 128 * 128 or got.sharding.shard_shape(got.shape)[-2:] == (32, 68), key


def test_muon_sends_each_matrix_once_each_way():
    muon, mesh = (
        optimizer.make(TrainConfig(optimizer="muon")),
        sharding.make_mesh(sharding.MeshConfig(fsdp=8)),
    )
    stack = {"body.stacks.0.mlp.up.kernel": jax.ShapeDtypeStruct((6, 64, 256), np.float32)}
    stack, state = sharding.placed((stack, jax.eval_shape(muon.init, stack)), mesh)
    with jax.set_mesh(mesh):
        update = jax.jit(muon.update, out_shardings=jax.tree.map(lambda x: x.sharding, (stack, state)))
        program = update.lower(stack, state, stack).compile().as_text()
    assert counts.count(program, 8).bytes_sent < 2.1 * 64 * 256 * 4  # a device takes one layer
