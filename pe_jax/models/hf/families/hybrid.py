"""What the families share that have another mixer in place of attention in some layers."""

from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np

from pe_jax.encodings import parse
from pe_jax.errors import require
from pe_jax.models.hf.families.base import Options, Ours, Place
from pe_jax.models.hf.families.llama import GLOBAL, Llama
from pe_jax.models.mixers.options import MixerOptions
from pe_jax.models.pattern import period


class Hybrid(Llama):
    """A subclass gives its `mixer`, and the layers' types where config.json does not list them.

    Attributes:
        mixer_type: What `layer_types` calls a layer that has the mixer.
        mixer_names: The entries of `names` that differ in such a layer.
    """

    mixer_type: ClassVar[str]
    mixer_names: ClassVar[dict[str, str]]

    def mixer(self) -> MixerOptions:
        raise NotImplementedError

    def default_attention_layers(self) -> Sequence[int]:
        raise NotImplementedError

    def read(self) -> Options:
        attention, mixer = parse.unparse(self.encodings()[0]), str(self.mixer())
        layers = tuple(attention if attends else mixer for attends in self.attends())
        return super().read() | {"encoding": ", ".join(period(layers))}

    @classmethod
    def write(cls, ours: Ours) -> dict[str, Any]:
        types = [GLOBAL if kind.attends else cls.mixer_type for kind in ours.layers]
        return super().write(ours) | {"layer_types": types}

    def attends(self) -> list[bool]:
        """For each layer, whether it has attention."""
        types = self.get(tuple[str, ...] | None, "layer_types")
        if types is None:
            attention_layers = self.default_attention_layers()
            return [layer in attention_layers for layer in range(self.layers)]
        require(
            len(types) == self.layers and set(types) <= {GLOBAL, self.mixer_type},
            f"layer_types={list(types)} is not supported",
        )
        return [kind == GLOBAL for kind in types]

    def windows(self) -> list[int | None]:
        return [None]

    def names_in(self, layer: int | None) -> dict[str, str]:
        if layer is None or self.attends()[layer]:
            return self.names
        shared = {module: tensor for module, tensor in self.names.items() if module not in self.mixer_names}
        return shared | self.mixer_names

    def place(self, name: str, usual: Place) -> Place:
        """torch stores taps as [channels, 1, size], with the last on the present token."""
        if not name.endswith(".taps"):
            return usual
        size, channels = usual.shape
        return usual._replace(shape=(channels, 1, size), view=_by_lag)


def _by_lag(taps: np.ndarray) -> np.ndarray:
    return taps[:, 0, ::-1].T
