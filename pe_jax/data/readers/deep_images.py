"""Scales images of more than 8 bits a value to bytes.

Such files seldom fill their range: a 12-bit camera uses a sixteenth of it. So the scale is found from the values. It is
one scale for a whole set, since an image's brightness may be what tells its class.
"""

import threading
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from etils import epath

from pe_jax.errors import require

Range = tuple[int, int]  # the values that become black and white

SIXTEEN_BITS = 0, 2**16 - 1

_STRAY = 0.001  # the share of an image's pixels, at each end, that may be dead or hot
_DETAILED, _FLAT = 64, 2  # counts of grey levels
_NARROWEST_COLOUR = 32  # of 256


def is_grey(image: Any) -> bool:
    """Whether a Pillow image has 16 or 32 bits of grey, which its `convert` would clip and not scale."""
    return image.mode.startswith("I")


def is_colour(image: Any) -> bool:
    """Whether an image that is not yet decoded has 16 bits a channel. Pillow keeps only the upper 8."""
    return not is_grey(image) and any(
        ";16" in str(tile[3]) and "BGR" not in str(tile[3]) for tile in image.tile
    )


def range_of(images: Iterable[np.ndarray]) -> Range | None:
    """The range of the values of these images, if there are any."""
    ends = [np.quantile(values, [_STRAY, 1 - _STRAY], method="nearest") for values in images]
    return (int(np.min(ends)), int(np.max(ends))) if ends else None


def shared(find: Callable[[], Range | None]) -> Callable[[], Range | None]:
    """`find`, but called once, by the first thread that needs it."""
    lock, ranges = threading.Lock(), list[Range | None]()

    def cached() -> Range | None:
        with lock:
            if not ranges:
                ranges.append(find())
            return ranges[0]

    return cached


def to_bytes(values: np.ndarray, black: int, white: int) -> np.ndarray:
    """The range is stretched over the 256 levels, unless it fits among them as it is."""
    if black >= 0 and white < 256:
        black, white = 0, 255
    return ((values.astype(np.int64).clip(black, white) - black) * 256 // (white - black + 1)).astype(
        np.uint8
    )


def require_detail(path: epath.Path, values: np.ndarray, scaled: np.ndarray, value_range: Range) -> None:
    is_flat = np.ptp(scaled) < _FLAT and len(np.unique(values)) >= _DETAILED
    require(
        not is_flat,
        f"{path} has values from {values.min()} to {values.max()}, and would be blank on the scale of the training "
        f"images, {value_range[0]} to {value_range[1]}. Save the images on one scale, or with 8 bits",
    )


def require_wide_colour(path: epath.Path, upper_bytes: np.ndarray) -> None:
    require(
        upper_bytes[..., :3].max() >= _NARROWEST_COLOUR,
        f"{path} has 16 bits a colour, of which only the upper 8 can be read, and those are nearly black. "
        "Save it with 8 bits",
    )
