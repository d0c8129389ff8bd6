"""The mesh, and the one table that says how every array is laid out on it."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any

import jax
from jax.experimental import mesh_utils
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from jaxtyping import Array, PyTree

from pe_jax.errors import require, require_choice, require_positive
from pe_jax.kernels.sharded import BATCH, CONTEXT, DATA, FSDP, TENSOR
from pe_jax.models.weights import is_matrix

# A rule covers an array's last axes. Whatever is not listed, such as a norm or an encoding's
# parameters, is replicated.
RULES = {
    # Weights, by the name of their module. The optimiser's moments follow them.
    "embed": P(TENSOR, FSDP),
    "unembed": P(TENSOR, FSDP),
    "query": P(FSDP, TENSOR),
    "key": P(FSDP, TENSOR),
    "value": P(FSDP, TENSOR),
    "out": P(TENSOR, FSDP),
    "gate": P(FSDP, TENSOR),
    "up": P(FSDP, TENSOR),
    "down": P(TENSOR, FSDP),
    "lora_a": P(FSDP, None),
    "lora_b": P(None, FSDP),
    # Activations, and the embedding table while it is in use.
    "tokens": P(BATCH, CONTEXT),
    "images": P(BATCH, None, None, None),
    "residual": P(BATCH, CONTEXT, None),
    "features": P(BATCH, CONTEXT, TENSOR),
    "whole_heads": P(
        BATCH, None, (TENSOR, CONTEXT), None
    ),  # for a recurrence, which needs all of a row's tokens
    "cache": P(BATCH, TENSOR, None, None),
    "logits": P(BATCH, CONTEXT, None, TENSOR),  # of a chunk of the loss
    "vocabulary": P(TENSOR, None),
    "columns": P(DATA, CONTEXT, FSDP),  # the embeddings' gradient, on its way to the table
    "layers": P((FSDP, TENSOR), None, None),  # a stack of matrices, each whole on one device
    "everywhere": P(),
}


@dataclasses.dataclass(frozen=True)
class MeshConfig:
    """The `mesh` section of a config: how many ways each kind of parallelism splits the work.

    One axis may be -1, to take the devices that the others leave. If none is, `data` does. Where those are more than
    the batch can spread over, the axis that `overflow` names takes the rest.
    """

    data: int = -1
    fsdp: int = 1
    context: int = 1
    tensor: int = 1
    overflow: str | None = None

    def __post_init__(self) -> None:
        fixed = [axis for axis, size in self.sizes.items() if size != -1]
        require_positive("mesh", self, *fixed)
        require(len({DATA, *fixed}) >= 3, "only one of mesh.fsdp, mesh.context and mesh.tensor can be -1")
        require_choice("mesh.overflow", self.overflow or TENSOR, (CONTEXT, TENSOR))

    @property
    def sizes(self) -> dict[str, int]:
        return {axis: getattr(self, axis) for axis in (DATA, FSDP, CONTEXT, TENSOR)}

    def resolved(self, devices: int, batch_size: int) -> dict[str, int]:
        """Each axis's size on this many devices. A `batch_size` of 0 spreads over any number."""
        free = [axis for axis, size in self.sizes.items() if size == -1]
        sizes = self.sizes | dict.fromkeys(free, 1)
        if not free:
            return sizes
        left = max(devices // math.prod(sizes.values()), 1)
        if self.overflow and free[-1] in BATCH:
            usable = math.gcd(left, batch_size // (sizes[DATA] * sizes[FSDP]))
            return sizes | {free[-1]: usable, self.overflow: sizes[self.overflow] * left // usable}
        return sizes | {free[-1]: left}


def make_mesh(config: MeshConfig, devices: Sequence[Any] | None = None, batch_size: int = 0) -> Mesh:
    """A mesh of Auto axes over `devices`, or over all of them. The axes that talk most are innermost.

    `batch_size` is the number of sequences that are computed at once, or 0 if that is not known.
    """
    devices = jax.devices() if devices is None else devices
    sizes = config.resolved(len(devices), batch_size)
    require(
        math.prod(sizes.values()) == len(devices),
        f"the mesh {describe(sizes)} needs {math.prod(sizes.values())} devices, and there are {len(devices)}",
    )
    shape, slices = tuple(sizes.values()), len({getattr(device, "slice_index", 0) for device in devices})
    if devices[0].platform == "tpu" and slices > 1:  # only data parallelism crosses the slower network
        require(shape[0] % slices == 0, f"mesh.data must be a multiple of the {slices} TPU slices")
        grid = mesh_utils.create_hybrid_device_mesh(
            (shape[0] // slices, *shape[1:]), (slices, 1, 1, 1), devices, allow_split_physical_axes=True
        )
    else:
        grid = mesh_utils.create_device_mesh(shape, devices, allow_split_physical_axes=True)
    mesh = Mesh(grid, tuple(sizes), axis_types=(AxisType.Auto,) * len(sizes))
    if devices[0].platform == "cpu" and mesh.is_multi_process:
        _open_links(mesh)
    return mesh


def describe(sizes: Any) -> str:
    """A mesh's shape, such as "fsdp 64 x tensor 4"."""
    return " x ".join(f"{axis} {size}" for axis, size in sizes.items() if size > 1) or "data 1"


def ways(*axes: str) -> int:
    """How many ways the active mesh splits an array over these axes."""
    shape = jax.sharding.get_abstract_mesh().shape
    return math.prod(shape.get(axis, 1) for axis in axes)


def rule_of(name: str) -> str:
    """The rule for the weight of this name."""
    module = name.split(".")[-2] if is_matrix(name) else None
    return module if module in RULES else "everywhere"


def constrain(x: Array, rule: str, *, gathered: str | None = None) -> Array:
    """Lays an array out by the named rule, if there is an active mesh. It is not split over the axis `gathered`."""
    mesh = jax.sharding.get_abstract_mesh()
    if mesh.size <= 1 or not set(mesh.auto_axes) >= {*BATCH, CONTEXT, TENSOR}:
        return x
    layout = P(*(None if axes == gathered else axes for axes in RULES[rule]))
    return jax.lax.with_sharding_constraint(x, _fit(layout, x.shape, mesh))


def placed(state: PyTree, mesh: Mesh) -> PyTree[jax.ShapeDtypeStruct]:
    """The shape and sharding of each array in a dict of weights, or in a tree of such dicts.

    What an optimiser keeps for a matrix's rows or columns alone, as Adafactor does, is small and is replicated.
    """

    def place(path: tuple, leaf: Any) -> jax.ShapeDtypeStruct:
        name = jax.tree_util.keystr(path, simple=True, separator=".")
        rule = RULES[rule_of(name)] if leaf.ndim > 1 else P()
        layout = NamedSharding(mesh, _fit(rule, leaf.shape, mesh))
        return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=layout)

    return jax.tree.map_with_path(place, state)


def of_batch(shape: tuple[int, ...], mesh: Mesh) -> NamedSharding:
    """The sharding of one array of a batch, whose leading axes are examples and then tokens."""
    return NamedSharding(mesh, _fit(P(*RULES["tokens"][: len(shape)]), shape[:2], mesh))


@functools.cache
def _open_links(mesh: Mesh) -> None:
    """Connects each group of CPU hosts now. In a group's first collective, Gloo waits only 30 s for the others."""
    axes = [axis for axis, size in mesh.shape.items() if size > 1]
    groups = [group for n in range(len(axes)) for group in itertools.combinations(axes, n + 1)]

    def sums() -> list[Array]:
        return [jax.lax.psum(jax.lax.axis_index(group), group) for group in groups]

    with jax.set_mesh(mesh):
        jax.block_until_ready(jax.jit(jax.shard_map(sums, in_specs=(), out_specs=P()))())


def _fit(rule: P, shape: tuple[int, ...], mesh: Any) -> P:
    """The rule for an array of this shape, less the splits that do not divide it."""

    def divides(axes: str | tuple[str, ...] | None, size: int) -> bool:
        names = (axes,) if isinstance(axes, str) else axes or ()
        return size % math.prod(mesh.shape[name] for name in names) == 0

    padded = (*[None] * (len(shape) - len(rule)), *rule)
    return P(*(axes if divides(axes, size) else None for axes, size in zip(padded, shape, strict=True)))
