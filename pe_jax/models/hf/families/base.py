"""What a family of public models is: a few tables, which are read one way to load and the other to export."""

import typing
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

import jax
import numpy as np
from jaxtyping import Int

from pe_jax import values
from pe_jax.errors import require
from pe_jax.models.base import Model
from pe_jax.models.config import MOST_LAYERS, ModelConfig
from pe_jax.models.language import LanguageModel
from pe_jax.models.pattern import LayerKind

Settings = Mapping[str, Any]  # of a config.json
Options = dict[str, Any]  # of a ModelConfig

# transformers reads these in any model, and the first two only while it decodes with a cache.
_NEVER_SET = (
    *("sliding_window", "attention_chunk_size", "per_layer_config", "text_config", "quantization_config"),
    *("auto_map", "pruned_heads", "add_cross_attention", "is_encoder_decoder"),
)


class Place(NamedTuple):
    """Where one layer's weight lies in the files: in these `rows` of a `view` of a tensor.

    A row is an output of a linear layer, or an entry of a table or a vector. Loading reads through the view, and
    exporting writes through it.
    """

    tensor: str
    shape: tuple[int, ...]
    rows: Int[np.ndarray, "count"]
    view: Callable[[np.ndarray], np.ndarray] = np.asarray


class Ours(NamedTuple):
    """What a family needs to know of a model, to write its config.json."""

    model: Model
    layers: Sequence[LayerKind]
    biased: Collection[str]  # the modules whose biases are not all zero, such as "attention.query"
    padding: int | None = None  # the token

    @property
    def config(self) -> ModelConfig:
        return self.model.body.config


class Family:
    """An instance is one config.json in our terms. What we would get wrong is refused by name.

    Attributes:
        names: The tensor for each of our modules, less ".weight" or ".bias", or in full for one of our weights. A
            layer's has {} for its number. Modules that share a tensor lie in it in the order of this table.
        synonyms: Other words that some files have in a tensor's name, and the word in `names` for each.
        keys: The key of config.json for each of ours that has one.
        fixed: Our keys that are the same in the whole family.
        defaults: What transformers takes for a key that config.json lacks.
        aliases: Other names of keys, which take precedence.
        only: The values of a key that we can follow. An export writes the first, unless `keys` has it.
        train_length: The context that it was trained at, before any scaling of RoPE.
        stop_tokens: The tokens that end a generation.
    """

    model_type: ClassVar[str]
    architectures: ClassVar[tuple[str, ...]]  # the first is the one that an export names
    model_class: ClassVar[type[Model]] = LanguageModel
    reads_text: ClassVar[bool] = True

    names: ClassVar[dict[str, str]]
    synonyms: ClassVar[dict[str, str]] = {}
    prefix: ClassVar[str] = "model."  # of the body's tensors, which some files leave out
    fuses_by_head: ClassVar[bool] = False  # a shared tensor has all of one head's rows, and then the next's
    unused: ClassVar[tuple[str, ...]] = ()  # patterns for the tensors that have no part in the logits
    absent: ClassVar[tuple[tuple[str, int], ...]] = ()  # our modules that it never runs, each with its layer

    keys: ClassVar[dict[str, str]]
    fixed: ClassVar[Options] = {}
    defaults: ClassVar[dict[str, Any]] = {}
    aliases: ClassVar[dict[str, str]] = {}
    only: ClassVar[dict[str, list[Any]]] = {}
    special_tokens: ClassVar[dict[str, str]] = {}  # an encoder's, by their keys in tokenizer_config.json

    def __init__(self, settings: Settings, **options: Any) -> None:
        """`options` are those of our keys that come from other files."""
        aliased = {key: settings[other] for other, key in self.aliases.items() if settings.get(other)}
        self.settings = {**self.defaults, **settings, **aliased}
        self._refuse_the_unsupported()
        kinds = typing.get_type_hints(ModelConfig)
        tabled = {ours: self.get(kinds[ours], theirs) for ours, theirs in self.keys.items()}
        self.layers: int = tabled["layers"]
        require(
            0 < self.layers <= MOST_LAYERS,
            f"{self.keys['layers']} must be from 1 to {MOST_LAYERS}, not {self.layers}",
        )
        self.config = ModelConfig(**self.fixed | tabled | self.read() | options)
        self.vocab_size, self.train_length = self.sizes()
        require(
            self.vocab_size > 0 and self.train_length > 0, "the vocabulary and the length must be positive"
        )
        self.stop_tokens: tuple[int, ...] = self.get(tuple[int, ...] | None, "eos_token_id") or ()

    @classmethod
    def settings_for(cls, ours: Ours) -> dict[str, Any]:
        """The nearest config.json to a model. Reading it back tells whether it is that model's."""
        sizes = ours.config.resolved()
        return (
            {"model_type": cls.model_type, "architectures": [cls.architectures[0]]}
            | {key: allowed[0] for key, allowed in cls.only.items()}
            | {theirs: getattr(sizes, key) for key, theirs in cls.keys.items()}
            | cls.write(ours)
        )

    def read(self) -> Options:
        """Our keys that no table gives, such as the encoding."""
        raise NotImplementedError

    @classmethod
    def write(cls, ours: Ours) -> dict[str, Any]:
        """The reverse of `read` and `sizes`."""
        raise NotImplementedError

    def sizes(self) -> tuple[int, int]:
        """The size of the vocabulary, and the training length."""
        return self.get(int, "vocab_size"), self.get(int, "max_position_embeddings")

    def stores_bias(self, module: str) -> bool:
        """Our models have biases everywhere or nowhere. Those that the files lack are zeros."""
        return True

    def names_in(self, layer: int | None) -> dict[str, str]:
        """`names` for the layer of this number, in a family whose layers are not all alike."""
        return self.names

    def joined_tensors(self) -> dict[str, dict[str, int]]:
        """Tensors that a file may hold joined, or cut at other rows: under the whole's name, each part's rows."""
        return {}

    def tensor_name(self, weight: str) -> str | None:
        """The tensor for one of our weights, if it is not named after the weight's module."""
        return self.names.get(weight)

    def code(self) -> dict[str, bytes]:
        """The Python files that transformers needs beside the weights, by name."""
        return {}

    def place(self, name: str, usual: Place) -> Place:
        """Where a weight lies, for a family that does not store it as torch's own layers do."""
        return usual

    def new_model(self) -> Model:
        return self.model_class(self.config, self.vocab_size, self.train_length, jax.random.key(0))

    def inherited(self) -> dict[str, Any]:
        """What a run that starts from it has by default, beside its `model` section and its tokenizer."""
        return {}

    def get(self, kind: Any, key: str) -> Any:
        """A setting as this type. One that may be None may also be missing."""
        is_optional = type(None) in typing.get_args(kind)
        require(is_optional or self.settings.get(key) is not None, f"config.json has no {key}")
        return values.convert(kind, self.settings.get(key), key)

    def choice(self, key: str, meanings: Mapping[str, str]) -> str:
        """Our word for a setting."""
        self.require_among(key, list(meanings))
        return meanings[self.get(str, key)]

    def require_among(self, key: str, allowed: Sequence[Any]) -> None:
        value = self.settings.get(key)
        require(value is None or value in allowed, f"the setting {key}={value!r} is not supported")

    def _refuse_the_unsupported(self) -> None:
        for name in self.get(tuple[str, ...] | None, "architectures") or ():
            require(name in self.architectures, f"the architecture {name} is not supported")
        never = {key: [False, {}] for key in _NEVER_SET if key not in self.defaults}
        for key, allowed in (never | {"is_causal": [self.fixed.get("causal", True)]} | self.only).items():
            self.require_among(key, allowed)


def their_word(ours: str, meanings: Mapping[str, str]) -> str:
    """The reverse of `Family.choice`. Where they have no word for it, any will do: reading back finds that out."""
    return next((theirs for theirs, meaning in meanings.items() if meaning == ours), next(iter(meanings)))


# The keys of config.json for the sizes of a model, as most families name them.
SIZE_KEYS = {
    "layers": "num_hidden_layers",
    "width": "hidden_size",
    "heads": "num_attention_heads",
    "mlp_width": "intermediate_size",
}

# `model.mlp` for each activation of transformers, in an MLP without a gate and with one.
PLAIN_MLPS = {"gelu_pytorch_tanh": "gelu", "gelu_new": "gelu", "gelu_fast": "gelu"} | {
    "gelu": "exact_gelu",
    "relu2": "squared_relu",
}
GATED_MLPS = {"silu": "swiglu", "swish": "swiglu", "gelu_pytorch_tanh": "geglu", "gelu_new": "geglu"}
