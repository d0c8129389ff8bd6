"""Reads a public model's safetensors files a piece at a time, so that the host never holds a second copy."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from pe_jax.data import hub
from pe_jax.errors import UserError, optional, require
from pe_jax.models.hf.families.base import Place

WHOLE, INDEX = "model.safetensors", "model.safetensors.index.json"

_DTYPES = {"F32": "float32", "F16": "float16", "BF16": "bfloat16"}
_OLD_ENDINGS = {"gamma": "weight", "beta": "bias"}
_AT_ONCE = 2**18  # numbers


class _Stored(NamedTuple):
    path: Path
    dtype: str
    shape: tuple[int, ...]
    offset: int


class Tensors:
    """The tensors of `hf:NAME` or a folder, by their names. Some files have `prefix` before those, and some do not."""

    def __init__(self, model: str, prefix: str) -> None:
        self._model, self._prefix = model, prefix
        self._stored = {self.key(name): stored for path in _files(model) for name, stored in _header(path)}

    def __contains__(self, name: str) -> bool:
        return self.key(name) in self._stored

    def __iter__(self) -> Iterator[str]:
        return iter(self._stored)

    def key(self, name: str) -> str:
        """The one spelling of a name."""
        return re.sub(r"\w+$", lambda end: _OLD_ENDINGS.get(end[0], end[0]), name.removeprefix(self._prefix))

    def dtype(self, name: str) -> str:
        return _DTYPES[self._stored[self.key(name)].dtype]

    def check(self, place: Place) -> None:
        name = self.key(place.tensor)
        require(name in self._stored, f"{self._model} lacks the weight {name}")
        _, dtype, shape, _ = self._stored[name]
        require(dtype in _DTYPES, f"{self._model}: {name} is {dtype}, which is not supported")
        require(
            shape == place.shape,
            f"{self._model}: the weights for {name} are {shape}, but {hub.CONFIG} implies {place.shape}",
        )

    def pieces(self, place: Place) -> Iterator[tuple[slice, np.ndarray]]:
        """A place's rows, a few at a time and beside their numbers.

        The file is mapped anew for each piece, since a page that was read stays in memory as long as its map.
        """
        path, _, shape, offset = self._stored[self.key(place.tensor)]

        def mapped() -> np.ndarray:
            return place.view(np.memmap(path, jnp.dtype(self.dtype(place.tensor)), "r", offset, shape))

        step = max(_AT_ONCE // np.size(mapped()[0]), 1)
        for start in range(0, len(place.rows), step):
            rows = place.rows[start : start + step]
            yield slice(start, start + len(rows)), mapped()[rows]


def _files(model: str) -> list[Path]:
    if (whole := hub.find(model, WHOLE)) is not None:
        return [whole]
    if (index := hub.find(model, INDEX)) is None:
        raise UserError(f"{model} has no {WHOLE}; pickled weights, such as a .bin, are never opened")
    shards = hub.settings(index).get("weight_map")
    require(
        isinstance(shards, dict) and all(name == Path(str(name)).name for name in shards.values()),
        f"{index} needs a weight_map from each tensor to a file beside it",
    )
    return [hub.file(model, name) for name in sorted(set((shards or {}).values()))]


def _header(path: Path) -> Iterator[tuple[str, _Stored]]:
    """The library checks the file, but does not tell where a tensor starts."""
    safetensors = optional("safetensors", "hf")
    try:
        with safetensors.safe_open(path, framework="numpy") as checked:
            names = checked.keys()
    except safetensors.SafetensorError as error:
        raise UserError(f"{path} is damaged: {error}") from None
    with path.open("rb") as file:
        header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        start = file.tell()
    for name in names:
        entry = header[name]
        yield name, _Stored(path, entry["dtype"], tuple(entry["shape"]), start + entry["data_offsets"][0])
