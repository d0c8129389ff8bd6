"""Runs an encoding's `attend` hook, which makes one call of attention out of several. No kernel sees it."""

import dataclasses
from collections.abc import Callable

import jax.numpy as jnp
from jaxtyping import Array

from pe_jax.encodings.base import Call, Encoding
from pe_jax.encodings.checks import require_shape
from pe_jax.kernels import masks
from pe_jax.kernels.call import Operands, Options, Reach, Result


def attend(kernel: Callable[[Options, Operands], Result], options: Options, operands: Operands) -> Result:
    """What the encoding makes of the call, given a `kernel` for each region."""
    if not options.encoding.has("attend"):
        return kernel(options, operands)
    rows, cols = operands.rows, operands.cols
    least, greatest = masks.reach(options, rows.reach)

    def per_query(x: Array) -> Array:
        return jnp.broadcast_to(x, rows.positions.shape).astype(jnp.int32)

    def region(
        *,
        least_lag: Array | int | None = None,
        greatest_lag: Array | int | None = None,
        positions: Array = rows.positions,
        kv_positions: Array = cols.positions,
        q: Array = operands.q,
        encoding: Encoding = options.encoding,
    ) -> Result:
        for new, given in (
            (positions, rows.positions),
            (kv_positions, cols.positions),
            (q, operands.q),
        ):
            message = f"{options.encoding} gave attention an array of {new.shape} in place of {given.shape}"
            require_shape(new, given.shape, message)
        reach = Reach(
            rows.reach.least if least_lag is None else per_query(jnp.clip(least_lag, min=least)),
            rows.reach.greatest if greatest_lag is None else per_query(jnp.clip(greatest_lag, max=greatest)),
        )
        is_unmoved = positions is rows.positions and kv_positions is cols.positions
        return kernel(
            dataclasses.replace(options, encoding=encoding, consecutive=options.consecutive and is_unmoved),
            operands._replace(
                q=q,
                rows=rows._replace(positions=positions, reach=reach),
                cols=cols._replace(positions=kv_positions),
            ),
        )

    return options.encoding.attend(operands.params, Call(operands.q, rows.positions, cols.positions, region))
