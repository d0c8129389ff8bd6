"""Phi-3: Mistral with fused tensors, a RoPE that may be partial, and no scaling but LongRoPE."""

from collections.abc import Mapping
from typing import Any

from pe_jax.encodings.rope import RoPE
from pe_jax.errors import require
from pe_jax.models.hf.families import rotary
from pe_jax.models.hf.families.base import Ours
from pe_jax.models.hf.families.llama import Llama
from pe_jax.models.hf.families.mistral import Mistral


class Phi3(Mistral):
    model_type, architectures = "phi3", ("Phi3ForCausalLM",)
    names = Llama.names | {
        "attention.query": "model.layers.{}.self_attn.qkv_proj",
        "attention.key": "model.layers.{}.self_attn.qkv_proj",
        "attention.value": "model.layers.{}.self_attn.qkv_proj",
        "mlp.gate": "model.layers.{}.mlp.gate_up_proj",
        "mlp.up": "model.layers.{}.mlp.gate_up_proj",
    }
    defaults = Llama.defaults | {
        "rms_norm_eps": 1e-5,
        "sliding_window": None,
        "original_max_position_embeddings": 4096,
        "auto_map": None,  # the published files name the code that transformers has since taken in
    }

    @classmethod
    def write(cls, ours: Ours) -> dict[str, Any]:
        length = rotary.train_length(rotary.first(ours.layers), ours.model.length)
        return super().write(ours) | {"original_max_position_embeddings": length}

    def rope(self) -> RoPE:
        scaling = self.settings.get("rope_scaling") or self.settings.get("rope_parameters") or {}
        require(isinstance(scaling, Mapping), f"RoPE's settings must be an object, not {scaling!r}")
        kind = scaling.get("rope_type", scaling.get("type", "default"))
        require(kind in ("default", "longrope", "su", "yarn"), f"a phi3 cannot have the rope_type {kind!r}")
        # "yarn" is its old name.
        scaling = {**scaling, "rope_type": "default" if kind == "default" else "longrope"}
        return RoPE.from_hf(self.settings | {"rope_scaling": scaling})

    def sizes(self) -> tuple[int, int]:
        if (rope := self.rope()).scaling:  # which raises unless it has a factor for each rotated pair
            rope.scaling.frequencies(rope.base, int(self.config.head_width * rope.fraction) // 2)
        return super().sizes()
