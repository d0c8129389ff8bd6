"""GPT-2: a learned table of positions."""

from typing import Any

import numpy as np

from pe_jax.models.hf.families.base import PLAIN_MLPS, Family, Options, Ours, Place, their_word


class GPT2(Family):
    model_type, architectures = "gpt2", ("GPT2LMHeadModel",)
    prefix = "transformer."
    names = {
        "body.embed": "transformer.wte",
        "body.encoding": "transformer.wpe",
        "attention_norm": "transformer.h.{}.ln_1",
        "attention.query": "transformer.h.{}.attn.c_attn",
        "attention.key": "transformer.h.{}.attn.c_attn",
        "attention.value": "transformer.h.{}.attn.c_attn",
        "attention.out": "transformer.h.{}.attn.c_proj",
        "mlp_norm": "transformer.h.{}.ln_2",
        "mlp.up": "transformer.h.{}.mlp.c_fc",
        "mlp.down": "transformer.h.{}.mlp.c_proj",
        "body.norm": "transformer.ln_f",
        "unembed": "lm_head",
    }
    unused = (r".*\.attn\.(masked_)?bias",)
    keys = {
        "layers": "n_layer",
        "width": "n_embd",
        "heads": "n_head",
        "mlp_width": "n_inner",
        "norm_epsilon": "layer_norm_epsilon",
        "tie_embeddings": "tie_word_embeddings",
    }
    fixed = {"norm": "layer", "bias": True}
    defaults = {"activation_function": "gelu_new", "layer_norm_epsilon": 1e-5, "tie_word_embeddings": True}
    aliases = {
        "num_hidden_layers": "n_layer",
        "hidden_size": "n_embd",
        "num_attention_heads": "n_head",
        "max_position_embeddings": "n_positions",
    }
    only = {"scale_attn_weights": [True], "scale_attn_by_inverse_layer_idx": [False]}

    def read(self) -> Options:
        return {
            "encoding": f"learned(length={self.sizes()[1]})",
            "mlp": self.choice("activation_function", PLAIN_MLPS),
        }

    @classmethod
    def write(cls, ours: Ours) -> dict[str, Any]:
        return {
            "vocab_size": ours.model.vocab_size,
            "n_positions": ours.model.body.max_length or ours.model.length,
            "activation_function": their_word(ours.config.mlp, PLAIN_MLPS),
        }

    def sizes(self) -> tuple[int, int]:
        return self.get(int, "vocab_size"), self.get(int, "n_positions")

    def place(self, name: str, usual: Place) -> Place:
        """Its linear layers have their outputs last."""
        if name.endswith(".kernel"):
            return usual._replace(shape=usual.shape[::-1], view=np.transpose)
        return usual
