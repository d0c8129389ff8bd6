"""Gemma 3, for text: Gemma 2 with a norm on queries and keys, and with another RoPE in its windowed layers."""

from typing import Any

from pe_jax.encodings.base import Encoding
from pe_jax.encodings.rope import RoPE
from pe_jax.models.hf.families import rotary
from pe_jax.models.hf.families.base import Ours
from pe_jax.models.hf.families.gemma2 import Gemma2
from pe_jax.models.hf.families.llama import GLOBAL, LOCAL, Llama


class Gemma3(Gemma2):
    """Its attention never applies `attn_logit_softcapping`."""

    model_type, architectures = "gemma3_text", ("Gemma3ForCausalLM",)
    keys = Llama.keys | {"logit_soft_cap": "final_logit_softcapping"}
    fixed = Gemma2.fixed | {"qk_norm": True}
    defaults = Gemma2.defaults | {
        "final_logit_softcapping": None,
        "rope_theta": 1e6,
        "rope_local_base_freq": 1e4,
        "sliding_window_pattern": 6,
    }

    @classmethod
    def write(cls, ours: Ours) -> dict[str, Any]:
        whole = rotary.first(kind for kind in ours.layers if not kind.window)
        local = rotary.first(kind for kind in ours.layers if kind.window)
        settings = super().write(ours) | {"rope_scaling": None, "rope_local_base_freq": local.base}
        settings |= rotary.settings(whole, ours.model.length)
        if local.scaling is not None:  # for which the old keys have no place
            windowed = rotary.settings(local, ours.model.length)["rope_scaling"] | {"rope_theta": local.base}
            settings["rope_parameters"] = {GLOBAL: {"rope_type": "default"}, LOCAL: windowed}
        return settings

    def rope(self, layer_type: str = GLOBAL) -> RoPE:
        base = self.settings["rope_theta" if layer_type == GLOBAL else "rope_local_base_freq"]
        return rotary.of_layer_type(self.settings, layer_type, base)

    def encodings(self) -> list[Encoding]:
        return [self.rope(LOCAL if window else GLOBAL) for window in self.windows()]

    def windows(self) -> list[int | None]:
        return self.windows_by_layer(self.all_but_every("sliding_window_pattern").__getitem__)
