"""BLOOM: ALiBi, and a norm on the embeddings."""

from typing import Any

from pe_jax.models.hf.families.base import Family, Options, Ours


class Bloom(Family):
    model_type, architectures = "bloom", ("BloomForCausalLM", "BloomModel")
    prefix, fuses_by_head = "transformer.", True
    names = {
        "body.embed": "transformer.word_embeddings",
        "body.embed_norm": "transformer.word_embeddings_layernorm",
        "attention_norm": "transformer.h.{}.input_layernorm",
        "attention.query": "transformer.h.{}.self_attention.query_key_value",
        "attention.key": "transformer.h.{}.self_attention.query_key_value",
        "attention.value": "transformer.h.{}.self_attention.query_key_value",
        "attention.out": "transformer.h.{}.self_attention.dense",
        "mlp_norm": "transformer.h.{}.post_attention_layernorm",
        "mlp.up": "transformer.h.{}.mlp.dense_h_to_4h",
        "mlp.down": "transformer.h.{}.mlp.dense_4h_to_h",
        "body.norm": "transformer.ln_f",
        "unembed": "lm_head",
    }
    keys = {
        "layers": "n_layer",
        "width": "hidden_size",
        "heads": "n_head",
        "norm_epsilon": "layer_norm_epsilon",
        "tie_embeddings": "tie_word_embeddings",
    }
    fixed = {"encoding": "alibi", "embedding": "normed", "norm": "layer", "bias": True}
    defaults = {"layer_norm_epsilon": 1e-5, "tie_word_embeddings": True, "seq_length": 2048}
    aliases = {"num_hidden_layers": "n_layer", "n_embed": "hidden_size", "num_attention_heads": "n_head"}
    only = {"apply_residual_connection_post_layernorm": [False]}

    def read(self) -> Options:
        if self.settings.get("pretraining_tp") not in (None, 1):
            self.require_among("slow_but_exact", [False])  # which leaves out two of the biases
        return {}

    @classmethod
    def write(cls, ours: Ours) -> dict[str, Any]:
        return {"vocab_size": ours.model.vocab_size, "seq_length": ours.model.length}

    def sizes(self) -> tuple[int, int]:
        return self.get(int, "vocab_size"), self.get(int, "seq_length")
