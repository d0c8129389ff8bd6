"""The chips that pe_jax knows, and the one that the code being traced will run on."""

import functools
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike


class Chip(NamedTuple):
    platform: str  # "cpu", "tpu" or "gpu"
    kind: str  # such as "TPU v5 lite" or "NVIDIA H100 80GB HBM3"

    @property
    def name(self) -> str:
        """Its name in `CHIPS`, or else its kind."""
        return known.name if (known := specification(self.kind)) else self.kind


class Specification(NamedTuple):
    """What one JAX device can do, by its maker's figures."""

    name: str  # as `plan --topology` takes it
    kinds: tuple[str, ...]  # each `device_kind` that it goes by
    flops: float  # dense bfloat16, a second
    memory: int  # bytes
    bandwidth: float  # of that memory, in bytes a second
    links: float  # what it can send to other chips over all its fastest links, in bytes a second
    capability: tuple[int, ...] = ()  # NVIDIA's compute capability


_GIB, _GB = 2**30, 10**9

CHIPS = (
    Specification("v4", ("TPU v4",), 275e12, 32 * _GIB, 1230e9, 300e9),
    Specification("v5e", ("TPU v5 lite", "TPU v5e"), 197e12, 16 * _GIB, 820e9, 200e9),
    Specification("v5p", ("TPU v5", "TPU v5p"), 459e12, 95 * _GIB, 2765e9, 600e9),
    Specification("v6e", ("TPU v6 lite", "TPU v6e"), 918e12, 32 * _GIB, 1640e9, 448e9),
    Specification("tpu7x", ("TPU7x",), 2307e12 / 2, 96 * _GIB, 3700e9, 300e9),  # a chip is two devices
    Specification(
        "a100", ("NVIDIA A100-SXM4-80GB", "NVIDIA A100 80GB PCIe"), 312e12, 80 * _GB, 2039e9, 300e9, (8, 0)
    ),
    Specification(
        "a100-40gb",
        ("NVIDIA A100-SXM4-40GB", "NVIDIA A100-PCIE-40GB"),
        312e12,
        40 * _GB,
        1555e9,
        300e9,
        (8, 0),
    ),
    Specification("a10", ("NVIDIA A10",), 125e12, 24 * _GB, 600e9, 32e9, (8, 6)),
    Specification("l4", ("NVIDIA L4",), 121e12, 24 * _GB, 300e9, 32e9, (8, 9)),
    Specification("l40s", ("NVIDIA L40S",), 362e12, 48 * _GB, 864e9, 32e9, (8, 9)),
    Specification("h100", ("NVIDIA H100 80GB HBM3",), 989e12, 80 * _GB, 3350e9, 450e9, (9, 0)),
    Specification("h100-pcie", ("NVIDIA H100 PCIe",), 756e12, 80 * _GB, 2000e9, 300e9, (9, 0)),
    Specification("h100-nvl", ("NVIDIA H100 NVL",), 835e12, 94 * _GB, 3900e9, 300e9, (9, 0)),
    Specification("h200", ("NVIDIA H200",), 989e12, 141 * _GB, 4800e9, 450e9, (9, 0)),
    Specification("h200-nvl", ("NVIDIA H200 NVL",), 835e12, 141 * _GB, 4800e9, 450e9, (9, 0)),
    Specification(
        "gh200", ("NVIDIA GH200 480GB", "NVIDIA GH200 120GB"), 989e12, 96 * _GB, 4000e9, 450e9, (9, 0)
    ),
    Specification("gh200-144gb", ("NVIDIA GH200 144G HBM3e",), 989e12, 144 * _GB, 4900e9, 450e9, (9, 0)),
    Specification("b200", ("NVIDIA B200",), 2250e12, 180 * _GB, 8000e9, 900e9, (10, 0)),
    Specification("rtx5090", ("NVIDIA GeForce RTX 5090",), 209.5e12, 32 * _GB, 1792e9, 64e9, (12, 0)),
)
CARDS = {chip.name: chip for chip in CHIPS if chip.capability}


def specification(kind: str) -> Specification | None:
    """The chip of exactly this `device_kind`: one whose name only starts the same may be far slower."""
    return next((chip for chip in CHIPS if kind in chip.kinds), None)


def current() -> Chip:
    """The active mesh's chip, which this machine need not have. Without a mesh, the default device's."""
    device = jax.sharding.get_abstract_mesh().abstract_device or jax.config.values["jax_default_device"]
    if device is None or isinstance(device, str):
        device = jax.devices(device)[0]
    return Chip({"cuda": "gpu", "rocm": "gpu"}.get(device.platform, device.platform), device.device_kind)


def multiplies_quickly(dtype: DTypeLike) -> bool:
    """Whether the current chip has instructions for products in this dtype. If not, float32 is faster."""
    if current().platform != "cpu" or jnp.dtype(dtype).itemsize >= 4:
        return True
    return dtype == jnp.bfloat16 and _cpu_has_bfloat16()


@functools.cache
def _cpu_has_bfloat16() -> bool:
    description = Path("/proc/cpuinfo")
    return description.exists() and "avx512_bf16" in description.read_text()
