"""One attention call, checked and with its defaults filled in, as every implementation receives it."""

import contextlib
import dataclasses
import functools
from collections.abc import Mapping
from typing import Any, NamedTuple, cast

import jax
from jaxtyping import Array, Bool, Float, Int

from pe_jax.encodings.base import Context, Encoding, Params, Side
from pe_jax.kernels import trees
from pe_jax.kernels.meshes import Function, Split

# The logit of a masked pair, and the log-sum-exp of a row that sees nothing. It is finite so that
# differences of two of them, and their gradients, are too.
MASKED = -1e30

NOT_DENSE = "only xla and reference read an array of all pairs; key_start, key_stop and encodings need none"


@dataclasses.dataclass(frozen=True)
class Options:
    """What is known when the call is traced."""

    encoding: Encoding
    is_causal: bool
    window: int | None
    scale: float
    num_heads: int  # query heads in the whole model; a shard may hold fewer
    shift: int | None  # the value of `Operands.shift`, if it is one known number
    consecutive: bool  # whether every lag within a segment is known to be shift + row index - column index
    return_lse: bool
    interpret: bool
    soft_cap: float | None = None
    dropout_rate: float = 0.0
    heads_lie_apart: bool = False  # whether k and v are transposes of stored arrays of [B, H_kv, S, D]
    precision: str | None = None  # of float32 products, as `jax.default_matmul_precision` names it
    group_size: int | None = None  # the model's query heads for each KV head, if a shard may hold fewer
    split: Split | None = None  # over the mesh. A kernel sees one device's share, and no split.

    def products(self) -> contextlib.AbstractContextManager:
        """Sets the precision of the products that are traced meanwhile. A backward pass must enter it again."""
        return jax.default_matmul_precision(self.precision)

    def context(self, head: Array) -> Context:
        return Context(head, self.num_heads, self.scale, self.is_causal)


class Reach(NamedTuple):
    """The least and the greatest distance from a column to a row that sees it. None: no limit.

    Each is one number, or an array with one for each row. Unlike an index, it holds in any part of the keys.
    """

    least: Any = None
    greatest: Any = None


class Dense(NamedTuple):
    """What is given for each pair. An axis of size 1 is shared."""

    mask: Bool[Array, "#B #H #T #S"] | None = None
    bias: Float[Array, "#B #H #T #S"] | None = None  # float32


class Sequence(NamedTuple):
    """What the rows or the columns carry beside their vectors."""

    positions: Int[Array, "B T"]
    segments: Int[Array, "B T"] | None  # 0 is padding; None on both sides or on neither
    side: Side  # float32 leaves of [B, T, heads] or [B, T, heads, width], where heads divides H
    reach: Reach = Reach()  # the rows' own limits, which are within causality and the window: see `masks`
    dropout_seeds: Int[Array, "B T #H"] | None = None  # see `softmax.dropout_seeds`
    indices: Int[Array, "B T"] | None = (
        None  # the columns' `kv_indices`. No kernel sees them: see `unordered`.
    )


class Operands(NamedTuple):
    """The arrays. Padding is finite: its values are zero, and the rest is fit for any hook to read."""

    q: Float[Array, "B T H D"]
    k: Float[Array, "B S H_kv D"]
    v: Float[Array, "B S H_kv D_v"]
    params: Params  # float32, for the whole model's heads
    rows: Sequence
    cols: Sequence
    shift: Int[Array, "B"]  # for masks, row i stands shift + i - j places after column j
    first_head: Int[Array, ""]  # the model's number for q's head 0
    dense: Dense = Dense()
    sinks: Float[Array, "H"] | None = None  # `attention` applies them to the result, by its log-sum-exp


# The output has q's dtype, and the log-sum-exp is float32. The latter may be None unless it was asked for.
Result = tuple[Float[Array, "B T H D_v"], Float[Array, "B T H"] | None]


def in_32_bits(function: Function) -> Function:
    """Traces part of a Pallas kernel with `jax_enable_x64` off, or its Python numbers would have 64 bits."""

    @functools.wraps(function)
    def wrapped(*arguments: Any) -> Any:
        with jax.enable_x64(False):
            return function(*arguments)

    return cast(Function, wrapped)


def unserved(reasons: Mapping[str, str], options: Options, operands: Operands) -> str | None:
    """Why an implementation cannot serve the call, given its reason for each argument that it does not take."""
    if options.encoding.has("visit"):
        return f"{options.encoding} walks through the keys in order, which only xla and reference do"
    if operands.q.dtype == "float64":
        return "only xla and reference compute in float64"
    if trees.is_symbolic(operands):
        return "only xla and reference take symbolic shapes"
    given = {
        "key_start": operands.rows.reach.greatest,
        "key_stop": operands.rows.reach.least,
        "mask": operands.dense.mask,
        "bias": operands.dense.bias,
        "soft_cap": options.soft_cap,
        "sink_logits": operands.sinks,
        "dropout_rate": operands.rows.dropout_seeds,
        "return_lse": options.return_lse or None,
    }
    for name, reason in reasons.items():
        if given[name] is not None:
            return f"it takes no {name}: {reason}"
    return None
