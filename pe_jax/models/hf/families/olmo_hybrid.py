"""OLMo Hybrid: three pre-norm layers of Gated DeltaNet, and then one of OLMo 2's, with RoPE or with no encoding."""

from collections.abc import Mapping, Sequence
from typing import Any

from pe_jax.encodings.base import Encoding
from pe_jax.encodings.nope import NoPE
from pe_jax.encodings.rope import RoPE
from pe_jax.errors import require
from pe_jax.models.hf.families.base import Ours
from pe_jax.models.hf.families.hybrid import Hybrid
from pe_jax.models.hf.families.olmo2 import OLMo2
from pe_jax.models.mixers.options import Delta

_MIXER = "model.layers.{}.linear_attn."

# The key of config.json for each size of `Delta`.
_SIZES = {
    "heads": "linear_num_value_heads",
    "key_heads": "linear_num_key_heads",
    "key_dim": "linear_key_head_dim",
    "value_dim": "linear_value_head_dim",
    "conv": "linear_conv_kernel_dim",
}


class OLMoHybrid(Hybrid):
    model_type, architectures = "olmo_hybrid", ("OlmoHybridForCausalLM",)
    names, fixed, bias_keys = OLMo2.names, OLMo2.fixed, OLMo2.bias_keys
    mixer_type = "linear_attention"
    mixer_names = {
        "attention_norm": "model.layers.{}.input_layernorm",
        "attention.query": _MIXER + "q_proj",
        "attention.key": _MIXER + "k_proj",
        "attention.value": _MIXER + "v_proj",
        "attention.query_conv": _MIXER + "q_conv1d",
        "attention.key_conv": _MIXER + "k_conv1d",
        "attention.value_conv": _MIXER + "v_conv1d",
        "attention.step": _MIXER + "a_proj",
        "attention.step_bias": _MIXER + "dt_bias",
        "attention.log_rate": _MIXER + "A_log",
        "attention.beta": _MIXER + "b_proj",
        "attention.gate": _MIXER + "g_proj",
        "attention.out_norm": _MIXER + "o_norm",
        "attention.out": _MIXER + "o_proj",
        "mlp_norm": "model.layers.{}.post_attention_layernorm",
    }
    synonyms = {
        "attention_layer_norm": "input_layernorm",
        "feedforward_layer_norm": "post_attention_layernorm",
    }
    unused = ("|".join([*Hybrid.unused, r"mtp.*"]),)
    defaults = Hybrid.defaults | {"linear_conv_kernel_dim": 4, "linear_allow_neg_eigval": True}
    only = {"hidden_act": ["silu", "swish"]}  # which also follows the convolutions

    @classmethod
    def write(cls, ours: Ours) -> dict[str, Any]:
        delta = next((kind.mixer for kind in ours.layers if isinstance(kind.mixer, Delta)), Delta())
        settings = super().write(ours) | {theirs: getattr(delta, size) for size, theirs in _SIZES.items()}
        require(
            len(set(settings["layer_types"])) == 2, "transformers needs layers of both types in this family"
        )
        settings |= {"linear_allow_neg_eigval": delta.max_beta == 2, "hidden_act": "silu"}
        if not any(isinstance(kind.encoding, RoPE) for kind in ours.layers):
            settings |= {"rope_theta": None}
        return settings

    def mixer(self) -> Delta:
        heads = self.get(int, "num_attention_heads")
        sizes = {size: self.get(int | None, theirs) for size, theirs in _SIZES.items()}
        sizes |= {size: heads for size in ("heads", "key_heads") if sizes[size] is None}
        require(sizes["key_heads"] > 0, f"linear_num_key_heads must be positive, not {sizes['key_heads']}")
        if sizes["key_dim"] is None:
            sizes["key_dim"] = int(0.75 * self.get(int, "hidden_size") / sizes["key_heads"])
        if sizes["value_dim"] is None:
            sizes["value_dim"] = 2 * sizes["key_dim"]
        sizes["conv"] = self.get(int, "linear_conv_kernel_dim")
        return Delta(
            pre_norm=True, max_beta=2.0 if self.get(bool, "linear_allow_neg_eigval") else 1.0, **sizes
        )

    def default_attention_layers(self) -> Sequence[int]:
        return range(3, self.layers, 4) or [self.layers - 1]

    def encodings(self) -> list[Encoding]:
        return [self.rope() if self._rotates() else NoPE()]

    def rope(self) -> RoPE:
        return super().rope() if self._rotates() else RoPE()

    def joined_tensors(self) -> dict[str, dict[str, int]]:
        """transformers holds the three convolutions as one, and saves that in equal thirds."""
        delta: Any = self.mixer()
        keys, values = delta.key_heads * delta.key_dim, delta.heads * delta.value_dim
        channels = {"q_conv1d.weight": keys, "k_conv1d.weight": keys, "v_conv1d.weight": values}
        mixers = [_MIXER.format(layer) for layer, attends in enumerate(self.attends()) if not attends]
        return {
            mixer + "conv1d.weight": {mixer + name: count for name, count in channels.items()}
            for mixer in mixers
        }

    def _rotates(self) -> bool:
        """A base that is stated as null means no RoPE. One that is left out means the default."""
        section = self.settings.get("rope_scaling") or self.settings.get("rope_parameters") or {}
        require(isinstance(section, Mapping), f"RoPE's settings must be an object, not {section!r}")
        return section.get("rope_theta", self.settings["rope_theta"]) is not None
