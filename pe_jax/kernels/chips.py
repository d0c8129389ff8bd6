"""The chip that the code being traced will run on, which need not be one that this machine has."""

from typing import NamedTuple

import jax


class Chip(NamedTuple):
    platform: str  # "cpu", "tpu" or "gpu"
    kind: str  # such as "TPU v5 lite" or "NVIDIA H100 80GB HBM3"


def current() -> Chip:
    """The active mesh's chip, or without a mesh, the default device's."""
    device = jax.sharding.get_abstract_mesh().abstract_device or jax.config.values["jax_default_device"]
    if device is None or isinstance(device, str):
        device = jax.devices(device)[0]
    return Chip({"cuda": "gpu", "rocm": "gpu"}.get(device.platform, device.platform), device.device_kind)
