"""OLMo 2: a norm on each branch's output and none on its input, and one over all heads' queries or keys."""

from pe_jax.models.hf.families.llama import Llama


class OLMo2(Llama):
    model_type, architectures = "olmo2", ("Olmo2ForCausalLM",)
    names = Llama.names | {
        "attention_norm": "model.layers.{}.post_attention_layernorm",
        "mlp_norm": "model.layers.{}.post_feedforward_layernorm",
    }
    fixed = {"block": "output_norm", "qk_norm": "whole"}
    defaults = Llama.defaults | {"rms_norm_eps": 1e-5}
    bias_keys = {"attention": "attention_bias"}
