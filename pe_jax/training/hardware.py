"""What a chip can do, by its maker's figures."""

from typing import NamedTuple


class Specification(NamedTuple):
    flops: float  # dense bfloat16, a second
    memory: int  # bytes


_GIB = 2**30

# By the start of `device.device_kind`. The first match counts.
_CHIPS = {
    "TPU v4": Specification(275e12, 32 * _GIB),
    "TPU v5 lite": Specification(197e12, 16 * _GIB),
    "TPU v5": Specification(459e12, 95 * _GIB),
    "TPU v6 lite": Specification(918e12, 32 * _GIB),
    "NVIDIA A100-SXM4-80GB": Specification(312e12, 80 * _GIB),
    "NVIDIA A100": Specification(312e12, 40 * _GIB),
    "NVIDIA H100 80GB": Specification(989e12, 80 * _GIB),
    "NVIDIA H200": Specification(989e12, 141 * 10**9),
}


def specification(kind: str) -> Specification | None:
    return next((found for name, found in _CHIPS.items() if kind.startswith(name)), None)
