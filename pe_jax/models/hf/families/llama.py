"""Llama, which most other decoders are described as changes to."""

from collections.abc import Callable, Sequence
from typing import Any, ClassVar

from pe_jax.encodings import parse
from pe_jax.encodings.base import Encoding
from pe_jax.encodings.rope import RoPE
from pe_jax.errors import require
from pe_jax.models.hf.families import rotary
from pe_jax.models.hf.families.base import GATED_MLPS, SIZE_KEYS, Family, Options, Ours, their_word
from pe_jax.models.hf.families.rotary import GLOBAL, LOCAL
from pe_jax.models.pattern import period


class Llama(Family):
    """A subclass may give each layer its own `encodings` and `windows`."""

    model_type, architectures = "llama", ("LlamaForCausalLM",)
    names = {
        "body.embed": "model.embed_tokens",
        "attention_norm": "model.layers.{}.input_layernorm",
        "attention.query": "model.layers.{}.self_attn.q_proj",
        "attention.key": "model.layers.{}.self_attn.k_proj",
        "attention.value": "model.layers.{}.self_attn.v_proj",
        "attention.query_norm": "model.layers.{}.self_attn.q_norm",
        "attention.key_norm": "model.layers.{}.self_attn.k_norm",
        "attention.out": "model.layers.{}.self_attn.o_proj",
        "mlp_norm": "model.layers.{}.post_attention_layernorm",
        "mlp.gate": "model.layers.{}.mlp.gate_proj",
        "mlp.up": "model.layers.{}.mlp.up_proj",
        "mlp.down": "model.layers.{}.mlp.down_proj",
        "body.norm": "model.norm",
        "unembed": "lm_head",
    }
    unused = (r".*rotary_emb\.inv_freq",)
    keys = SIZE_KEYS | {
        "kv_heads": "num_key_value_heads",
        "head_dim": "head_dim",
        "norm_epsilon": "rms_norm_eps",
        "tie_embeddings": "tie_word_embeddings",
    }
    defaults = {"hidden_act": "silu", "rms_norm_eps": 1e-6, "tie_word_embeddings": False, "rope_theta": 1e4}

    activation: ClassVar[str] = "hidden_act"
    mlps: ClassVar[dict[str, str]] = GATED_MLPS
    bias_keys: ClassVar[dict[str, str]] = {"attention": "attention_bias", "mlp": "mlp_bias"}

    def read(self) -> Options:
        return {
            "encoding": ", ".join(map(parse.unparse, period(tuple(self.encodings())))),
            "window": period(tuple(self.windows())),
            "mlp": self.choice(self.activation, self.mlps),
            "bias": any(map(self.stores_bias, self.names)),
        }

    @classmethod
    def write(cls, ours: Ours) -> dict[str, Any]:
        require(
            ours.config.width % ours.config.heads == 0, "transformers needs a width that the heads divide"
        )
        biased = {module.partition(".")[0] for module in ours.biased}
        return (
            {"vocab_size": ours.model.vocab_size, cls.activation: their_word(ours.config.mlp, cls.mlps)}
            | {key: part in biased for part, key in cls.bias_keys.items()}
            | rotary.settings(rotary.first(ours.layers), ours.model.length)
        )

    def sizes(self) -> tuple[int, int]:
        vocab_size, longest = super().sizes()
        return vocab_size, rotary.train_length(self.rope(), longest)

    def stores_bias(self, module: str) -> bool:
        key = self.bias_keys.get(module.partition(".")[0])
        return bool(key and self.get(bool | None, key))

    def rope(self) -> RoPE:
        return RoPE.from_hf(self.settings)

    def encodings(self) -> Sequence[Encoding]:
        return [self.rope()]

    def windows(self) -> Sequence[int | None]:
        self.require_among("layer_types", [[GLOBAL] * self.layers])
        return [self.get(int | None, "sliding_window")]

    def windows_by_layer(self, is_local: Callable[[int], object]) -> list[int | None]:
        """As `layer_types` has them, or else in each layer whose number `is_local`."""
        default = [LOCAL if is_local(layer) else GLOBAL for layer in range(self.layers)]
        types = self.get(tuple[str, ...] | None, "layer_types") or default
        require(
            len(types) == self.layers and set(types) <= {LOCAL, GLOBAL},
            f"layer_types={list(types)} is not supported",
        )
        return [self.get(int, "sliding_window") if kind == LOCAL else None for kind in types]

    def windows_if_used(self, is_local: Callable[[int], object]) -> list[int | None]:
        """As `windows_by_layer`, in a family where `use_sliding_window` turns them on."""
        if self.get(bool | None, "use_sliding_window") and self.settings["sliding_window"]:
            return self.windows_by_layer(is_local)
        self.require_among("layer_types", [[GLOBAL] * self.layers])
        return [None]

    def all_but_every(self, key: str) -> tuple[bool, ...]:
        """For each layer, whether it is not the last of a run whose length is this setting."""
        require((every := self.get(int, key)) > 0, f"{key} must be positive, not {every}")
        return tuple((layer + 1) % every > 0 for layer in range(self.layers))


def window_settings(ours: Ours) -> dict[str, Any]:
    """The reverse of `Llama.windows_by_layer`."""
    return {
        "sliding_window": next((kind.window for kind in ours.layers if kind.window), None),
        "layer_types": [LOCAL if kind.window else GLOBAL for kind in ours.layers],
    }
