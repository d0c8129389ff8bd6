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
from pe_jax.models.hf.families.base import Family, Place

WHOLE, INDEX = "model.safetensors", "model.safetensors.index.json"

_DTYPES = {"F32": "float32", "F16": "float16", "BF16": "bfloat16"}
_OLD_ENDINGS = {"gamma": "weight", "beta": "bias"}
_AT_ONCE = 2**18  # numbers


class _Stored(NamedTuple):
    path: Path
    dtype: str
    shape: tuple[int, ...]
    offset: int
    held: np.ndarray | None = None  # a small tensor that was put together from others

    def mapped(self) -> np.ndarray:
        if self.held is not None:
            return self.held
        return np.memmap(self.path, jnp.dtype(_DTYPES[self.dtype]), "r", self.offset, self.shape)


class Tensors:
    """The tensors of `hf:NAME` or a folder, by their names. Some files have the family's prefix before those."""

    def __init__(self, model: str, family: Family) -> None:
        self._model, self._prefix, self._synonyms = model, family.prefix, family.synonyms
        self._stored = {self.key(name): stored for path in _files(model) for name, stored in _header(path)}
        for whole, parts in family.joined_tensors().items():
            self._cut(whole, parts)

    def __contains__(self, name: str) -> bool:
        return self.key(name) in self._stored

    def __iter__(self) -> Iterator[str]:
        return iter(self._stored)

    def key(self, name: str) -> str:
        """The one spelling of a name."""
        name = ".".join(self._synonyms.get(word, word) for word in name.split("."))
        return re.sub(r"\w+$", lambda end: _OLD_ENDINGS.get(end[0], end[0]), name.removeprefix(self._prefix))

    def dtype(self, name: str) -> str:
        return _DTYPES[self._stored[self.key(name)].dtype]

    def check(self, place: Place) -> None:
        name = self.key(place.tensor)
        require(name in self._stored, f"{self._model} lacks the weight {name}")
        dtype, shape = self._stored[name].dtype, self._stored[name].shape
        require(dtype in _DTYPES, f"{self._model}: {name} is {dtype}, which is not supported")
        require(
            shape == place.shape,
            f"{self._model}: the weights for {name} are {shape}, but {hub.CONFIG} implies {place.shape}",
        )

    def pieces(self, place: Place) -> Iterator[tuple[slice, np.ndarray]]:
        """A place's rows, a few at a time and beside their numbers.

        The file is mapped anew for each piece, since a page that was read stays in memory as long as its map.
        """
        stored = self._stored[self.key(place.tensor)]

        def mapped() -> np.ndarray:
            return place.view(stored.mapped())

        step = max(_AT_ONCE // np.size(mapped()[0]), 1)
        for start in range(0, len(place.rows), step):
            rows = place.rows[start : start + step]
            yield slice(start, start + len(rows)), mapped()[rows]

    def _cut(self, whole: str, parts: dict[str, int]) -> None:
        """Gives each part its own number of rows. What cannot be cut so is left for `check` to name."""
        names = [self.key(name) for name in ([whole] if whole in self else parts)]
        pieces = [self._stored[name] for name in names if name in self._stored]
        kinds = {(piece.dtype, piece.shape[1:]) for piece in pieces}
        if len(pieces) < len(names) or len(kinds) > 1 or pieces[0].dtype not in _DTYPES:
            return
        joined = np.concatenate([piece.mapped() for piece in pieces])
        for name in names:
            del self._stored[name]
        for name, array in zip(parts, np.split(joined, np.cumsum(list(parts.values()))[:-1]), strict=True):
            self._stored[self.key(name)] = pieces[0]._replace(shape=array.shape, held=array)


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
