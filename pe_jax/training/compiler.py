"""The options that the training step is compiled with. A flag that the user sets wins over each."""

import functools
import logging
import os
import re
from collections.abc import Mapping

import jax
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from pe_jax.kernels import chips

log = logging.getLogger(__name__)

Options = Mapping[str, bool | int | str]

_BUCKET = 32 * 2**20  # bytes

GPU: Options = {
    # That fusion runs our forward kernel once for each of its two results.
    "xla_gpu_enable_dynamic_slice_fusion": False,
    # cuBLAS adds to the residual stream as it multiplies. Merging its products would first copy their operands.
    "xla_gpu_enable_triton_gemm": False,
    "xla_gpu_dot_merger_threshold_mb": 0,
    # Collectives run beside products. Left alone, XLA joins them into one, which starts after the last product.
    "xla_gpu_enable_latency_hiding_scheduler": True,
    "xla_gpu_all_gather_combine_threshold_bytes": _BUCKET,
    "xla_gpu_all_reduce_combine_threshold_bytes": _BUCKET,
    "xla_gpu_reduce_scatter_combine_threshold_bytes": _BUCKET // 32,  # of what one card keeps
}

# The flags that MaxText documents for overlapping all-gathers, and the sums of data parallelism, with products.
TPU: Options = {
    "xla_enable_async_all_gather": "true",
    "xla_tpu_overlap_compute_collective_tc": "true",
    "xla_tpu_enable_data_parallel_all_reduce_opt": "true",
    "xla_tpu_data_parallel_opt_different_sized_ops": "true",
}
# It also fuses all-gathers into products, but notes that a v5p's compiler rejects this.
_FUSED_GATHERS: Options = {
    "xla_tpu_enable_async_collective_fusion": "true",
    "xla_tpu_enable_async_collective_fusion_fuse_all_gather": "true",
    "xla_tpu_enable_async_collective_fusion_multiple_steps": "true",
}


def wanted(chip: chips.Chip) -> Options:
    """The options for this chip, less those that `XLA_FLAGS` or `LIBTPU_INIT_ARGS` sets."""
    options = {"gpu": GPU, "tpu": TPU}.get(chip.platform, {})
    if chip.name in ("v5e", "v6e"):
        options = {**options, **_FUSED_GATHERS}
    flags = " ".join(os.environ.get(variable, "") for variable in ("XLA_FLAGS", "LIBTPU_INIT_ARGS"))
    given = re.findall(r"--(?:no)?(\w+)", flags)
    return {name: value for name, value in options.items() if name not in given}


def options(mesh: Mesh) -> Options:
    """The options for the mesh's chips. libtpu changes apart from jax, so a TPU's compiler is asked first."""
    with jax.set_mesh(mesh):
        chip = chips.current()
        chosen = wanted(chip)
        return chosen if chip.platform != "tpu" or _accepts(mesh, tuple(chosen.items())) else {}


@functools.cache
def _accepts(mesh: Mesh, options: tuple) -> bool:
    scalar = jax.ShapeDtypeStruct((), "float32", sharding=NamedSharding(mesh, P()))
    try:
        jax.jit(lambda x: x).lower(scalar).compile(dict(options))
    except jax.errors.JaxRuntimeError as error:
        log.warning("Compiling without the options that overlap collectives, which libtpu refuses: %s", error)
        return False
    return True
