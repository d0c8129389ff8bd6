"""The weights that an opened run holds in memory. Whatever it computes, evaluates or exports is of these."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from etils import epath

from pe_jax.data.tokenizers import Tokenizer
from pe_jax.errors import require
from pe_jax.evaluation.loaded import LoadedModel
from pe_jax.models import precision, sharding, weights
from pe_jax.runs.model_source import ModelSource, Wrapper


@dataclasses.dataclass(frozen=True)
class Reading:
    """A model that has been read, beside its structure and its arrays as they were then."""

    loaded: LoadedModel
    structure: weights.Structure
    arrays: weights.Weights

    @classmethod
    def of(cls, source: ModelSource) -> "Reading":
        loaded = source.load()
        return cls(loaded, *weights.split(loaded.model))

    def is_edited(self) -> bool:
        """Whether the user has since changed the module in place."""
        structure, arrays = weights.split(self.loaded.model)
        if structure != self.structure:
            return True
        return not all(_is_same(self.arrays[name], array) for name, array in arrays.items())


class Held(Wrapper):
    """A source that gives the module in memory, whatever has happened to its folder since."""

    def __init__(self, source: ModelSource, reading: Reading) -> None:
        self._loaded, self._is_edited = reading.loaded, reading.is_edited()
        super().__init__(source, "edited" if self._is_edited else None)

    @property
    def results(self) -> epath.Path | None:
        """A run keeps no results of weights that it does not have."""
        is_stored = self.stored is not None and self.stored.is_stored()
        return self._source.results if is_stored and not self._is_edited else None

    def tokenizer(self) -> Tokenizer:
        return self._loaded.tokenizer

    def abstract_model(self) -> Any:
        self._source.abstract_model()  # which raises if the user's code has been edited
        structure, arrays = weights.split(self._loaded.model)
        return structure.merge({name: jax.ShapeDtypeStruct(x.shape, x.dtype) for name, x in arrays.items()})

    def model(self, mesh: jax.sharding.Mesh) -> Any:
        self._source.abstract_model()  # which raises if the user's code has been edited
        return copy_on(mesh, self._loaded.model)

    def at_step(self, step: int) -> ModelSource:
        require(not self._is_edited, f"{self.name} has no checkpoints, so a step cannot be chosen")
        return self._source.at_step(step)

    def stored_dtype(self) -> str:
        if not self._is_edited:
            return self._source.stored_dtype()
        return "bfloat16" if precision.is_held_in(self._loaded.model, "bfloat16") else "float32"

    def name_to_start_from(self) -> str:
        require(not self._is_edited, f"a run cannot start from {self.name}: export it, and start from that")
        return self._source.name_to_start_from()


def copy_on(mesh: jax.sharding.Mesh, model: Any) -> Any:
    """A module of its own, since a scaling changes one in place. On the same mesh it shares the arrays."""
    structure, arrays = weights.split(model)
    shapes = {name: jax.ShapeDtypeStruct(x.shape, x.dtype) for name, x in arrays.items()}
    placed = sharding.placed(shapes, mesh)
    return structure.merge({name: jax.device_put(x, placed[name].sharding) for name, x in arrays.items()})


def _is_same(old: jax.Array, new: jax.Array) -> bool:
    """A transformation such as `nnx.jit` gives a module new arrays with the same values."""
    return old is new or (not old.is_deleted() and old.dtype == new.dtype and bool(jnp.array_equal(old, new)))
