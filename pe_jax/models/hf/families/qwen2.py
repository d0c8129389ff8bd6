"""Qwen2: Llama with biases on its queries, keys and values, and with a window in some layers."""

from typing import Any

from pe_jax.models.hf.families.base import Ours
from pe_jax.models.hf.families.llama import Llama, window_settings


class Qwen2(Llama):
    model_type, architectures = "qwen2", ("Qwen2ForCausalLM",)
    defaults = Llama.defaults | {"num_key_value_heads": 32, "sliding_window": 4096, "max_window_layers": 28}
    bias_keys = {}

    @classmethod
    def write(cls, ours: Ours) -> dict[str, Any]:
        windows = window_settings(ours)
        return super().write(ours) | windows | {"use_sliding_window": bool(windows["sliding_window"])}

    def stores_bias(self, module: str) -> bool:
        return module in ("attention.query", "attention.key", "attention.value")

    def windows(self) -> list[int | None]:
        return self.windows_if_used(lambda layer: layer >= self.get(int, "max_window_layers"))
