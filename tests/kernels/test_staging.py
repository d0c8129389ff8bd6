import jax
import jax.numpy as jnp
import numpy as np

from pe_jax.kernels.staging import stage

SLOPES = np.array([0.5, 0.25, 0.125], np.float32)
EARLY = {
    "head": ({"gain": jnp.array([1.0, 2.0, 3.0])}, jnp.int32(1)),
    "rows": jnp.arange(4)[:, None],
    "cols": jnp.arange(5)[None, :],
}
TILE = jnp.linspace(-1.0, 1.0, 20).reshape(4, 5)


def damped(early, tile):
    (params, head), rows, cols = early["head"], early["rows"], early["cols"]
    gain = jnp.exp(params["gain"][head]) * jnp.asarray(SLOPES)[head]
    return tile * jnp.cos(rows * 0.1) + gain * jnp.tanh(rows - cols * 0.5)


def in_stages(hook, early, *late):
    staged = stage(hook, early, *late)
    return staged.inside({name: staged.outside[name](early[name]) for name in early}, *late)


def operations_inside(hook):
    staged = stage(hook, EARLY, TILE)
    results = {name: staged.outside[name](EARLY[name]) for name in EARLY}
    return results, {eqn.primitive.name for eqn in jax.make_jaxpr(staged.inside)(results, TILE).eqns}


def test_the_stages_give_the_hook_and_its_gradient():
    def loss(run, params, tile):
        return run({**EARLY, "head": (params, jnp.int32(1))}, tile).var()

    differentiate = jax.jit(jax.value_and_grad(loss, (1, 2)), static_argnums=0)
    expected = differentiate(damped, EARLY["head"][0], TILE)
    actual = differentiate(lambda *inputs: in_stages(damped, *inputs), EARLY["head"][0], TILE)
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-6), actual, expected)


def test_work_on_one_group_moves_out_and_work_on_several_stays_in():
    results, inside = operations_inside(damped)
    assert "tanh" in inside
    assert not inside & {"cos", "exp", "dynamic_slice", "gather"}
    assert [x.shape for x in results["head"]] == [()]


def test_a_broadcast_stays_in():
    results, _ = operations_inside(lambda early, tile: tile + jnp.broadcast_to(early["rows"] * 2.0, (4, 5)))
    assert [x.shape for x in results["rows"]] == [(4, 1)]


def test_a_constant_array_joins_the_first_group():
    weights = np.arange(5, dtype=np.float32)[None]
    results, _ = operations_inside(lambda early, tile: tile * weights)
    np.testing.assert_array_equal(results["head"], [weights])
    assert results["rows"] == results["cols"] == []


def test_a_hook_may_return_an_input_or_ignore_the_tile():
    np.testing.assert_array_equal(in_stages(lambda early, tile: tile, EARLY, TILE), TILE)
    np.testing.assert_array_equal(in_stages(lambda early, tile: -early["cols"], EARLY, TILE), -EARLY["cols"])
