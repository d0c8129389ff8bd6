"""What differs between the supported versions of jax, and every name of jax's that the kernels need but is private."""

import importlib
from collections.abc import Callable
from typing import Any

import jax
from jax._src import config, core
from jaxtyping import Array

# Before 0.12, Mosaic GPU's interpreter has no wgmma with an operand in registers.
INTERPRETS_ALL_OF_WGMMA = jax.__version_info__ >= (0, 12)
# jax 0.10.2 gives cuDNN the offsets of packed keys as if they had as many heads as the queries.
PACKS_GROUPED_HEADS = jax.__version_info__ >= (0, 11, 2)


def is_tracing() -> bool:
    """Whether any transformation, such as `jax.jit` or `jax.grad`, is at work."""
    return not core.trace_state_clean()


def vmapped_axes() -> frozenset[Any]:
    """The mesh's axes that split a dimension which an enclosing `jax.vmap` maps over."""
    axes = core.get_axis_env()
    return axes.explicit_mesh_axis_names | axes.spmd_axis_names


def without_checking_vma() -> Any:
    """A context in which code is traced as in `jax.shard_map(..., check_vma=False)`."""
    return config._check_vma(False)


def mosaic_gpu() -> Any:
    """Pallas's Mosaic GPU module. It is untyped, as its signatures differ in a jax too old for the kernels."""
    return importlib.import_module("jax.experimental.pallas.mosaic_gpu")


def cudnn() -> Any:
    """cuDNN's attention, with the arguments for packed documents that `jax.nn.dot_product_attention` lacks."""
    return importlib.import_module("jax._src.cudnn.fused_attention_stablehlo")


def cuda_runtime_version() -> int | None:
    """The CUDA runtime that jax has loaded, such as 12091 for 12.9.1. None if there is no telling."""
    try:
        from jax._src.lib import cuda_versions

        return cuda_versions.cuda_runtime_get_version() if cuda_versions else None
    except (ImportError, RuntimeError):
        return None


def tell_mosaic_the_capability(capability: Callable[[], tuple[int, ...] | None]) -> None:
    """Mosaic GPU lowers for the installed card, or else for Hopper. From now on it asks `capability` first."""
    utils: Any = importlib.import_module("jax.experimental.mosaic.gpu.utils")
    if inferred := getattr(utils, "_infer_arch", None):
        utils._infer_arch = lambda: capability() or inferred()


def store(ref: Any, value: Array) -> None:
    """Writes registers straight to global memory, in a Mosaic GPU kernel."""
    if jax.__version_info__ >= (0, 12):
        mosaic_gpu().store(ref, value.astype(ref.dtype), optimized=False)
    else:
        ref[...] = value.astype(ref.dtype)


def as_left_operand(tile: Array) -> Array:
    """A 16-bit product, as the left operand of the next `mma`.

    Mosaic GPU has no cast between the two layouts. But they put each element in the same register of the same
    thread, so a new label is enough.
    """
    plgpu = mosaic_gpu()
    layout = plgpu.Layout.MMA_LHS(tile.dtype)

    def relabel(_: Any, array: Any) -> Any:
        wanted = layout.to_mgpu()
        registers = array.registers.reshape(wanted.registers_shape(array.shape))
        return type(array)(_registers=registers, _layout=wanted, _is_signed=None)

    result = plgpu.ShapeDtypeStruct(tile.shape, tile.dtype, layout)
    return plgpu.inline_mgpu(arg_types=(plgpu.Layout.WGMMA,), return_type=result)(relabel)(tile)
