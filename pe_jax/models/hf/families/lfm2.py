"""LFM2: Qwen3's attention in a few layers, and a gated short convolution in the others."""

from collections.abc import Sequence
from typing import Any

from pe_jax.errors import require
from pe_jax.models.hf.families.base import Options, Ours, Settings
from pe_jax.models.hf.families.hybrid import Hybrid
from pe_jax.models.mixers.options import GatedConv

_LAYER = "model.layers.{}."


class LFM2(Hybrid):
    model_type, architectures = "lfm2", ("Lfm2ForCausalLM",)
    names = Hybrid.names | {
        "attention_norm": _LAYER + "operator_norm",
        "attention.query_norm": _LAYER + "self_attn.q_layernorm",
        "attention.key_norm": _LAYER + "self_attn.k_layernorm",
        "attention.out": _LAYER + "self_attn.out_proj",
        "mlp_norm": _LAYER + "ffn_norm",
        "mlp.gate": _LAYER + "feed_forward.w1",
        "mlp.up": _LAYER + "feed_forward.w3",
        "mlp.down": _LAYER + "feed_forward.w2",
        "body.norm": "model.embedding_norm",
    }
    mixer_type = "conv"
    mixer_names = {
        "attention.key": _LAYER + "conv.in_proj",
        "attention.query": _LAYER + "conv.in_proj",
        "attention.value": _LAYER + "conv.in_proj",
        "attention.conv": _LAYER + "conv.conv",
        "attention.out": _LAYER + "conv.out_proj",
    }
    keys = Hybrid.keys | {"norm_epsilon": "norm_eps"}
    fixed = {"qk_norm": True}
    defaults = {
        "hidden_act": "silu",
        "num_key_value_heads": 8,
        "intermediate_size": 12288,
        "norm_eps": 1e-5,
        "tie_word_embeddings": True,
        "rope_theta": 1e6,
        "conv_L_cache": 3,
        "block_auto_adjust_ff_dim": True,
        "block_ffn_dim_multiplier": 1.0,
        "block_multiple_of": 256,
    }
    aliases = {"block_ff_dim": "intermediate_size"}
    only = {"conv_bias": [False], "hidden_act": ["silu"]}
    bias_keys = {}

    def __init__(self, settings: Settings, **options: Any) -> None:
        if "tie_embedding" in settings:  # an alias that counts even where it is false
            settings = {**settings, "tie_word_embeddings": settings["tie_embedding"]}
        super().__init__(settings, **options)

    def read(self) -> Options:
        return super().read() | {"mlp_width": self._mlp_width()}

    @classmethod
    def write(cls, ours: Ours) -> dict[str, Any]:
        conv = next((kind.mixer for kind in ours.layers if isinstance(kind.mixer, GatedConv)), GatedConv())
        stated = {"conv_L_cache": conv.size, "block_auto_adjust_ff_dim": False, "hidden_act": "silu"}
        return super().write(ours) | stated

    def mixer(self) -> GatedConv:
        return GatedConv(size=self.get(int, "conv_L_cache"))

    def default_attention_layers(self) -> Sequence[int]:
        stated = self.get(tuple[int, ...] | None, "full_attn_idxs")
        return range(self.layers) if stated is None else stated

    def _mlp_width(self) -> int:
        """The stated width may be that of an MLP without a gate, of which this one has two thirds, rounded up."""
        width = self.get(int, "intermediate_size")
        if not self.get(bool, "block_auto_adjust_ff_dim"):
            return width
        width, multiplier = int(2 * width / 3), self.get(float | None, "block_ffn_dim_multiplier")
        if multiplier is None:
            return width
        multiple = self.get(int, "block_multiple_of")
        require(multiple > 0, f"block_multiple_of must be positive, not {multiple}")
        return -(-int(multiplier * width) // multiple) * multiple
