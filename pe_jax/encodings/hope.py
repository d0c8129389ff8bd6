"""RoPE without its slow frequencies."""

import dataclasses
from typing import Self

import numpy as np
from jaxtyping import Float

from pe_jax.encodings import angles
from pe_jax.encodings.limits import LONGEST, require_at_most
from pe_jax.encodings.rope import RoPE
from pe_jax.errors import require

_USUAL_LENGTH = 1024


@dataclasses.dataclass(frozen=True)
class HoPE(RoPE):
    """RoPE that leaves unturned the pairs which complete no turn in training (Chen et al. 2024, arXiv 2410.21216).

    A longer text would show those pairs new angles. Pair i turns if base^(-2i / r) >= 2 pi / length, so this is
    p-RoPE with p set by the training length. It also has RoPE's options, and a scaling changes the pairs that turn.

    Attributes:
        length: The training length. None leaves it to the first `at_length`, which a run calls with its own.
            Until then it counts as 1,024.

    Example:
        >>> int(np.count_nonzero(HoPE(length=128).frequencies(16)))
        6
    """

    length: int | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        require_at_most("hope", self, length=LONGEST)
        require(self.length is None or self.length > 0, f"HoPE's length must be positive, not {self.length}")

    def at_length(self, length: int) -> Self:
        return dataclasses.replace(super().at_length(length), length=self.length or length)

    def frequencies(self, pairs: int) -> Float[np.ndarray, "pairs"]:
        completes_a_turn = angles.geometric(self.base, pairs) * (self.length or _USUAL_LENGTH) >= 2 * np.pi
        return np.where(completes_a_turn, super().frequencies(pairs), 0.0)
