"""The shape of a model."""

import dataclasses
import logging
from collections.abc import Iterable
from typing import Any, Self

from pe_jax.encodings import parse
from pe_jax.encodings.limits import WIDEST, require_at_most
from pe_jax.errors import require, require_choice, require_positive
from pe_jax.kernels.checks import contract
from pe_jax.kernels.dispatch import CHECKED, IMPLEMENTATIONS
from pe_jax.kernels.tokens import FARTHEST
from pe_jax.models.pattern import Entry, LayerKind, entries, period
from pe_jax.models.remat import POLICIES
from pe_jax.models.variants import LAYOUTS, MLPS

log = logging.getLogger(__name__)

MOST_LAYERS = 10_000
DTYPES = "float32", "bfloat16"

_CHOICES: dict[str, Iterable[str]] = {
    "block": LAYOUTS,
    "mlp": MLPS,
    "norm": ("rms", "layer", "offset_rms"),
    "embedding": ("plain", "scaled", "normed"),
    "output": ("plain", "transformed"),
    "dtype": DTYPES,
}

# The keys that only attention reads.
_OF_ATTENTION = "qk_norm", "attention_scale", "attention_soft_cap", "sinks", "attention_dropout"


def _is_orderless(entry: Entry) -> bool:
    return entry.encoding == "nope" and not (entry.sizes or entry.mixer or entry.canon)


def _encodings(kind: Any, value: Any, key: str) -> str:
    require(
        isinstance(value, str) or (isinstance(value, list) and all(isinstance(v, str) for v in value)),
        f"{key} is text such as 'rope(base=5e5)', or a list of such, not {value!r}",
    )
    # YAML splits a list at the commas between an encoding's options too. Joining mends that.
    return ", ".join(map(str, entries(value if isinstance(value, str) else ",".join(value))))


def _remat(kind: Any, value: Any, key: str) -> bool | str:
    """True, false, or the name of a policy."""
    word = str(value).lower()
    require_choice(key, word, ("false", "true", *POLICIES))
    return word if word in POLICIES else word == "true"


def _qk_norm(kind: Any, value: Any, key: str) -> bool | str:
    """True normalises each head apart, and "whole" all of a token's heads together."""
    word = str(value).lower()
    require_choice(key, word, ("false", "true", "whole"))
    return word if word == "whole" else word == "true"


@dataclasses.dataclass(frozen=True)
class ModelConfig:
    """The `model` section of a config. docs/reference/config.md describes each key."""

    encoding: str = dataclasses.field(default="pope", metadata={"convert": _encodings})
    window: tuple[int | None, ...] = (None,)
    causal: bool = True
    layers: int = 4
    width: int = 128
    heads: int = 4
    kv_heads: int | None = None
    head_dim: int | None = None
    block: str = "pre_norm"
    mlp: str = "gelu"
    mlp_width: int | None = None
    norm: str = "rms"
    norm_epsilon: float = 1e-6
    bias: bool = False
    qk_norm: bool | str = dataclasses.field(default=False, metadata={"convert": _qk_norm})
    attention_scale: float | None = None
    attention_soft_cap: float | None = None
    sinks: bool = False
    dropout: float = 0.0
    attention_dropout: float = 0.0
    init_scale: float = 0.02
    embedding: str = "plain"
    token_types: int = 0
    special_tokens: tuple[int, ...] = ()
    output: str = "plain"
    logit_soft_cap: float | None = None
    tie_embeddings: bool = True
    dtype: str = "float32"
    remat: bool | str = dataclasses.field(default=False, metadata={"convert": _remat})
    attention: str | None = None

    def __post_init__(self) -> None:
        sizes = "layers", "width", "heads", "kv_heads", "head_dim", "mlp_width", "norm_epsilon", "init_scale"
        require_positive("model", self, *sizes, "attention_scale", "attention_soft_cap", "logit_soft_cap")
        require_at_most(
            "model", self, layers=MOST_LAYERS, width=WIDEST, heads=2**10, head_dim=2**12, mlp_width=2**18
        )
        for name, choices in _CHOICES.items():
            require_choice(f"model.{name}", getattr(self, name), choices)
        require(
            0 <= self.token_types <= 2**10,
            f"model.token_types must be from 0 to 1024, not {self.token_types}",
        )
        require(
            not self.special_tokens or (len(self.special_tokens) == 3 and not self.causal),
            "model.special_tokens are three numbers, for an encoder's mask, first and last tokens",
        )
        if self.attention not in (None, CHECKED):
            require_choice("model.attention", self.attention, IMPLEMENTATIONS)
        _qk_norm(None, self.qk_norm, "model.qk_norm")
        _remat(None, self.remat, "model.remat")
        for name, rate in (("dropout", self.dropout), ("attention_dropout", self.attention_dropout)):
            require(0 <= rate < 1, f"model.{name} must be in [0, 1), not {rate}")
        require(
            self.head_dim or self.width % self.heads == 0,
            f"model.width={self.width} is not a multiple of model.heads={self.heads}",
        )
        require(
            self.heads % self.num_kv_heads == 0,
            f"model.heads={self.heads} is not a multiple of model.kv_heads={self.kv_heads}",
        )
        require(
            self.window and all(window is None or 0 < window <= FARTHEST for window in self.window),
            f"model.window must be positive or null, and at most {FARTHEST:,}, not {list(self.window)}",
        )
        cycle = sum(entry.repeats for entry in entries(self.encoding))
        for name, count in (("encoding", cycle), ("window", len(self.window))):
            require(
                self.layers % count == 0,
                f"model.{name} repeats every {count} layers, which does not divide model.layers={self.layers}",
            )
        for entry, window in self._layers():
            require(
                window is None or "window" not in entry.sizes,
                f"model.window cannot apply to {entry}, which has a window of its own",
            )
        self._check_layers_without_attention()
        if not self.causal and not any(self.window) and all(map(_is_orderless, entries(self.encoding))):
            log.warning(
                "With model.causal=false and no encoding, the model cannot see the order of its tokens."
            )

    @property
    def num_kv_heads(self) -> int:
        return self.kv_heads or self.heads

    @property
    def head_width(self) -> int:
        return self.head_dim or self.width // self.heads

    @property
    def hidden_width(self) -> int:
        """By default an MLP has about 8 x width^2 weights, with a gate or without."""
        return self.mlp_width or (-(-self.width // 24) * 64 if MLPS[self.mlp].is_gate else 4 * self.width)

    def resolved(self) -> Self:
        """With the sizes that were left to their defaults filled in."""
        return dataclasses.replace(
            self, kv_heads=self.num_kv_heads, head_dim=self.head_width, mlp_width=self.hidden_width
        )

    @property
    def code_files(self) -> list[str]:
        """The Python files that `pattern` imports."""
        return sorted({file for entry, _ in self._layers() for file in parse.files(entry.encoding)})

    @property
    def token_inputs(self) -> tuple[str, ...]:
        """The names of the per-token inputs that the model reads."""
        return parse.parse(self._layers()[0][0].encoding).token_inputs

    def pattern(self, length: int) -> tuple[LayerKind, ...]:
        """The shortest run of layers that the model repeats, for sequences of `length` tokens."""
        kinds = []
        for entry, window in self._layers():
            mixer = entry.mixer and entry.mixer.resolved(self.heads, self.head_width)
            kinds.append(entry._replace(mixer=mixer).kind(length, window, self.causal))
        return period(tuple(kinds))

    def enforce_contract(self, length: int) -> None:
        """Raises if an encoding of the user's own breaks the contract, in a layer of this model's sizes."""
        contract.enforce([kind.encoding for kind in self.pattern(length)], self.layer_sizes(length))

    def layer_sizes(self, length: int) -> contract.Sizes:
        return contract.Sizes(self.heads, self.num_kv_heads, self.head_width, self.width, length, self.causal)

    def with_global(self, encoding: str) -> str:
        """The line for `encoding`, with this one added in each layer that attends to the whole sequence."""
        layers = [
            entry._replace(repeats=1, encoding=entry.encoding + f"+{encoding}" * is_global)
            for entry, window in self._layers()
            for is_global in [not (window or entry.mixer or entry.sizes.keys() & {"window", "chunk"})]
        ]
        return ", ".join(map(str, layers))

    def _check_layers_without_attention(self) -> None:
        """Refuses a setting of attention that would reach no layer."""
        attending = [number for number, (entry, _) in enumerate(self._layers()) if not entry.mixer]
        reached = {number % len(self.window) for number in attending}
        require(
            all(window is None or place in reached for place, window in enumerate(self.window)),
            f"model.window={list(self.window)} gives a window to layers of {self.encoding!r} that have no attention",
        )
        for key in _OF_ATTENTION:
            require(
                attending or not getattr(self, key),
                f"model.{key} cannot apply: no layer of {self.encoding!r} has attention",
            )

    def _layers(self) -> list[tuple[Entry, int | None]]:
        """Each layer's entry in `encoding` and, if it has attention, in `window`."""
        cycle = [entry for entry in entries(self.encoding) for _ in range(entry.repeats)]
        layers = ((cycle[n % len(cycle)], self.window[n % len(self.window)]) for n in range(self.layers))
        return [(entry, None if entry.mixer else window) for entry, window in layers]
