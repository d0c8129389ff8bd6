"""Spreads an attention call over the active mesh.

Kernels do not shard themselves, and left to the compiler their inputs would be gathered on every device.
"""

import math
from collections.abc import Callable
from typing import Any

import jax
from jax.sharding import PartitionSpec as P

from pe_jax.kernels import hooks, ring
from pe_jax.kernels.call import Operands, Options, Result, Sequence

DATA, FSDP, CONTEXT, TENSOR = "data", "fsdp", "context", "tensor"
BATCH = (DATA, FSDP)


def attend(kernel: Callable[[Options, Operands], Result], options: Options, operands: Operands) -> Result:
    """Runs `kernel` on each device's share. An axis that does not divide its dimension repeats the work."""
    mesh = jax.sharding.get_abstract_mesh()
    wanted = _wanted(mesh, operands.q)
    if not (mesh.explicit_axes or any(wanted)):
        return kernel(options, operands)

    def ways(axes: tuple[str, ...]) -> int:
        return math.prod(mesh.shape[axis] for axis in axes)

    (batch, length, _, _), (_, kv_length, kv_heads, _) = operands.q.shape, operands.k.shape
    usable = batch % ways(wanted[0]) == 0, length == kv_length, kv_heads % ways(wanted[2]) == 0
    examples, tokens, heads = (
        axes if axes and fits else None for axes, fits in zip(wanted, usable, strict=True)
    )
    if tokens:
        operands = hooks.pad(operands, 2 * ways(tokens), 2 * ways(tokens))

    def on_device(operands: Operands) -> Result:
        if heads:
            operands = operands._replace(first_head=jax.lax.axis_index(heads) * operands.q.shape[2])
        out, lse = ring.attend(kernel, tokens, options, operands) if tokens else kernel(options, operands)
        return out, lse if options.return_lse else None

    by_token, by_head = P(examples, tokens), P(examples, tokens, heads)

    def layout(sequence: Sequence) -> Sequence:
        side = jax.tree.map(lambda x: by_token if x.shape[2] == 1 else by_head, sequence.side)
        return Sequence._make((by_token, None if sequence.segments is None else by_token, side))

    params = jax.tree.map(lambda _: P(), operands.params)
    specs = Operands._make(
        (*[by_head] * 3, params, layout(operands.rows), layout(operands.cols), P(examples), P())
    )
    if mesh.explicit_axes:
        operands = jax.sharding.reshard(operands, specs)
    spread = jax.shard_map(on_device, in_specs=(specs,), out_specs=by_head, check_vma=False)
    return jax.tree.map(lambda x: x[:, :length], jax.jit(spread)(operands))


def _wanted(mesh: Any, q: jax.Array) -> list[tuple[str, ...]]:
    """The axes to split examples, tokens and heads over: by q's type if they are Explicit, else by name."""
    spec = (
        (*jax.typeof(q).sharding.spec, None, None, None)[:3]
        if mesh.explicit_axes
        else (BATCH, CONTEXT, TENSOR)
    )
    groups = [(axes,) if isinstance(axes, str) else axes or () for axes in spec]
    free = mesh.explicit_axes or mesh.auto_axes
    return [tuple(axis for axis in axes if axis in free and mesh.shape[axis] > 1) for axes in groups]
