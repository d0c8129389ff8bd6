"""ModernBERT: a pre-norm encoder with RoPE, whose global layers and windowed layers have different bases."""

from collections.abc import Mapping
from typing import Any

from pe_jax import values
from pe_jax.encodings import parse
from pe_jax.encodings.rope import RoPE
from pe_jax.errors import require
from pe_jax.models.heads.masked import MaskedModel
from pe_jax.models.hf.families import rotary
from pe_jax.models.hf.families.base import GATED_MLPS, SIZE_KEYS, Family, Options, Ours, their_word
from pe_jax.models.hf.families.bert import Bert
from pe_jax.models.hf.families.llama import GLOBAL, LOCAL
from pe_jax.models.pattern import period

_MLPS = {"gelu": "exact_geglu"} | GATED_MLPS
_BASE_KEYS = {GLOBAL: "global_rope_theta", LOCAL: "local_rope_theta"}


class ModernBert(Family):
    model_type, architectures = "modernbert", ("ModernBertForMaskedLM",)
    model_class = MaskedModel
    names = {
        "body.embed": "model.embeddings.tok_embeddings",
        "body.embed_norm": "model.embeddings.norm",
        "attention_norm": "model.layers.{}.attn_norm",
        "attention.query": "model.layers.{}.attn.Wqkv",
        "attention.key": "model.layers.{}.attn.Wqkv",
        "attention.value": "model.layers.{}.attn.Wqkv",
        "attention.out": "model.layers.{}.attn.Wo",
        "mlp_norm": "model.layers.{}.mlp_norm",
        "mlp.gate": "model.layers.{}.mlp.Wi",
        "mlp.up": "model.layers.{}.mlp.Wi",
        "mlp.down": "model.layers.{}.mlp.Wo",
        "body.norm": "model.final_norm",
        "transform.dense": "head.dense",
        "transform.norm": "head.norm",
        "transform": "decoder",
        "unembed": "decoder",
    }
    absent = (("attention_norm", 0),)
    keys = SIZE_KEYS | {"norm_epsilon": "norm_eps", "tie_embeddings": "tie_word_embeddings"}
    fixed = {
        "causal": False,
        "block": "pre_norm_but_first",
        "norm": "layer",
        "embedding": "normed",
        "output": "transformed",
    }
    defaults = {
        "hidden_activation": "gelu",
        "classifier_activation": "gelu",
        "norm_eps": 1e-5,
        "tie_word_embeddings": True,
        "global_attn_every_n_layers": 3,
        "local_attention": 128,
        "global_rope_theta": 160_000.0,
        "local_rope_theta": 10_000.0,
    }
    only = {"decoder_bias": [True], "rope_scaling": [None]}
    special_tokens = Bert.special_tokens

    def read(self) -> Options:
        self.require_among("head_dim", [])
        self.require_among("classifier_activation", [self.get(str, "hidden_activation")])
        types = self._layer_types()
        window = self.get(int, "local_attention") // 2 + 1  # ours counts one side, and the token itself
        return {
            "encoding": ", ".join(parse.unparse(self._rope(kind)) for kind in period(types)),
            "window": tuple(window if kind == LOCAL else None for kind in period(types)),
            "mlp": self.choice("hidden_activation", _MLPS),
            "bias": any(self.stores_bias(module) for module in self.names if _bias_key(module)),
        }

    @classmethod
    def write(cls, ours: Ours) -> dict[str, Any]:
        windowed = [kind for kind in ours.layers if kind.window]
        global_layers = [number for number, kind in enumerate(ours.layers) if not kind.window]
        activation = their_word(ours.config.mlp, _MLPS)
        settings = {
            "vocab_size": ours.model.vocab_size,
            "max_position_embeddings": ours.model.length,
            "hidden_activation": activation,
            "classifier_activation": activation,
            "global_attn_every_n_layers": global_layers[1] if global_layers[1:] else len(ours.layers),
            "global_rope_theta": rotary.first(ours.layers[number] for number in global_layers).base,
            "local_rope_theta": rotary.first(windowed).base,
            "pad_token_id": ours.padding,
        }
        if windowed:
            settings["local_attention"] = 2 * ((windowed[0].window or 1) - 1)
        return settings | {key: True for module in ours.biased if (key := _bias_key(module))}

    def stores_bias(self, module: str) -> bool:
        key = _bias_key(module)
        return key is None or bool(self.get(bool | None, key))

    def inherited(self) -> dict[str, Any]:
        return {"task.name": "masked"}

    def _layer_types(self) -> tuple[str, ...]:
        every = self.get(int, "global_attn_every_n_layers")
        require(every > 0, f"global_attn_every_n_layers must be positive, not {every}")
        default = tuple(LOCAL if layer % every else GLOBAL for layer in range(self.layers))
        types = self.get(tuple[str, ...] | None, "layer_types") or default
        require(
            len(types) == self.layers and set(types) <= {LOCAL, GLOBAL},
            f"layer_types={list(types)} is not supported",
        )
        return types

    def _rope(self, layer_type: str) -> RoPE:
        """transformers 4 has a key for each base, and transformers 5 a section of `rope_parameters`."""
        sections = self.settings.get("rope_parameters") or {}
        refusal = f"rope_parameters={sections!r} is not supported"
        require(isinstance(sections, Mapping) and sections.keys() <= _BASE_KEYS.keys(), refusal)
        section = sections.get(layer_type) or {}
        require(isinstance(section, Mapping) and section.keys() <= {"rope_type", "rope_theta"}, refusal)
        require(section.get("rope_type", "default") == "default", refusal)
        base = section.get("rope_theta", self.settings[_BASE_KEYS[layer_type]])
        return RoPE(base=values.convert(float, base, _BASE_KEYS[layer_type]))


def _bias_key(module: str) -> str | None:
    """The key that gives this module a bias. The logits always have one, and the tables need none."""
    if module.endswith("norm"):
        return "norm_bias"
    if module == "transform.dense":
        return "classifier_bias"
    return {"attention": "attention_bias", "mlp": "mlp_bias"}.get(module.partition(".")[0])
