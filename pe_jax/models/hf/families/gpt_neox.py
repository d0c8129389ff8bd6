"""GPT-NeoX and Pythia: attention and the MLP side by side, and RoPE on some of each head's channels."""

from typing import Any

from pe_jax.encodings import parse
from pe_jax.encodings.rope import RoPE
from pe_jax.models.hf.families import rotary
from pe_jax.models.hf.families.base import PLAIN_MLPS, SIZE_KEYS, Family, Options, Ours, their_word


class GPTNeoX(Family):
    model_type, architectures = "gpt_neox", ("GPTNeoXForCausalLM",)
    prefix, fuses_by_head = "gpt_neox.", True
    names = {
        "body.embed": "gpt_neox.embed_in",
        "attention_norm": "gpt_neox.layers.{}.input_layernorm",
        "attention.query": "gpt_neox.layers.{}.attention.query_key_value",
        "attention.key": "gpt_neox.layers.{}.attention.query_key_value",
        "attention.value": "gpt_neox.layers.{}.attention.query_key_value",
        "attention.out": "gpt_neox.layers.{}.attention.dense",
        "mlp_norm": "gpt_neox.layers.{}.post_attention_layernorm",
        "mlp.up": "gpt_neox.layers.{}.mlp.dense_h_to_4h",
        "mlp.down": "gpt_neox.layers.{}.mlp.dense_4h_to_h",
        "body.norm": "gpt_neox.final_layer_norm",
        "unembed": "embed_out",
    }
    unused = (r".*attention\.(bias|masked_bias|rotary_emb\.inv_freq)",)
    keys = SIZE_KEYS | {"norm_epsilon": "layer_norm_eps", "tie_embeddings": "tie_word_embeddings"}
    fixed = {"norm": "layer", "bias": True}
    defaults = {
        "hidden_act": "gelu",
        "layer_norm_eps": 1e-5,
        "tie_word_embeddings": False,
        "use_parallel_residual": True,
        "attention_bias": True,
        "rotary_emb_base": 1e4,
        "rotary_pct": 0.25,
    }

    def read(self) -> Options:
        head_dim = self.get(int, "hidden_size") / max(self.get(int, self.keys["heads"]), 1)
        self.require_among("head_dim", [head_dim])
        return {
            "encoding": parse.unparse(self._rope()),
            "block": "parallel" if self.get(bool, "use_parallel_residual") else "pre_norm",
            "mlp": self.choice("hidden_act", PLAIN_MLPS),
        }

    @classmethod
    def write(cls, ours: Ours) -> dict[str, Any]:
        rope = rotary.first(ours.layers)
        return rotary.settings(rope, ours.model.length) | {
            "vocab_size": ours.model.vocab_size,
            "rotary_emb_base": rope.base,
            "rotary_pct": rope.fraction,
            "use_parallel_residual": ours.config.block == "parallel",
            "hidden_act": their_word(ours.config.mlp, PLAIN_MLPS),
        }

    def sizes(self) -> tuple[int, int]:
        vocab_size, longest = super().sizes()
        return vocab_size, rotary.train_length(self._rope(), longest)

    def stores_bias(self, module: str) -> bool:
        return not module.startswith("attention.") or self.get(bool, "attention_bias")

    def _rope(self) -> RoPE:
        """Outside `rope_parameters`, transformers reads only this family's own names for these two."""
        return RoPE.from_hf(self.settings | {"rope_theta": None, "partial_rotary_factor": None})
