"""The mixers and convolutions that an entry of a pattern may name, and their options, as in `delta(key_dim=96)`."""

import dataclasses
import re
from typing import Any, ClassVar, Self

from pe_jax import values
from pe_jax.encodings.limits import require_at_most
from pe_jax.errors import require, require_positive

LONGEST_CONVOLUTION = 2**10


@dataclasses.dataclass(frozen=True)
class Options:
    """Base class of the options of one part of a layer."""

    name: ClassVar[str]

    def __str__(self) -> str:
        stated = [
            f"{field.name}={getattr(self, field.name)}"
            for field in dataclasses.fields(self)
            if getattr(self, field.name) != field.default
        ]
        return f"{self.name}({', '.join(stated)})" if stated else self.name

    def _check_convolution(self, option: str) -> None:
        size = getattr(self, option)
        require(
            2 <= size <= LONGEST_CONVOLUTION,
            f"{self.name}.{option} must be from 2 to {LONGEST_CONVOLUTION:,}, not {size}",
        )


@dataclasses.dataclass(frozen=True)
class MixerOptions(Options):
    """Those of a mixer that takes the place of attention.

    Attributes:
        pre_norm: Whether the layer's norms come before its branches, whatever `model.block` says of other layers.
    """

    pre_norm: bool = False

    def resolved(self, heads: int, head_width: int) -> Self:
        """With the sizes that were left to the model's attention filled in."""
        return self


@dataclasses.dataclass(frozen=True)
class Delta(MixerOptions):
    """Gated DeltaNet.

    Attributes:
        heads: How many states it keeps. By default `model.heads`.
        key_heads: How many heads of queries and keys those share. By default one each.
        key_dim: The width of a query and a key. By default that of attention's heads.
        value_dim: The width of a value. By default `key_dim`.
        conv: How many tokens the convolutions of queries, keys and values mix.
        max_beta: The strongest correction. At 1 a token can overwrite a value, and at 2 it can reflect the state.
    """

    name = "delta"

    heads: int | None = None
    key_heads: int | None = None
    key_dim: int | None = None
    value_dim: int | None = None
    conv: int = 4
    max_beta: float = 1.0

    def __post_init__(self) -> None:
        require_positive(self.name, self, "heads", "key_heads", "key_dim", "value_dim", "max_beta")
        require_at_most(self.name, self, heads=2**10, key_dim=2**12, value_dim=2**12, max_beta=2)
        self._check_convolution("conv")
        require(
            not (self.heads and self.key_heads and self.heads % self.key_heads),
            f"{self.name}.heads={self.heads} is not a multiple of {self.name}.key_heads={self.key_heads}",
        )

    def resolved(self, heads: int, head_width: int) -> Self:
        heads, key_dim = self.heads or heads, self.key_dim or head_width
        return dataclasses.replace(
            self,
            heads=heads,
            key_heads=self.key_heads or heads,
            key_dim=key_dim,
            value_dim=self.value_dim or key_dim,
        )


@dataclasses.dataclass(frozen=True)
class KDA(Delta):
    """Kimi's delta attention, which has the options of `Delta`."""

    name = "kda"


@dataclasses.dataclass(frozen=True)
class GatedConv(MixerOptions):
    """LFM2's gated convolution.

    Attributes:
        size: How many tokens it mixes.
    """

    name = "gated_conv"

    size: int = 3

    def __post_init__(self) -> None:
        self._check_convolution("size")


@dataclasses.dataclass(frozen=True)
class Canon(Options):
    """Canon's residual convolutions.

    Attributes:
        sites: Any of A (the mixer's input), B (queries, keys and values), C (the MLP's input) and D (its hidden layer).
        size: How many tokens each mixes.
    """

    name = "canon"

    sites: str = "ABCD"
    size: int = 4

    def __post_init__(self) -> None:
        sites = "".join(sorted(self.sites.upper()))
        require(
            sites and re.fullmatch("A?B?C?D?", sites),
            f"canon.sites must be some of the letters ABCD, each once, not {self.sites!r}",
        )
        object.__setattr__(self, "sites", sites)
        self._check_convolution("size")


PARTS: dict[str, type[Options]] = {cls.name: cls for cls in (Delta, KDA, GatedConv, Canon)}

_TERM = re.compile(rf"(?is)({'|'.join(PARTS)})\s*(?:\((.*)\))?")


def parse(term: str) -> Any:
    """The options that a term of an entry states, or None if it names none of `PARTS`."""
    if not (match := _TERM.fullmatch(term)):
        return None
    name = match[1].lower()
    pairs = [option.partition("=") for option in values.split(match[2] or "") if option]
    require(all(equals for _, equals, _ in pairs), f"write the options of {term!r} as name=value")
    stated = {key.strip(): value.strip() for key, _, value in pairs}
    require(len(stated) == len(pairs), f"{term!r} has an option twice")
    return values.build(PARTS[name], stated, f"{name}.")
