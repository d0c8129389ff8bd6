"""Positional encodings, one to a file, and their names in configs. To add one, add a line to `builtin.py`."""

import re
from typing import Any

from pe_jax.encodings import builtin, logit_scales
from pe_jax.encodings.base import Encoding
from pe_jax.encodings.streams import Streams

_SHARING_A_FILE = {builtin.MixedRoPE: "mixed_rope", builtin.MRoPE: "mrope"}


def _table(files: str) -> dict[str, Any]:
    """The built-in classes whose module in this package matches a regular expression, by their names in configs."""
    table = {}
    for cls in vars(builtin).values():
        if isinstance(cls, type) and re.fullmatch(files, cls.__module__.removeprefix(f"{__name__}.")):
            file = cls.__module__.rpartition(".")[2]
            table[_SHARING_A_FILE.get(cls, file)] = cls
    return table


AXIAL_ENCODINGS: dict[str, type[Encoding]] = _table(r"axial_\w+")
EXTENSIONS = _table(r"extensions\.\w+")
ENCODINGS: dict[str, type[Encoding]] = _table(r"(?!axial_)\w+")
ENCODINGS |= {
    "scale": logit_scales.ConstantScale,
    "swan": logit_scales.SwanScale,
    "llama4": logit_scales.Llama4Scale,
    "drope": logit_scales.DroPEScale,
    "temperature": logit_scales.Temperature,
}

# These have a `stream_width`, so they work only inside the block of `models/streams.py`.
BLOCK_ENCODINGS: dict[str, type[Encoding]] = {"streams": Streams}
