"""The models and files that the features are timed on. Each is made when it is first needed."""

import functools
import itertools
import json
import shutil
import sysconfig
from pathlib import Path
from typing import Any

import numpy as np
import tokenizers
from PIL import Image

import pe_jax as pe

LENGTH = 256  # of a sequence, and the models' training length
VOCABULARY = 2048

_SPECIAL_TOKENS = {"eos": "<|endoftext|>", "cls": "[CLS]", "sep": "[SEP]", "mask": "[MASK]"}
_SHAPE = {"hidden_size": 512, "num_hidden_layers": 2, "num_attention_heads": 8}
_ENCODER = _SHAPE | {"intermediate_size": 2048}
_TEXT = {"vocab_size": VOCABULARY, "max_position_embeddings": LENGTH, "bos_token_id": 0, "eos_token_id": 0}
# Two layers of each family, with random weights. Speed does not depend on what a model has learned.
FAMILIES = {
    "llama": ("LlamaForCausalLM", _SHAPE | _TEXT | {"intermediate_size": 1408, "num_key_value_heads": 4}),
    "gpt2": ("GPT2LMHeadModel", _SHAPE | _TEXT),
    "bert": ("BertForMaskedLM", _ENCODER | _TEXT),
    "vit": ("ViTForImageClassification", _ENCODER),
}


class Unavailable(Exception):
    """An input that the feature needs was not given."""


class Inputs:
    """Everything is kept under `folder`. A `model` stands in for the small Llama, and `data` has the real data sets."""

    def __init__(self, folder: Path, data: Path | None, model: str | None, dtype: str | None) -> None:
        self.folder, self._data, self._model, self.dtype = folder, data, model, dtype
        self.opened = functools.cache(lambda name: pe.runs.load(name, dtype=dtype))
        self.peer = functools.cache(self._peer)

    def data(self, name: str) -> str:
        if self._data is None:
            raise Unavailable(f"it needs {name}, in the folder that --data names")
        return str(self._data / name)

    def emptied(self, name: str) -> Path:
        """A path with nothing at it."""
        shutil.rmtree(self.folder / name, ignore_errors=True)
        return self.folder / name

    @functools.cached_property
    def documents(self) -> list[str]:
        """The start of each long module of the standard library."""
        paths = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
        return [path.read_text()[:16_000] for path in paths if path.stat().st_size > 16_000]

    def text(self, documents: int = 60, characters: int = 16_000) -> str:
        """A file of JSON Lines."""
        path = self.folder / f"{documents}x{characters}.jsonl"
        if not path.exists():
            texts = enumerate(itertools.islice(itertools.cycle(self.documents), documents))
            path.write_text(
                "".join(json.dumps({"text": f"# {n}\n{text[:characters]}"}) + "\n" for n, text in texts)
            )
        return str(path)

    def images(self) -> str:
        """A folder for each of two classes, with 200 images of noise."""
        folder, rng = self.folder / "images", np.random.default_rng(0)
        for number in range(0 if folder.exists() else 400):
            path = folder / f"{number % 2}/{number}.png"
            path.parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(rng.integers(256, size=(32, 32, 3), dtype=np.uint8)).save(path)
        return str(folder)

    def public(self, family: str = "llama", layers: int = 2) -> str:
        """The name of a model in Hugging Face's format."""
        if family == "llama" and self._model:
            return self._model
        folder = self.folder / f"{family}-{layers}"
        if not folder.exists():
            import transformers

            name, settings = FAMILIES[family]
            kind = getattr(transformers, name)
            transformers.set_seed(0)
            kind(kind.config_class(**settings | {"num_hidden_layers": layers})).save_pretrained(folder)
            specials = {f"{role}_token": token for role, token in _SPECIAL_TOKENS.items()}
            transformers.PreTrainedTokenizerFast(tokenizer_object=self.tokenizer, **specials).save_pretrained(
                folder
            )
        return str(folder)

    @functools.cached_property
    def tokenizer(self) -> tokenizers.Tokenizer:
        learner = tokenizers.ByteLevelBPETokenizer()
        specials = list(_SPECIAL_TOKENS.values())
        learner.train_from_iterator(self.documents, VOCABULARY, special_tokens=specials, show_progress=False)
        return tokenizers.Tokenizer.from_str(learner.to_str())

    def trained(self, preset: str | None, settings: dict[str, Any], name: str | None = None) -> str:
        """The folder of a run or a sweep that has had one step."""
        folder = self.folder / "runs" / (name or preset)
        if not folder.exists():
            pe.sweep(preset, settings | {"train.steps": 1, "train.warmup_steps": 0, "run_dir": folder})
        return str(folder)

    def _peer(self, family: str) -> Any:
        import transformers

        kind = getattr(transformers, "AutoModelForCausalLM" if family == "llama" else FAMILIES[family][0])
        return kind.from_pretrained(self.public(family).removeprefix("hf:"), dtype=self.dtype or "float32")
