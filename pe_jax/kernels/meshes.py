"""Finds the caller's mesh, and which of its axes split an attention call."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar, cast

import jax
from jax.sharding import AbstractMesh, AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from jaxtyping import PyTree

from pe_jax.errors import require
from pe_jax.kernels import compat

DATA, FSDP, CONTEXT, TENSOR = "data", "fsdp", "context", "tensor"
BATCH = (DATA, FSDP)

Axes = tuple[str, ...]  # of the mesh, that split one dimension of an array
Function = TypeVar("Function", bound=Callable[..., Any])


class Split(NamedTuple):
    """The axes of a mesh that split each dimension of a call.

    Attributes:
        unknown: The Auto axes whose use only the compiler knows.
    """

    mesh: AbstractMesh
    batch: Axes = ()
    queries: Axes = ()
    keys: Axes = ()
    heads: Axes = ()
    unknown: Axes = ()

    @property
    def used(self) -> Axes:
        return tuple(dict.fromkeys(self.batch + self.queries + self.keys + self.heads))

    def shards(self, axes: Axes) -> int:
        return math.prod(self.mesh.shape[axis] for axis in axes)

    def dividing(self, axes: Axes, size: int) -> Axes:
        """As many of the leading axes as split this size evenly."""
        while size % self.shards(axes) != 0:
            axes = axes[:-1]
        return axes


def mesh_of(*arrays: PyTree) -> AbstractMesh:
    """The active mesh, or else the one that the arrays lie on. It is empty if there is neither."""
    meshes = [jax.sharding.get_abstract_mesh()]
    meshes += [jax.typeof(x).sharding.mesh for x in jax.tree.leaves(arrays) if isinstance(x, jax.Array)]
    return next((mesh for mesh in meshes if not mesh.empty), meshes[0])


def split_of(q: Any, k: Any, q_sharding: P | NamedSharding | Split | None) -> Split | None:
    """How a call on these queries and keys is split. None if there is nothing to split it over."""
    if isinstance(q_sharding, Split):
        return q_sharding
    mesh = mesh_of(q, k)
    if isinstance(q_sharding, NamedSharding):
        mesh, q_sharding = q_sharding.mesh.abstract_mesh if mesh.empty else mesh, q_sharding.spec
    if q_sharding is not None:
        _check_spec(q_sharding, mesh)
    if mesh.size <= 1 or mesh.are_all_axes_manual:
        return None

    if q_sharding is not None:
        return from_specs(mesh, q_sharding, q_sharding)
    if set(mesh.auto_axes) == {*BATCH, CONTEXT, TENSOR}:  # the trainer's mesh
        return from_specs(mesh, P(BATCH, CONTEXT, TENSOR), P(BATCH, CONTEXT, TENSOR))
    if compat.is_tracing():
        return from_types(mesh, typed_spec(q), typed_spec(k))
    q_spec, k_spec = (getattr(getattr(x, "sharding", None), "spec", P()) for x in (q, k))
    return from_specs(mesh, q_spec, k_spec)


def from_types(mesh: AbstractMesh, q_spec: P, k_spec: P) -> Split:
    """The split of arrays whose types have these specs. A type says nothing of Auto axes."""
    unknown = tuple(axis for axis in mesh.auto_axes if axis in _usable(mesh))
    return from_specs(mesh, q_spec, k_spec)._replace(unknown=unknown)


def from_specs(mesh: AbstractMesh, q_spec: P, k_spec: P) -> Split:
    """The split that follows q, and that follows k over the axes that q leaves."""
    batch, queries, heads = _leading_axes(mesh, q_spec)
    kv_batch, keys, kv_heads = _leading_axes(mesh, k_spec)
    of_q = batch + queries + heads
    batch += tuple(axis for axis in kv_batch if axis not in of_q)
    heads += tuple(axis for axis in kv_heads if axis not in of_q)
    keys = tuple(axis for axis in keys if axis not in batch + heads)
    return Split(mesh, batch, queries, keys, heads)


def typed_spec(x: Any) -> P:
    """The Explicit axes of each dimension of an array."""
    return jax.typeof(x).sharding.spec if isinstance(x, jax.Array) else P()


def on_any_mesh(attention: Function) -> Function:
    """Has a function of q, k and v run on Auto axes, with their split as its `q_sharding`. Results are typed as q."""

    @functools.wraps(attention)
    def wrapped(q: Any, k: Any, v: Any, **options: Any) -> Any:
        split = split_of(q, k, options.pop("q_sharding", None))

        def call(vectors: tuple, options: dict[str, Any]) -> Any:
            return attention(*vectors, **options, q_sharding=split)

        return with_auto_axes(call, mesh_of(q, k, v), P(*typed_spec(q)[:3]), (q, k, v), options)

    return cast(Function, wrapped)


def with_auto_axes(
    function: Callable[..., PyTree], mesh: AbstractMesh, out_specs: PyTree, *arguments: Any
) -> Any:
    """`function(*arguments)`, with the mesh's Explicit axes turned into Auto ones meanwhile.

    Hooks are plain `jax.numpy`, and JAX refuses many operations on arrays whose types are sharded. `out_specs`
    types the results again. What is not a JAX array reaches the function as it is.
    """
    axes = tuple(axis for axis in mesh.explicit_axes if axis not in compat.vmapped_axes())
    if not axes:
        return function(*arguments)
    leaves, structure = jax.tree.flatten(arguments)
    arrays = {place: x for place, x in enumerate(leaves) if isinstance(x, jax.Array)}

    @functools.partial(jax.sharding.auto_axes, axes=axes, out_sharding=out_specs)
    def on_auto_axes(arrays: dict[int, jax.Array]) -> PyTree:
        return function(*jax.tree.unflatten(structure, [arrays.get(n, x) for n, x in enumerate(leaves)]))

    if jax.sharding.get_abstract_mesh().empty:  # only a traced function can enter a mesh without its devices
        return jax.jit(functools.partial(_within, mesh, on_auto_axes))(arrays)
    return on_auto_axes(arrays)


def as_manual(mesh: AbstractMesh) -> AbstractMesh:
    return mesh.update_axis_types(dict.fromkeys(mesh.axis_names, AxisType.Manual))


def _within(mesh: AbstractMesh, function: Callable[..., PyTree], *arguments: Any) -> PyTree:
    with jax.sharding.use_abstract_mesh(mesh):
        return function(*arguments)


def _usable(mesh: AbstractMesh) -> set[str]:
    """The axes that split anything, and that neither a `jax.shard_map` nor a `jax.vmap` has taken."""
    taken = {*mesh.manual_axes, *compat.vmapped_axes()}
    return {axis for axis, size in mesh.shape.items() if size > 1} - taken


def _named_axes(spec: P) -> list[Axes]:
    return [axes if isinstance(axes, tuple) else (axes,) if axes else () for axes in spec]


def _leading_axes(mesh: AbstractMesh, spec: P) -> list[Axes]:
    """Those of the examples, the tokens and the heads."""
    usable = _usable(mesh)
    return [tuple(axis for axis in axes if axis in usable) for axes in (*_named_axes(spec), (), (), ())[:3]]


def _check_spec(spec: Any, mesh: AbstractMesh) -> None:
    require(isinstance(spec, P), f"q_sharding must be a PartitionSpec or a NamedSharding, not {spec!r}")
    names = [axis for axes in _named_axes(spec) for axis in axes]
    require(
        not any(_named_axes(spec)[3:]) and len(set(names)) == len(names),
        f"q_sharding splits [batch, length, heads], each over axes of its own, and never a head's width; got {spec}",
    )
    available = [axis for axis in mesh.axis_names if axis not in mesh.manual_axes]
    require(
        set(names) <= set(available),
        f"q_sharding is {spec}, and the axes that can split the call here are {available}: "
        "use jax.set_mesh, or pass a NamedSharding",
    )
