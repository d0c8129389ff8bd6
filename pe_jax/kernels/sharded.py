"""Spreads an attention call over the caller's mesh.

Kernels do not shard themselves, and left to the compiler their inputs would be gathered on every device.
"""

import dataclasses
import functools
from typing import Any

import jax
from jax.sharding import PartitionSpec as P

from pe_jax.errors import UserError
from pe_jax.kernels import compat, dispatch, forward_mode, hooks, partitioned, shards
from pe_jax.kernels.call import Operands, Options, Result
from pe_jax.kernels.meshes import BATCH as BATCH
from pe_jax.kernels.meshes import CONTEXT as CONTEXT
from pe_jax.kernels.meshes import DATA as DATA
from pe_jax.kernels.meshes import FSDP as FSDP
from pe_jax.kernels.meshes import TENSOR as TENSOR
from pe_jax.kernels.meshes import Split

_BY_NAME = {DATA: "batch", FSDP: "batch", CONTEXT: "queries", TENSOR: "heads"}


def attend(implementation: str | None, options: Options, operands: Operands) -> Result:
    """Runs the implementation on each device's share of the call."""
    split, options = options.split, dataclasses.replace(options, split=None)
    kernel = functools.partial(dispatch.attend, implementation)
    if implementation != "reference" and compat.is_tracing():
        operands = forward_mode.refused(operands)
    if split is None or (split.unknown and implementation == "reference"):  # which the compiler can split
        return kernel(options, operands)
    active = jax.sharding.get_abstract_mesh()  # in which Explicit axes have become Auto ones
    split = split._replace(mesh=split.mesh if active.empty else active)
    if split.unknown and partitioned.is_available(split.mesh, operands):
        return partitioned.attend(kernel, split.mesh, options, operands)
    if split.unknown:
        split = _assumed(split, operands)

    if not compat.is_tracing():
        return _eagerly(implementation, split, options, operands)
    # A new function is traced each time, so that `dispatch` records its choice.
    return jax.jit(functools.partial(_on_all_devices, implementation, split, options))(operands)


def _on_all_devices(implementation: str | None, split: Split, options: Options, operands: Operands) -> Result:
    length = operands.q.shape[1]
    with jax.sharding.use_abstract_mesh(split.mesh):
        if split.queries and length == operands.k.shape[1]:
            chunks = 2 * split.shards(split.queries)
            operands = hooks.pad(operands, chunks, chunks)
        split = shards.fitted(split, options, operands)
        kernel = functools.partial(dispatch.attend, implementation)
        result = jax.shard_map(
            functools.partial(shards.attend, kernel, split, options, operands),
            in_specs=(shards.specs(split, operands, shards.dimensions(operands)),),
            out_specs=shards.specs(split, operands.q, shards.BY_QUERY),
            check_vma=False,
        )(operands)
        return jax.tree.map(lambda x: x[:, :length], result)


_eagerly = jax.jit(_on_all_devices, static_argnums=(0, 1, 2))


def _assumed(split: Split, operands: Operands) -> Split:
    """The usual split, where the compiler cannot be asked: the last axis takes heads, and the others examples."""
    sizes = {"batch": operands.q.shape[0], "heads": operands.q.shape[2]}
    advice = "pass q_sharding, such as jax.P('data', None, 'model'), and give any jax.vmap its spmd_axis_name"

    def dimension_for(axis: str) -> str:
        if axis in _BY_NAME:
            return _BY_NAME[axis]
        is_innermost = axis == split.mesh.axis_names[-1] and len(split.mesh.axis_names) > 1
        for name in ("heads", "batch") if is_innermost else ("batch", "heads"):
            if sizes[name] % split.shards((*getattr(split, name), axis)) == 0:
                return name
        raise UserError(
            f"attention cannot see how the Auto axis {axis!r} splits q {operands.q.shape}: {advice}"
        )

    for axis in split.unknown:
        name = dimension_for(axis)
        extended: dict[str, Any] = {name: (*getattr(split, name), axis)}
        split = split._replace(**extended)
    spec = P(split.batch or None, split.queries or None, split.heads or None)
    dispatch.warn_once(
        f"Attention cannot see how Auto axes split q here, and assumes {spec}. "
        f"If that is wrong, the result is right but arrays move between devices: {advice}."
    )
    return split._replace(keys=split.keys or split.queries, unknown=())
