"""Runs an encoding's `attend` hook, which makes one call of attention out of several. No kernel sees it."""

import dataclasses
from collections.abc import Callable

import jax.numpy as jnp
from jaxtyping import Array

from pe_jax.encodings.base import Call, Encoding
from pe_jax.encodings.checks import require_shape
from pe_jax.encodings.nope import acts_within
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
        window: int | None = None,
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
        narrowed = dataclasses.replace(
            options, window=min(filter(None, (window, options.window)), default=None)
        )
        reach = Reach(
            rows.reach.least if least_lag is None else per_query(jnp.clip(least_lag, min=least)),
            rows.reach.greatest if greatest_lag is None else per_query(jnp.clip(greatest_lag, max=greatest)),
        )
        if window is not None:  # a row's own limits take the place of the window's
            reach = Reach(
                None if reach.least is None else jnp.maximum(reach.least, 1 - window),
                None if reach.greatest is None else jnp.minimum(reach.greatest, window - 1),
            )
        is_unmoved = positions is rows.positions and kv_positions is cols.positions
        reads_side = encoding.has("score") or encoding.has("visit")
        return kernel(
            dataclasses.replace(narrowed, encoding=encoding, consecutive=options.consecutive and is_unmoved),
            operands._replace(
                q=q,
                params=operands.params if acts_within(encoding) else {},
                rows=rows._replace(positions=positions, reach=reach, side=rows.side if reads_side else {}),
                cols=cols._replace(positions=kv_positions, side=cols.side if reads_side else {}),
            ),
        )

    return options.encoding.attend(operands.params, Call(operands.q, rows.positions, cols.positions, region))
