"""Lets the compiler split an attention call as its operands are split, by `custom_partitioning`.

How Auto axes split an array is decided only while the program is compiled, so each device's share is traced then.
What a kernel keeps for its gradient has shapes that are not known before that. So the backward pass is given the
operands, and runs the forward kernel again.
"""

import functools
import hashlib
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.custom_batching import custom_vmap
from jax.experimental.custom_partitioning import ArrayMapping, SdyShardingRule, custom_partitioning
from jax.experimental.xla_metadata import set_xla_metadata
from jax.sharding import AbstractMesh, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from jaxtyping import Array, PyTree

from pe_jax.kernels import meshes, shards, trees
from pe_jax.kernels.call import Operands, Options, Result
from pe_jax.kernels.meshes import Axes, Split


class _Job(NamedTuple):
    kernel: shards.Kernel
    mesh: AbstractMesh
    options: Options
    mapped: int = 0  # the leading dimensions that `jax.vmap` has given every array


def is_available(mesh: AbstractMesh, operands: Operands) -> bool:
    """A TPU's compiler has no `custom_partitioning`. It also needs the mesh's devices, and known shapes."""
    device = jax.devices()[0]
    kind = mesh.abstract_device.device_kind if mesh.abstract_device else device.device_kind
    has_devices = kind == device.device_kind and mesh.size <= jax.device_count()
    return (
        device.platform != "tpu" and has_devices and not mesh.manual_axes and not trees.is_symbolic(operands)
    )


def attend(kernel: shards.Kernel, mesh: AbstractMesh, options: Options, operands: Operands) -> Result:
    """Runs `kernel` on each device's share, however the compiler lays the operands out."""
    return jax.jit(functools.partial(_attend, _Job(kernel, mesh, options)))(operands)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _attend(job: _Job, operands: Operands) -> Result:
    return _mappable(job, operands, None)


def _forward(job: _Job, operands: Operands) -> tuple[Result, Operands]:
    return _attend(job, operands), operands


def _backward(job: _Job, operands: Operands, cotangents: Result) -> tuple[Operands]:
    return (_mappable(job, operands, cotangents),)


_attend.defvjp(_forward, _backward)


def _mappable(job: _Job, operands: Operands, cotangents: Result | None) -> Any:
    """The result, or given its cotangents, the gradients. `custom_partitioning` has no rule for `jax.vmap`."""
    function = custom_vmap(functools.partial(_partitioned, job))

    @function.def_vmap
    def _(size: int, is_batched: list, *inputs: Any) -> tuple[Any, Any]:
        leaves = zip(jax.tree.leaves(inputs), jax.tree.leaves(is_batched), strict=True)
        explicit_axes = next(meshes.typed_spec(x)[0] for x, is_batched in leaves if is_batched)

        def batched(x: Array, is_batched: bool) -> Array:
            if is_batched:
                return x
            spec = P(explicit_axes, *meshes.typed_spec(x)) if explicit_axes else None
            return jnp.broadcast_to(x, (size, *x.shape), out_sharding=spec)

        outputs = _mappable(
            job._replace(mapped=job.mapped + 1), *jax.tree.map(batched, list(inputs), is_batched)
        )
        return outputs, jax.tree.map(lambda _: True, outputs)

    return function(operands, cotangents)


def _partitioned(job: _Job, operands: Operands, cotangents: Result | None) -> Any:
    one_call = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape[job.mapped :], x.dtype), operands)
    labels = shards.dimensions(one_call)
    result_labels = shards.BY_QUERY, shards.BY_QUERY if job.options.return_lse else None
    in_labels = labels, None if cotangents is None else result_labels
    out_labels = result_labels if cotangents is None else trees.floats(labels, like=operands)

    def on_device(split: Split) -> jax.stages.Wrapped:
        function = functools.partial(_on_device, job, split, one_call)
        for _ in range(job.mapped):
            function = jax.vmap(function)
        return jax.jit(function)

    def partition(mesh: Mesh, inputs: tuple, outputs: Any) -> tuple:
        q_axes, k_axes = _axes_of(inputs[0].q, mesh), _axes_of(inputs[0].k, mesh)
        mapped_axes = q_axes[: job.mapped]
        k_axes = [tuple(axis for axis in axes if axis not in sum(mapped_axes, ())) for axes in k_axes]
        split = meshes.from_specs(job.mesh, P(*q_axes[job.mapped :]), P(*k_axes[job.mapped :]))
        split = shards.fitted(split, job.options, one_call)

        def sharding(x: Any, names: P) -> NamedSharding:
            spec = shards.specs(split, jax.ShapeDtypeStruct(x.shape[job.mapped :], x.dtype), names)
            leading = (split.dividing(axes, size) for axes, size in zip(mapped_axes, x.shape, strict=False))
            return NamedSharding(mesh, P(*leading, *spec))

        def lowered(*inputs: Any) -> Any:
            with jax.sharding.use_abstract_mesh(meshes.as_manual(job.mesh)):
                return on_device(split)(*inputs)

        return (
            mesh,
            lowered,
            jax.tree.map(sharding, outputs, out_labels),
            jax.tree.map(sharding, inputs, in_labels),
        )

    inputs, on_one_device = (operands, cotangents), on_device(Split(job.mesh))
    traced = on_one_device.trace(*inputs)
    function = custom_partitioning(lambda operands, cotangents: on_one_device(operands, cotangents))
    rule = _rule(job.mapped, (inputs, traced.out_info), (in_labels, out_labels))
    function.def_partition(partition, decode_shardings=False, sharding_rule=rule)
    # The program would otherwise name the kernel only by an address, and JAX's cache could mistake it for another.
    with set_xla_metadata(attention=hashlib.sha256(f"{job.options}{traced.jaxpr}".encode()).hexdigest()):
        return function(*inputs)


def _on_device(
    job: _Job, split: Split, whole: Operands, operands: Operands, cotangents: Result | None
) -> Any:
    """Either pass, on one device. The backward one adds what `jax.shard_map`'s own gradient would."""
    attend = functools.partial(shards.attend, job.kernel, split, job.options, whole)
    if cotangents is None:
        return attend(operands)

    def copies(x: Any, names: P) -> Axes:
        """The axes over which devices hold the same part of an array."""
        spec = shards.specs(split, x, names)
        return tuple(axis for axis in split.used if axis not in jax.tree.leaves(list(spec)))

    _, pull_back = jax.vjp(lambda floats: attend(trees.with_floats(operands, floats)), trees.floats(operands))
    count = split.shards(copies(whole.q, shards.BY_QUERY))
    (gradients,) = pull_back(jax.tree.map(lambda x: x / count, cotangents))
    labels = trees.floats(shards.dimensions(whole), like=whole)
    return jax.tree.map(
        lambda d, x, names: lax.psum(d, copies(x, names)), gradients, trees.floats(whole), labels
    )


def _rule(mapped: int, arrays: PyTree, labels: PyTree) -> SdyShardingRule:
    """Ties together the dimensions that have one meaning and one size. The rest are never split."""
    whole: list[str] = []

    def mapping(x: Any, names: P) -> ArrayMapping:
        meanings = [*(f"mapped{n}" for n in range(mapped)), *names]
        factors = [f"{name}_{size}" for name, size in zip(meanings, x.shape, strict=False)]
        for _ in x.shape[len(factors) :]:
            whole.append(f"whole_{len(whole)}")
            factors.append(whole[-1])
        return ArrayMapping(*factors)

    inputs, outputs = (
        tuple(map(mapping, jax.tree.leaves(x), jax.tree.leaves(names)))
        for x, names in zip(arrays, labels, strict=True)
    )
    return SdyShardingRule(inputs, outputs, need_replication_factors=tuple(whole))


def _axes_of(x: jax.ShapeDtypeStruct, mesh: Mesh) -> list[Axes]:
    """The mesh's axes that split each dimension, outermost first.

    The compiler may spread one axis over two dimensions, which JAX cannot decode. It then counts for the first.
    """
    slices = x.sharding.devices_indices_map((mesh.size,) * x.ndim)
    starts = np.array([[part.start or 0 for part in slices[device]] for device in mesh.devices.flat])
    starts = starts.reshape(*mesh.devices.shape, x.ndim)
    strides: list[dict[str, int]] = [{} for _ in x.shape]
    for number, axis in enumerate(mesh.axis_names):
        steps = np.ptp(starts, axis=number).reshape(-1, x.ndim).max(axis=0)
        for dimension in np.flatnonzero(steps)[:1]:
            strides[dimension][axis] = steps[dimension]
    return [tuple(sorted(axes, key=axes.__getitem__, reverse=True)) for axes in strides]
