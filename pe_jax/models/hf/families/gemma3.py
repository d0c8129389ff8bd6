"""Gemma 3, for text: Gemma 2 with a norm on queries and keys, and with another RoPE in its windowed layers."""

from collections.abc import Mapping
from typing import Any

from pe_jax.encodings.base import Encoding
from pe_jax.encodings.rope import RoPE
from pe_jax.errors import require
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
        """The old keys fill in what `rope_parameters` lacks, and `rope_scaling` reaches only global layers."""
        by_layer = self.settings.get("rope_parameters") or {}
        require(
            isinstance(by_layer, Mapping) and by_layer.keys() <= {GLOBAL, LOCAL},
            f"rope_parameters={by_layer!r} is not supported: it needs one section for each type of layer",
        )
        is_global = layer_type == GLOBAL
        sections = by_layer.get(layer_type) or {}, (is_global and self.settings.get("rope_scaling")) or {}
        require(all(isinstance(section, Mapping) for section in sections), "RoPE's settings must be objects")
        base = self.settings["rope_theta" if is_global else "rope_local_base_freq"]
        parameters = {"rope_theta": base, **sections[0], **sections[1]}
        merged = {key: x for key, x in self.settings.items() if not key.startswith("rope_")}
        return RoPE.from_hf(merged | {"rope_parameters": {layer_type: parameters}}, layer_type=layer_type)

    def encodings(self) -> list[Encoding]:
        return [self.rope(LOCAL if window else GLOBAL) for window in self.windows()]

    def windows(self) -> list[int | None]:
        return self.windows_by_layer(self.all_but_every("sliding_window_pattern").__getitem__)
