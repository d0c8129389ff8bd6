"""Spreads an attention call over the active mesh, by the names of its axes.

Kernels do not shard themselves, and left to the compiler their inputs would be gathered on every device.
"""

import math
from collections.abc import Callable

import jax
from jax.sharding import PartitionSpec as P

from pe_jax.kernels import hooks, ring
from pe_jax.kernels.call import Operands, Options, Result, Sequence

DATA, FSDP, CONTEXT, TENSOR = "data", "fsdp", "context", "tensor"
BATCH = (DATA, FSDP)


def attend(kernel: Callable[[Options, Operands], Result], options: Options, operands: Operands) -> Result:
    """Runs `kernel` on each device's share. An axis that does not divide its dimension repeats the work."""
    mesh = jax.sharding.get_abstract_mesh()
    sizes = {axis: mesh.shape[axis] for axis in (*BATCH, CONTEXT, TENSOR) if axis in mesh.auto_axes}
    sizes = {axis: size for axis, size in sizes.items() if size > 1}
    if not sizes:
        return kernel(options, operands)

    (batch, length, _, _), (_, kv_length, kv_heads, _) = operands.q.shape, operands.k.shape
    batch_axes = tuple(axis for axis in BATCH if axis in sizes)
    examples = (
        batch_axes if batch_axes and batch % math.prod(map(sizes.__getitem__, batch_axes)) == 0 else None
    )
    heads = TENSOR if TENSOR in sizes and kv_heads % sizes[TENSOR] == 0 else None
    tokens = CONTEXT if CONTEXT in sizes and length == kv_length else None
    if tokens:
        operands = hooks.pad(operands, 2 * sizes[CONTEXT], 2 * sizes[CONTEXT])

    def on_device(operands: Operands) -> Result:
        if heads:
            operands = operands._replace(first_head=jax.lax.axis_index(TENSOR) * operands.q.shape[2])
        out, lse = ring.attend(kernel, CONTEXT, options, operands) if tokens else kernel(options, operands)
        return out, lse if options.return_lse else None

    by_token, by_head = P(examples, tokens), P(examples, tokens, heads)

    def layout(sequence: Sequence) -> Sequence:
        side = jax.tree.map(lambda x: by_token if x.shape[2] == 1 else by_head, sequence.side)
        return Sequence(by_token, by_token, side)  # type: ignore[arg-type]

    specs = by_head, by_head, by_head, P(), layout(operands.rows), layout(operands.cols), P(examples), P()
    spread = jax.shard_map(on_device, in_specs=(Operands._make(specs),), out_specs=by_head, check_vma=False)
    return jax.tree.map(lambda x: x[:, :length], jax.jit(spread)(operands))
