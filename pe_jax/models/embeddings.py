"""Tables of embeddings, and reading rows from them."""

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int, PRNGKeyArray

from pe_jax.models import sharding
from pe_jax.models.config import ModelConfig


def table(config: ModelConfig, rows: int, key: PRNGKeyArray, width: int | None = None) -> nnx.Embed:
    init = nnx.initializers.normal(config.init_scale)
    return nnx.Embed(rows, width or config.width, embedding_init=init, rngs=nnx.Rngs(key))


def token_table(
    config: ModelConfig, vocab_size: int, key: PRNGKeyArray, width: int | None = None
) -> nnx.Embed:
    """A table with a row for each token, and spare rows up to a multiple of 128 so that it shards evenly."""
    return table(config, -(-vocab_size // 128) * 128, key, width)


@jax.custom_vjp
def look_up(table: Float[Array, "rows width"], ids: Int[Array, "B T"]) -> Float[Array, "B T width"]:
    """The rows of a token table. Their gradient is summed in float32, whatever the table's dtype.

    A common token fills thousands of places in a batch, and a sum in bfloat16 stops growing after a few hundred.
    """
    return sharding.constrain(table, "vocabulary").at[ids].get(mode="fill")


def _forward(table: Array, ids: Array) -> tuple[Array, tuple[Array, Array]]:
    return look_up(table, ids), (table, ids)


def _backward(saved: tuple[Array, Array], d_rows: Array) -> tuple[Array, None]:
    """Each device gets the columns that it stores, of every token: that is far less to send than a whole table."""
    table, ids = saved
    d_rows = jax.lax.optimization_barrier(
        d_rows
    )  # so that the new layout does not spread into the first layer
    d_rows = sharding.constrain(d_rows, "columns").astype(jnp.float32)
    d_table = jnp.zeros(table.shape, jnp.float32).at[ids].add(d_rows, mode="drop")
    return sharding.constrain(d_table, "embed").astype(table.dtype), None


look_up.defvjp(_forward, _backward)
