"""Spreads an attention call over the active mesh.

Kernels do not shard themselves, and left to the compiler their inputs would be gathered on every device.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax
from jax.sharding import PartitionSpec as P

from pe_jax.kernels import hooks, ring
from pe_jax.kernels.call import Operands, Options, Result

DATA, FSDP, CONTEXT, TENSOR = "data", "fsdp", "context", "tensor"
BATCH = (DATA, FSDP)

Axes = tuple[str, ...] | None  # of the mesh, that split one dimension of an array


def attend(kernel: Callable[[Options, Operands], Result], options: Options, operands: Operands) -> Result:
    """Runs `kernel` on each device's share. An axis that does not divide its dimension repeats the work."""
    mesh = jax.sharding.get_abstract_mesh()
    batch_axes, token_axes, head_axes = _mesh_axes(mesh, operands.q)
    if not (mesh.explicit_axes or batch_axes or token_axes or head_axes):
        return kernel(options, operands)

    def shards(axes: Axes) -> int:
        return math.prod(mesh.shape[axis] for axis in axes or ())

    batch, length, _, _ = operands.q.shape
    _, kv_length, kv_heads, _ = operands.k.shape
    if batch % shards(batch_axes):
        batch_axes = None
    if length != kv_length:
        token_axes = None
    if kv_heads % shards(head_axes):
        head_axes = None
    if token_axes:
        operands = hooks.pad(operands, 2 * shards(token_axes), 2 * shards(token_axes))
    # Beside a dense mask or bias the keys are small, so each device takes them all. A walk needs them in order.
    gathers_keys = bool(jax.tree.leaves(operands.dense)) or options.encoding.has("visit")

    def on_device(operands: Operands) -> Result:
        if head_axes:
            operands = operands._replace(first_head=jax.lax.axis_index(head_axes) * operands.q.shape[2])
        if token_axes is None:
            out, lse = kernel(options, operands)
        elif gathers_keys:
            shift = operands.shift + jax.lax.axis_index(token_axes) * operands.q.shape[1]
            out, lse = kernel(dataclasses.replace(options, shift=None), operands._replace(shift=shift))
        else:
            out, lse = ring.attend(kernel, token_axes, options, operands)
        return out, lse if options.return_lse else None

    key_axes = None if gathers_keys else token_axes
    q, rows = _specs((operands.q, operands.rows), batch_axes, token_axes, head_axes)
    k, v, cols = _specs((operands.k, operands.v, operands.cols), batch_axes, key_axes, head_axes)
    dense = _specs(operands.dense, batch_axes, head_axes, token_axes)
    specs = _specs(operands)._replace(q=q, k=k, v=v, rows=rows, cols=cols, shift=P(batch_axes), dense=dense)
    if mesh.explicit_axes:
        operands = jax.sharding.reshard(operands, specs)
    out_specs = P(batch_axes, token_axes, head_axes)
    on_all_devices = jax.shard_map(on_device, in_specs=(specs,), out_specs=out_specs, check_vma=False)
    return jax.tree.map(lambda x: x[:, :length], jax.jit(on_all_devices)(operands))


def _mesh_axes(mesh: Any, q: jax.Array) -> list[Axes]:
    """The axes to split examples, tokens and heads over: by q's type if they are Explicit, else by name."""
    spec: tuple = BATCH, CONTEXT, TENSOR
    if mesh.explicit_axes:
        spec = (*jax.typeof(q).sharding.spec, None, None, None)[:3]
    groups = [(axes,) if isinstance(axes, str) else axes or () for axes in spec]
    usable = [axis for axis in mesh.explicit_axes or mesh.auto_axes if mesh.shape[axis] > 1]
    return [tuple(axis for axis in axes if axis in usable) or None for axes in groups]


def _specs(arrays: Any, *leading: Axes) -> Any:
    """For each array, the spec that splits its leading dimensions so. A dimension of size 1 is shared."""

    def spec(x: jax.Array) -> P:
        return P(*(axes if size > 1 else None for axes, size in zip(leading, x.shape, strict=False)))

    return jax.tree.map(spec, arrays)
