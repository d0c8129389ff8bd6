"""Which NVIDIA card the code being traced will run on, and H100s to compile for where there is none."""

from typing import Any, NamedTuple

import jax

from pe_jax.errors import UserError
from pe_jax.kernels import chips

AMPERE, HOPPER = (8, 0), (9, 0)

H100 = "NVIDIA H100 80GB HBM3"
H100_MEMORY = 84_978_434_048
SHARED_MEMORY = 232_448  # the most that one thread block can have on Hopper, in bytes

_H100_TARGET = f"""
platform_name: "CUDA"
device_description_str: "{H100}"
dnn_version_info {{ major: 9 minor: 10 }}
gpu_device_info {{
  cuda_compute_capability {{ major: 9 }}
  core_count: 132
  fpus_per_core: 128
  clock_rate_ghz: 1.98
  device_memory_size: {H100_MEMORY}
  memory_bandwidth: 3352320000000
  l2_cache_size: 52428800
  shared_memory_per_core: 233472
  shared_memory_per_block: 49152
  shared_memory_per_block_optin: {SHARED_MEMORY}
  registers_per_core_limit: 65536
  registers_per_block_limit: 65536
  threads_per_warp: 32
  threads_per_block_limit: 1024
  threads_per_core_limit: 2048
  block_dim_limit_x: 2147483647
  block_dim_limit_y: 65535
  block_dim_limit_z: 65535
}}
"""


class Card(NamedTuple):
    kind: str
    capability: tuple[int, ...]  # NVIDIA's compute capability, as (major, minor)
    present: bool  # False for a card that is only compiled for


def current() -> Card | None:
    """The card that `chips.current` names, or None if that is not an NVIDIA GPU."""
    chip = chips.current()
    if chip.platform != "gpu":
        return None
    for device in _installed():
        if device.device_kind == chip.kind:
            return Card(chip.kind, tuple(map(int, device.compute_capability.split("."))), present=True)
    return Card(H100, HOPPER, present=False) if chip.kind == H100 else None


def h100s(count: int = 1) -> list[Any]:
    """`count` H100s in one host, for a mesh that programs can be compiled for but not run on.

    Compiling needs jax's CUDA plug-in and `ptxas`, but no card and no driver.
    """
    from jax.experimental import topologies

    jax.devices()  # loads the plug-ins
    try:
        host = topologies.get_topology_desc(
            "h100", "cuda", target_config=_H100_TARGET, topology=f"1x1x{count}"
        )
    except (NotImplementedError, RuntimeError) as error:
        raise UserError(
            "compiling for an H100 needs jax's CUDA plug-in: pip install 'jax[cuda13-local]', "
            "and set JAX_PLATFORMS=cpu on a machine without a card"
        ) from error
    return list(host.devices)


def _installed() -> list[Any]:
    try:
        return jax.local_devices(backend="cuda")
    except RuntimeError:
        return []
