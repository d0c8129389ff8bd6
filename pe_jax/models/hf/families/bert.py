"""BERT: an encoder with a norm after each sum, a learned table of positions, and a type for each token."""

from typing import Any, ClassVar

from pe_jax.models.heads.masked import MaskedModel
from pe_jax.models.hf.families.base import PLAIN_MLPS, SIZE_KEYS, Family, Options, Ours, their_word


class Bert(Family):
    model_type = "bert"
    architectures: ClassVar[tuple[str, ...]] = "BertForMaskedLM", "BertForPreTraining"
    model_class, prefix = MaskedModel, "bert."
    names = {
        "body.embed": "bert.embeddings.word_embeddings",
        "body.encoding": "bert.embeddings.position_embeddings",
        "body.types": "bert.embeddings.token_type_embeddings",
        "body.embed_norm": "bert.embeddings.LayerNorm",
        "attention.query": "bert.encoder.layer.{}.attention.self.query",
        "attention.key": "bert.encoder.layer.{}.attention.self.key",
        "attention.value": "bert.encoder.layer.{}.attention.self.value",
        "attention.out": "bert.encoder.layer.{}.attention.output.dense",
        "attention_norm": "bert.encoder.layer.{}.attention.output.LayerNorm",
        "mlp.up": "bert.encoder.layer.{}.intermediate.dense",
        "mlp.down": "bert.encoder.layer.{}.output.dense",
        "mlp_norm": "bert.encoder.layer.{}.output.LayerNorm",
        "transform.dense": "cls.predictions.transform.dense",
        "transform.norm": "cls.predictions.transform.LayerNorm",
        "transform": "cls.predictions",
        "unembed": "cls.predictions.decoder",
    }
    unused = (r"pooler\..*", r"cls\.seq_relationship\..*", r".*\.decoder\.bias", r"embeddings\.\w+_ids")
    keys = SIZE_KEYS | {"norm_epsilon": "layer_norm_eps", "token_types": "type_vocab_size"}
    fixed = {
        **{"causal": False, "block": "post_norm", "norm": "layer", "bias": True},
        **{"embedding": "normed", "output": "transformed"},
    }
    defaults = {"hidden_act": "gelu", "layer_norm_eps": 1e-12, "type_vocab_size": 2}
    only = {"position_embedding_type": ["absolute"], "is_decoder": [False], "tie_word_embeddings": [True]}
    special_tokens = {"mask_token": "[MASK]", "cls_token": "[CLS]", "sep_token": "[SEP]"}

    def read(self) -> Options:
        return {
            "encoding": f"learned(length={self.sizes()[1]})",
            "mlp": self.choice("hidden_act", PLAIN_MLPS),
        }

    @classmethod
    def write(cls, ours: Ours) -> dict[str, Any]:
        return {
            "vocab_size": ours.model.vocab_size,
            "max_position_embeddings": ours.model.body.max_length or ours.model.length,
            "hidden_act": their_word(ours.config.mlp, PLAIN_MLPS),
        }

    def inherited(self) -> dict[str, Any]:
        return {"task.name": "masked"}
