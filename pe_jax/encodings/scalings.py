"""Ways to stretch RoPE's frequencies over a longer context. docs/reference/long-context.md compares them.

Below, w_i = base^(-2i / r) is the frequency of pair i, s the factor, L the original length and n the length.
"""

import abc
import dataclasses
import math
from typing import Self

import numpy as np
from jaxtyping import Float

from pe_jax.encodings.angles import geometric
from pe_jax.errors import require, require_positive
from pe_jax.values import BY_LENGTH

__all__ = ["NTK", "DynamicNTK", "Linear", "Llama3", "LongRoPE", "Proportional", "YaRN"]


@dataclasses.dataclass(frozen=True)
class Scaling(abc.ABC):
    """Base class of the scalings."""

    @abc.abstractmethod
    def frequencies(self, base: float, count: int) -> Float[np.ndarray, "count"]:
        """The frequency of each rotated pair, in float64."""

    @property
    def amplitude(self) -> float:
        """What multiplies the rotated channels of both queries and keys. Logits gain its square."""
        return 1.0

    @property
    def max_length(self) -> int | None:
        """For a scaling that depends on the total length, the most that it is fixed for."""
        return None

    def at_length(self, length: int) -> Self:
        """This scaling, fixed for `length` tokens. It keeps nothing of any earlier length."""
        return self


@dataclasses.dataclass(frozen=True)
class _Stretch(Scaling):
    """A scaling by a factor. Until `at_length` sets the length, that counts as the original one."""

    factor: float | None = None
    original_length: int | None = None
    length: int | None = dataclasses.field(default=None, kw_only=True, metadata=BY_LENGTH)

    def __post_init__(self) -> None:
        name = type(self).__name__
        require_positive(name, self, "factor", "original_length", "length")
        require(
            self.original_length or not (self._follows_length or self._needs_original_length),
            f"{name} needs original_length, the length that the model was first trained at"
            + ("" if self._needs_original_length else ", or a factor"),
        )
        require(self._follows_length or self.length is None, f"{name} with a factor has no use for a length")

    @property
    def max_length(self) -> int | None:
        return max(self.length or 0, self._original) if self._follows_length else None

    def at_length(self, length: int) -> Self:
        return dataclasses.replace(self, length=max(length, self._original)) if self._follows_length else self

    @property
    def _follows_length(self) -> bool:
        return self.factor is None

    @property
    def _needs_original_length(self) -> bool:
        return True

    @property
    def _original(self) -> int:
        return self.original_length or 1

    @property
    def _growth(self) -> float:
        return max((self.length or 0) / self._original, 1.0)

    @property
    def _factor(self) -> float:
        return self.factor or self._growth


@dataclasses.dataclass(frozen=True)
class Linear(_Stretch):
    """Position interpolation: w_i / s.

    Attributes:
        factor: s, how many times longer the context becomes. None: n / L.
        original_length: L, the length that the model was trained at before any scaling.
        length: n, which `at_length` sets.
    """

    _needs_original_length = False

    def frequencies(self, base: float, count: int) -> np.ndarray:
        return geometric(base, count) / self._factor


@dataclasses.dataclass(frozen=True)
class NTK(_Stretch):
    """Raises the base to base * s^(r / (r - 2)): the fastest pair stays, and the slowest slows by s.

    Attributes:
        factor: s, how many times longer the context becomes. None: n / L.
        original_length: L, the length that the model was trained at before any scaling.
        length: n, which `at_length` sets.
    """

    _needs_original_length = False

    def frequencies(self, base: float, count: int) -> np.ndarray:
        return _raised_base(base, count, self._factor)


@dataclasses.dataclass(frozen=True)
class DynamicNTK(_Stretch):
    """`NTK` by s * n / L - (s - 1), which is 1 up to the original length.

    Attributes:
        factor: s, how many times longer the context becomes. None: 1.
        original_length: L, the length that the model was trained at before any scaling.
        length: n, which `at_length` sets.
    """

    _follows_length = True

    def frequencies(self, base: float, count: int) -> np.ndarray:
        return _raised_base(base, count, 1 + (self.factor or 1.0) * (self._growth - 1))


@dataclasses.dataclass(frozen=True)
class YaRN(_Stretch):
    """Interpolates the slow pairs, keeps the fast ones, and sharpens attention (Peng et al. 2023).

    Attributes:
        factor: s, how many times longer the context becomes. None: n / L.
        original_length: L, the length that the model was trained at before any scaling.
        length: n, which `at_length` sets.
        beta_fast: A pair that turns this many times in L tokens is kept.
        beta_slow: One that turns this few times is divided by s. Between, the blend is linear in i.
        truncate: Whether the blend starts and ends at whole pairs.
        attention_factor: The `amplitude`. None: 1 + 0.1 ln s.
    """

    beta_fast: float = 32.0
    beta_slow: float = 1.0
    truncate: bool = True
    attention_factor: float | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        require_positive("YaRN", self, "beta_slow", "attention_factor")
        require(self.beta_fast >= self.beta_slow, "YaRN's beta_fast cannot be less than its beta_slow")

    @property
    def amplitude(self) -> float:
        return self.attention_factor or 1 + 0.1 * math.log(max(self._factor, 1.0))

    def frequencies(self, base: float, count: int) -> np.ndarray:
        require(base > 1, f"YaRN needs a base above 1, not {base}")
        low, high = (
            count * math.log(self._original / (2 * math.pi * turns), base)
            for turns in (self.beta_fast, self.beta_slow)
        )
        if self.truncate:
            low, high = math.floor(low), math.ceil(high)
        low, high = max(low, 0), min(high, 2 * count - 1)
        return _blend(geometric(base, count), self._factor, (np.arange(count) - low) / (high - low or 1e-3))


@dataclasses.dataclass(frozen=True)
class Llama3(_Stretch):
    """Like `YaRN`, but the blend is linear in the number of turns, and attention is not sharpened.

    Attributes:
        factor: s, how many times longer the context becomes. None: n / L.
        original_length: L, the length that the model was trained at before any scaling.
        length: n, which `at_length` sets.
        low_freq_factor: A pair that turns this few times in L tokens is divided by s.
        high_freq_factor: One that turns this many times is kept.
    """

    low_freq_factor: float = 1.0
    high_freq_factor: float = 4.0

    def __post_init__(self) -> None:
        super().__post_init__()
        require(
            0 < self.low_freq_factor < self.high_freq_factor,
            "Llama3 needs 0 < low_freq_factor < high_freq_factor",
        )

    def frequencies(self, base: float, count: int) -> np.ndarray:
        plain = geometric(base, count)
        turns, low, high = plain * self._original / (2 * math.pi), self.low_freq_factor, self.high_freq_factor
        return _blend(plain, self._factor, (high - turns) / (high - low))


@dataclasses.dataclass(frozen=True)
class LongRoPE(_Stretch):
    """Divides each pair by a factor of its own, found by search (Ding et al. 2024).

    Attributes:
        factor: s, how many times longer the context becomes. None: n / L.
        original_length: L, the length that the model was trained at before any scaling.
        length: n, which `at_length` sets.
        short_factor: The divisors while n is at most L.
        long_factor: The divisors, at every position, once n exceeds L.
        attention_factor: The `amplitude`. None: sqrt(1 + ln s / ln L).
    """

    short_factor: tuple[float, ...] = ()
    long_factor: tuple[float, ...] = ()
    attention_factor: float | None = None

    _follows_length = True

    def __post_init__(self) -> None:
        super().__post_init__()
        require_positive("LongRoPE", self, "attention_factor")
        require(self._original > 1, "LongRoPE's original_length must be above 1")
        for name in ("short_factor", "long_factor"):
            object.__setattr__(self, name, factors := tuple(getattr(self, name)))  # a list cannot be hashed
            require(factors and min(factors) > 0, f"LongRoPE needs {name}, a positive number for each pair")

    @property
    def amplitude(self) -> float:
        return self.attention_factor or math.sqrt(1 + math.log(max(self._factor, 1.0), self._original))

    def frequencies(self, base: float, count: int) -> np.ndarray:
        given = len(self.short_factor), len(self.long_factor)
        require(
            given == (count, count),
            f"LongRoPE has {given[0]} short and {given[1]} long factors for {count} rotated pairs",
        )
        return geometric(base, count) / np.array(self.long_factor if self._growth > 1 else self.short_factor)


@dataclasses.dataclass(frozen=True)
class Proportional(Scaling):
    """p-RoPE: the fastest pairs turn as usual, and the others not at all (Barbero et al. 2024).

    RoPE's own `fraction` differs: it squeezes the whole range of frequencies into the channels that turn.

    Attributes:
        keep: The share of pairs that turn, p.
        factor: Divides their frequencies, as `Linear` does.
    """

    keep: float = 0.75
    factor: float = 1.0

    def __post_init__(self) -> None:
        require(0 <= self.keep <= 1, f"Proportional's keep must be in [0, 1], not {self.keep}")
        require_positive("Proportional", self, "factor")

    def frequencies(self, base: float, count: int) -> np.ndarray:
        return np.where(np.arange(count) < int(self.keep * count), geometric(base, count) / self.factor, 0.0)


SCALINGS: dict[str, type[Scaling]] = {
    "linear": Linear,
    "ntk": NTK,
    "dynamic": DynamicNTK,
    "yarn": YaRN,
    "llama3": Llama3,
    "longrope": LongRoPE,
    "proportional": Proportional,
}


def _raised_base(base: float, count: int, factor: float) -> np.ndarray:
    return geometric(base, count) / factor ** np.linspace(0, 1, count)


def _blend(frequencies: np.ndarray, factor: float, share: np.ndarray) -> np.ndarray:
    """Moves each frequency this share of the way to its interpolated value."""
    return frequencies * (1 + np.clip(share, 0, 1) * (1 / factor - 1))
