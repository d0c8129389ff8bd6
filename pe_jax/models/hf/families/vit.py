"""ViT: an encoder over the patches of an image, with a class token and a learned table of positions."""

from typing import Any, cast

import jax
import numpy as np

from pe_jax.errors import require
from pe_jax.models.heads.vision import ImageClassifier, Size
from pe_jax.models.hf.families.base import PLAIN_MLPS, SIZE_KEYS, Family, Options, Ours, Place, their_word

PREPROCESSOR = "preprocessor_config.json"
# Our model maps bytes to [-1, 1]. These are that file's words for it, and its defaults.
PIXELS: dict[str, Any] = {"do_rescale": True, "rescale_factor": 1 / 255, "do_normalize": True}
PIXELS |= {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}


class ViT(Family):
    """What other families call their vocabulary is its classes, and its length is its patches."""

    model_type, architectures = "vit", ("ViTForImageClassification",)
    model_class, prefix, reads_text = ImageClassifier, "vit.", False
    names = {
        "patches": "vit.embeddings.patch_embeddings.projection",
        "class_token": "vit.embeddings.cls_token",
        "body.encoding.table": "vit.embeddings.position_embeddings",
        "attention_norm": "vit.encoder.layer.{}.layernorm_before",
        "attention.query": "vit.encoder.layer.{}.attention.attention.query",
        "attention.key": "vit.encoder.layer.{}.attention.attention.key",
        "attention.value": "vit.encoder.layer.{}.attention.attention.value",
        "attention.out": "vit.encoder.layer.{}.attention.output.dense",
        "mlp_norm": "vit.encoder.layer.{}.layernorm_after",
        "mlp.up": "vit.encoder.layer.{}.intermediate.dense",
        "mlp.down": "vit.encoder.layer.{}.output.dense",
        "body.norm": "vit.layernorm",
        "head": "classifier",
    }
    unused = (r"pooler\..*",)
    keys = SIZE_KEYS | {"head_dim": "head_dim", "norm_epsilon": "layer_norm_eps"}
    fixed = {"encoding": "learned", "causal": False, "norm": "layer", "bias": True}
    defaults = {"hidden_act": "gelu", "layer_norm_eps": 1e-12, "qkv_bias": True}
    defaults |= {"image_size": 224, "patch_size": 16, "num_labels": 2}
    only = {"num_channels": [3]}

    def read(self) -> Options:
        return {"mlp": self.choice("hidden_act", PLAIN_MLPS)}

    @classmethod
    def write(cls, ours: Ours) -> dict[str, Any]:
        model = cast(ImageClassifier, ours.model)
        require(model.leading, "a vit has a class token, as with task.class_token=true")
        return {
            "image_size": model.size[0] if model.size[0] == model.size[1] else list(model.size),
            "patch_size": model.patch,
            "num_labels": model.head.out_features,
            "hidden_act": their_word(ours.config.mlp, PLAIN_MLPS),
        }

    def sizes(self) -> tuple[int, int]:
        labels, (height, width) = self.settings.get("id2label"), self._size
        classes = len(labels) if isinstance(labels, dict) else self.get(int, "num_labels")
        return classes, (height // self._patch) * (width // self._patch)

    def stores_bias(self, module: str) -> bool:
        is_qkv = module in ("attention.query", "attention.key", "attention.value")
        return not is_qkv or self.get(bool, "qkv_bias")

    def place(self, name: str, usual: Place) -> Place:
        if name == "patches.kernel":  # a convolution's, with the colours first
            shape = usual.shape[0], 3, self._patch, self._patch
            return usual._replace(shape=shape, view=lambda x: np.moveaxis(x, 1, 3))
        ones = {"class_token": 2, "body.encoding.table": 1}.get(name, 0)
        return usual._replace(shape=(1,) * ones + usual.shape, view=lambda x: x[(0,) * ones])

    def new_model(self) -> ImageClassifier:
        key = jax.random.key(0)
        return ImageClassifier(
            self.config, self._size, key, patch=self._patch, classes=self.vocab_size, class_token=True
        )

    def inherited(self) -> dict[str, Any]:
        task = {"task.size": list(self._size), "task.patch": self._patch, "task.class_token": True}
        return {"task.name": "image", "train.length": self.train_length} | task

    @property
    def _size(self) -> Size:
        sides = self.get(tuple[int, ...], "image_size")
        require(len(sides) in (1, 2), f"image_size={list(sides)} is not supported")
        return sides[0], sides[-1]

    @property
    def _patch(self) -> int:
        sides = self.get(tuple[int, ...], "patch_size")
        require(len(set(sides)) == 1 and sides[0] > 0, f"patch_size={list(sides)} is not supported")
        return sides[0]
