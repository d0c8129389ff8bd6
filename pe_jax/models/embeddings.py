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


@jax.custom_jvp
def look_up(table: Float[Array, "rows width"], ids: Int[Array, "B T"]) -> Float[Array, "B T width"]:
    """The rows of a token table. Their gradient is summed in float32, whatever the table's dtype.

    A common token fills thousands of places in a batch, and a sum in bfloat16 stops growing after a few hundred.
    """
    return sharding.constrain(table, "vocabulary").at[ids].get(mode="fill")


@look_up.defjvp
def _look_up_jvp(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[Array, Array]:
    """The gradient runs this backwards. Each device then gets the columns that it stores, of every token, which is
    far less to send than a whole table.
    """
    (table, ids), (d_table, _) = primals, tangents
    d_table = sharding.constrain(d_table.astype(jnp.float32), "embed")
    d_rows = d_table.at[ids].get(mode="fill", fill_value=0).astype(table.dtype)
    d_rows = sharding.constrain(d_rows, "columns")
    # The barrier keeps that layout from spreading into the first layer.
    return look_up(table, ids), jax.lax.optimization_barrier(d_rows)
