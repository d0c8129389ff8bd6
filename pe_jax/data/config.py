"""The `data` section of a config."""

import dataclasses
import re
from typing import Any

from pe_jax import storage, values
from pe_jax.data.prepared import tagging
from pe_jax.data.readers import corpus
from pe_jax.errors import UserError, require, require_choice, require_positive

_BRACKETED = re.compile(r"\[((?:[^][]|\[[^][]*\])*)\]")


def paths(kind: Any, value: Any, key: str) -> str | tuple[str, ...] | None:
    """One path, or a list of several. As text, a list is `[a,b]`, where `[ab]` is a glob."""
    if isinstance(value, str) and (found := _BRACKETED.fullmatch(value)) and re.search("[,/]", value):
        is_name = "://" not in value and storage.path(value).exists()
        value = value if is_name else [each.strip("'\"") for each in values.split(found[1])]
    if not isinstance(value, list | tuple):
        return values.convert(str | None, value, key)
    listed = values.convert(tuple[str, ...], value, key)
    return listed[0] if len(listed) == 1 else listed


@dataclasses.dataclass(frozen=True)
class DataConfig:
    """The `data` section of a config. docs/reference/config.md describes each key."""

    path: str | tuple[str, ...] | None = dataclasses.field(default=None, metadata={"convert": paths})
    weights: tuple[float, ...] | None = None
    validation_path: str | None = None
    hold_out_every: int = 10
    text_field: str = corpus.TEXT_FIELD
    tokenizer: str = "sentencepiece"
    vocab_size: int | None = None
    parser: str | None = None
    tags: str = "parsed"
    cache_dir: str | None = None

    def __post_init__(self) -> None:
        require_positive("data", self, "vocab_size")
        require_choice("data.tags", self.tags, tagging.FORMS)
        require(self.hold_out_every >= 2, f"data.hold_out_every must be 2 or more, not {self.hold_out_every}")
        is_empty = self.path == () or "" in self.paths
        require(not is_empty, "data.path is empty; leave it out to train on Python's standard library")
        if self.weights is not None:
            require(
                len(self.weights) == len(self.paths),
                f"data.weights has {len(self.weights)} numbers, and data.path {len(self.paths)} corpora: "
                "give one for each, as in data.path=[web,books] data.weights=[0.7,0.3]",
            )
            is_positive = min(self.weights, default=0) > 1e-9 * sum(self.weights) > 0
            require(is_positive, f"data.weights must be positive, not {list(self.weights)}")
        if len(self.paths) > 1:
            self.require_unset("each corpus of a mixture has its own validation split", "validation_path")

    @property
    def paths(self) -> tuple[str, ...]:
        return (self.path,) if isinstance(self.path, str) else self.path or ()

    @property
    def corpus(self) -> str | None:
        """`path`, for whatever cannot mix several."""
        if isinstance(self.path, tuple):
            raise UserError(
                "data.path lists several corpora, which only task=language, masked and retrieval mix"
            )
        return self.path

    def origin(self, kind: str) -> dict[str, Any]:
        """What a prepared set records: which tasks it suits, and the settings that cannot change any more."""
        keys = "validation_path", "hold_out_every", "text_field", "tokenizer", "parser"
        return {"kind": kind} | {key: getattr(self, key) for key in keys}

    def require_unset(self, reason: str, *keys: str) -> None:
        """Raises if one of `keys`, which would have no effect, was given a value."""
        for key in keys:
            require(getattr(self, key) == getattr(DataConfig, key), f"data.{key} cannot apply: {reason}")
