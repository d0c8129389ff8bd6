"""Qwen3: Qwen2 with a norm on each head's queries and keys, and with biases only if it asks for them."""

from pe_jax.models.hf.families.llama import Llama
from pe_jax.models.hf.families.qwen2 import Qwen2


class Qwen3(Qwen2):
    model_type, architectures = "qwen3", ("Qwen3ForCausalLM",)
    fixed = {"qk_norm": True}
    defaults = Qwen2.defaults | {"head_dim": 128}
    bias_keys = {"attention": "attention_bias"}
    stores_bias = Llama.stores_bias
