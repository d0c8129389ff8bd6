"""OLMo 3: OLMo 2 with a window in three layers of four, and with any scaling of RoPE in the fourth alone."""

from typing import Any

from pe_jax.encodings.base import Encoding
from pe_jax.encodings.rope import RoPE
from pe_jax.models.hf.families import rotary
from pe_jax.models.hf.families.base import Ours
from pe_jax.models.hf.families.llama import GLOBAL, LOCAL, window_settings
from pe_jax.models.hf.families.olmo2 import OLMo2

_BASE = 5e5


class OLMo3(OLMo2):
    model_type, architectures = "olmo3", ("Olmo3ForCausalLM",)
    defaults = OLMo2.defaults | {"rope_theta": _BASE, "sliding_window": 4096}

    @classmethod
    def write(cls, ours: Ours) -> dict[str, Any]:
        whole = rotary.first(kind for kind in ours.layers if not kind.window)
        local = rotary.first(kind for kind in ours.layers if kind.window)
        settings = super().write(ours) | window_settings(ours) | {"rope_scaling": None}
        settings |= rotary.settings(whole, ours.model.length)
        if local != RoPE(base=_BASE):  # for which the old keys have no place
            scaling = rotary.settings(local, ours.model.length).get("rope_scaling", {"rope_type": "default"})
            windowed = scaling | {"rope_theta": local.base}
            settings["rope_parameters"] = {GLOBAL: {"rope_type": "default"}, LOCAL: windowed}
        return settings

    def rope(self, layer_type: str = GLOBAL) -> RoPE:
        """transformers 5 gives the old key `rope_theta` to the global layers alone."""
        base = self.settings["rope_theta"] if layer_type == GLOBAL else _BASE
        return rotary.of_layer_type(self.settings, layer_type, base)

    def encodings(self) -> list[Encoding]:
        return [self.rope(LOCAL if window else GLOBAL) for window in self.windows()]

    def windows(self) -> list[int | None]:
        return self.windows_by_layer(lambda layer: (layer + 1) % 4)
