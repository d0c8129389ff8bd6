"""Gemma 2: a norm on both sides of each branch, soft caps, and a window in every other layer."""

from typing import Any

from pe_jax.errors import require
from pe_jax.models.hf.families.base import Options, Ours
from pe_jax.models.hf.families.llama import Llama, window_settings


class Gemma2(Llama):
    model_type, architectures = "gemma2", ("Gemma2ForCausalLM",)
    names = Llama.names | {
        "attention_norm.before": "model.layers.{}.input_layernorm",
        "attention_norm.after": "model.layers.{}.post_attention_layernorm",
        "mlp_norm.before": "model.layers.{}.pre_feedforward_layernorm",
        "mlp_norm.after": "model.layers.{}.post_feedforward_layernorm",
    }
    keys = Llama.keys | {
        "attention_soft_cap": "attn_logit_softcapping",
        "logit_soft_cap": "final_logit_softcapping",
    }
    fixed = {"block": "sandwich", "norm": "offset_rms", "embedding": "scaled"}
    defaults = Llama.defaults | {
        "num_key_value_heads": 4,
        "head_dim": 256,
        "query_pre_attn_scalar": 256,
        "hidden_activation": "gelu_pytorch_tanh",
        "tie_word_embeddings": True,
        "sliding_window": 4096,
        "attn_logit_softcapping": 50.0,
        "final_logit_softcapping": 30.0,
    }
    only = {"use_bidirectional_attention": [False]}
    activation, bias_keys = "hidden_activation", {"attention": "attention_bias"}

    def read(self) -> Options:
        scalar = self.get(float, "query_pre_attn_scalar")
        require(scalar > 0, f"query_pre_attn_scalar must be positive, not {scalar}")
        return super().read() | {"attention_scale": scalar**-0.5}

    @classmethod
    def write(cls, ours: Ours) -> dict[str, Any]:
        scale, windows = ours.config.attention_scale, window_settings(ours)
        return (super().write(ours) | windows) | {
            "query_pre_attn_scalar": round(scale**-2) if scale else ours.config.head_width,
            "sliding_window": windows["sliding_window"]
            or ours.model.length,  # needed, though no layer has it
        }

    def windows(self) -> list[int | None]:
        return self.windows_by_layer(lambda layer: layer % 2 == 0)
