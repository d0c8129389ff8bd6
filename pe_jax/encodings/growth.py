"""How an encoding that depends on the total length follows a text as it is generated.

Dynamic NTK does as in transformers: the prompt is rotated for its own length, and each later token for the length
that it makes. Any other such encoding is fixed for its original length, then for twice that, and so on, and the
text is read again at each change. For LongRoPE, that is how transformers runs a Phi-3.
"""

import bisect
import dataclasses
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

from pe_jax.encodings.base import Encoding
from pe_jax.encodings.compose import Compose
from pe_jax.encodings.rope import RoPE
from pe_jax.encodings.scalings import DynamicNTK


class Stage(NamedTuple):
    """A form of an encoding, and the greatest length of a text that it serves."""

    encoding: Encoding
    holds_until: int


def stage(encoding: Encoding, prompt_length: int, length: int, total: int) -> Stage:
    """What serves a text that has grown from `prompt_length` to `length` tokens.

    No text grows past `total` tokens. That bounds the tables that are made, and changes no output.

    >>> from pe_jax.encodings.scalings import Linear
    >>> grown = stage(RoPE(scaling=Linear(original_length=8)), 5, 20, 100)
    >>> grown.encoding.scaling.length, grown.holds_until
    (32, 32)
    """
    if type(encoding) is Compose:
        parts = [stage(part, prompt_length, length, total) for part in encoding.parts]
        return Stage(Compose(*(part.encoding for part in parts)), min(part.holds_until for part in parts))
    if type(encoding) is RoPE and isinstance(encoding.scaling, DynamicNTK):
        scaling = encoding.scaling.at_length(prompt_length)
        stop = max(total, scaling.length or 0)
        return Stage(_GrowingRoPE(encoding.base, encoding.layout, encoding.fraction, scaling, stop), total)
    fixed_for = _original_length(encoding, total)
    while fixed_for < length:
        fixed_for *= 2
    return Stage(encoding.at_length(fixed_for), min(fixed_for, total))


def _original_length(encoding: Encoding, total: int) -> int:
    """The greatest length, up to `total`, for which the encoding is what it is for one token."""
    shortest = encoding.at_length(1)
    return bisect.bisect_left(range(1, total + 1), True, key=lambda n: encoding.at_length(n) != shortest)


@dataclasses.dataclass(frozen=True)
class _GrowingRoPE(RoPE):
    """Past the length that its scaling is fixed for, position p has the frequencies of p + 1 tokens.

    Attributes:
        stop: The number of positions.
    """

    stop: int = 0

    shift_invariant = False

    @property
    def max_length(self) -> int:
        return self.stop

    def _cos_sin(self, positions: Int[Array, "*N"], width: int) -> tuple[Array, Array]:
        fixed_cos, fixed_sin = super()._cos_sin(positions, width)
        start = super().max_length or 0
        if start >= self.stop:
            return fixed_cos, fixed_sin
        angles = np.stack(
            [p * self.at_length(p + 1)._angles_by_channel(width) for p in range(start, self.stop)]
        )
        table = jnp.asarray(angles % (2 * np.pi), jnp.float32)
        later_angles = table[jnp.clip(positions - start, 0, len(table) - 1)]
        is_later = (positions >= start)[..., None]
        cos = jnp.where(is_later, jnp.cos(later_angles), fixed_cos)
        sin = jnp.where(is_later, jnp.sin(later_angles), fixed_sin)
        return cos, sin
