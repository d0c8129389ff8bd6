"""RoBERTa: BERT, but that the rows of its table of positions start after the padding token's number."""

from typing import Any

from pe_jax.errors import require
from pe_jax.models.hf.families.base import Ours, Place
from pe_jax.models.hf.families.bert import Bert


class Roberta(Bert):
    model_type, architectures, prefix = "roberta", ("RobertaForMaskedLM",), "roberta."
    names = {ours: theirs.replace("bert.", "roberta.") for ours, theirs in Bert.names.items()} | {
        "transform.dense": "lm_head.dense",
        "transform.norm": "lm_head.layer_norm",
        "transform": "lm_head",
        "unembed": "lm_head.decoder",
    }
    defaults = Bert.defaults | {"pad_token_id": 1}
    only = Bert.only | {"hidden_act": ["gelu"]}  # which its head has, whatever its layers have
    special_tokens = {"mask_token": "<mask>", "cls_token": "<s>", "sep_token": "</s>"}

    @classmethod
    def write(cls, ours: Ours) -> dict[str, Any]:
        settings, padding = super().write(ours), 1 if ours.padding is None else ours.padding
        rows = settings["max_position_embeddings"] + padding + 1
        return settings | {"pad_token_id": padding, "max_position_embeddings": rows}

    def sizes(self) -> tuple[int, int]:
        vocab_size, rows = super().sizes()
        return vocab_size, rows - self._first_row

    def place(self, name: str, usual: Place) -> Place:
        if name != "body.encoding.table":
            return usual
        rows, width = usual.shape
        return usual._replace(shape=(self._first_row + rows, width), rows=self._first_row + usual.rows)

    @property
    def _first_row(self) -> int:
        require((padding := self.get(int, "pad_token_id")) >= 0, f"pad_token_id={padding} is not supported")
        return padding + 1
