"""Mistral: Llama with no biases, and with one window for every layer."""

from typing import Any

from pe_jax.models.hf.families.base import Ours
from pe_jax.models.hf.families.llama import Llama


class Mistral(Llama):
    model_type, architectures = "mistral", ("MistralForCausalLM",)
    defaults = Llama.defaults | {"sliding_window": 4096, "num_key_value_heads": 8}
    bias_keys = {}

    @classmethod
    def write(cls, ours: Ours) -> dict[str, Any]:
        return super().write(ours) | {"sliding_window": ours.layers[0].window}

    def windows(self) -> list[int | None]:
        self.require_among("layer_types", [])  # with which transformers loads another family
        return [self.get(int | None, "sliding_window")]
