"""What every kernel must do as ring attention calls it: under vmap, checkpoint and shard_map at once."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np

from pe_jax.kernels import reference
from pe_jax.kernels.call import MASKED


def check(kernel, options, operands, queries, tolerance):
    """Maps over two sets of queries. The first three of the second set come before every key."""
    shifts, mesh = jnp.array([[0], [-3]]), jax.sharding.Mesh(jax.devices()[:1], ("heads",))

    def results(implementation):
        @jax.checkpoint
        def attend(params, q, shift):
            rows = operands.rows._replace(positions=operands.rows.positions + shift[:, None])
            changed = operands._replace(params=params, q=q, shift=shift, rows=rows)
            return implementation.attend(dataclasses.replace(options, shift=None), changed)

        def loss(params, queries):
            mapped = jax.vmap(attend, (None, 0, 0))
            sharded = jax.shard_map(mapped, mesh=mesh, in_specs=jax.P(), out_specs=jax.P(), check_vma=False)
            out, lse = sharded(params, queries, shifts)
            return jnp.sin(out.astype(jnp.float32)).sum(), (out, lse)

        return jax.jit(jax.grad(loss, (0, 1), has_aux=True))(operands.params, queries)

    actual = results(kernel)
    jax.tree.map(
        lambda a, b: np.testing.assert_allclose(a, b, tolerance, tolerance), actual, results(reference)
    )
    out, lse = actual[1]
    np.testing.assert_array_equal(out[1, :, :3], 0)
    np.testing.assert_array_equal(lse[1, :, :3], np.float32(MASKED))
