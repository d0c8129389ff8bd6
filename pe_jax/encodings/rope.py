"""Rotary position embeddings."""

import dataclasses
from collections.abc import Mapping
from typing import Any, Self

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int

from pe_jax.encodings import angles, hf
from pe_jax.encodings.base import Context, Encoding, Params
from pe_jax.encodings.checks import integers
from pe_jax.encodings.compose import Composite
from pe_jax.encodings.limits import check_positions
from pe_jax.encodings.scalings import Scaling
from pe_jax.errors import require, require_choice


@dataclasses.dataclass(frozen=True)
class RoPE(Encoding):
    """Rotates pairs of channels of queries and keys (Su et al. 2021, arXiv 2104.09864).

    With r rotated channels, pair i turns by position * base^(-2i / r).

    Attributes:
        base: The slowest frequency is nearly 1 / base.
        layout: "half" pairs channels (i, i + r/2), as Llama does; "interleaved" pairs (2i, 2i + 1), as GPT-J;
            "half_swapped" pairs (i + r/2, i), which turns them the other way, as nanochat.
        fraction: The first r = int(D * fraction) channels rotate, and the rest pass through.
        scaling: One of `pe.scalings`, which changes the frequencies to suit a longer context.
    """

    base: float = 10_000.0
    layout: str = "half"
    fraction: float = 1.0
    scaling: Scaling | None = None

    def __post_init__(self) -> None:
        require(self.base > 0, f"RoPE's base must be positive, not {self.base}")
        require(0 < self.fraction <= 1, f"RoPE's fraction must be in (0, 1], not {self.fraction}")
        require_choice("layout", self.layout, ("half", "interleaved", "half_swapped"))
        require(
            self.scaling is None or isinstance(self.scaling, Scaling),
            f"RoPE's scaling must be an instance such as pe.scalings.Linear(4), not {self.scaling!r}",
        )

    @classmethod
    def from_hf(
        cls, config: Mapping[str, Any], *, layer_type: str | None = None, layout: str | None = None
    ) -> Self:
        """The RoPE of a Hugging Face `config.json`, in the schema of transformers 4 or 5.

        Args:
            config: The file's contents. Without a `model_type`, the layout is "half".
            layer_type: Such as "full_attention". It chooses where a model has more than one RoPE.
            layout: No config states it. It follows from a known `model_type`, and any other needs it.

        Returns:
            The encoding of the layers that rotate.

        Example:
            >>> RoPE.from_hf({"rope_theta": 5e5, "rope_scaling": {"type": "linear", "factor": 4}}).scaling.factor
            4.0
        """
        return cls(**hf.rope_options(config, layer_type, layout))

    @property
    def max_length(self) -> int | None:
        return None if self.scaling is None else self.scaling.max_length

    def at_length(self, length: int) -> Self:
        return dataclasses.replace(self, scaling=self.scaling and self.scaling.at_length(length))

    def frequencies(self, pairs: int) -> Float[np.ndarray, "pairs"]:
        """How fast each pair of channels turns, after any scaling.

        Args:
            pairs: How many pairs rotate.

        Returns:
            Radians a token, in float64, fastest first.

        Example:
            >>> RoPE(base=100).frequencies(2).tolist()
            [1.0, 0.1]
        """
        return (self.scaling.frequencies if self.scaling else angles.geometric)(self.base, pairs)

    def query(self, params: Params, q: Array, positions: Array, context: Context) -> Array:
        return self._rotate(q, positions)

    def key(self, params: Params, k: Array, positions: Array, context: Context) -> Array:
        return self._rotate(k, positions)

    def _angles_by_channel(self, width: int) -> Float[np.ndarray, "width"]:
        """Each channel's angle at position 1. A pair's first gets the negative, so both are x cos + partner sin."""
        rotated = int(width * self.fraction)
        frequencies = self.frequencies(rotated // 2)
        sign = -1 if self.layout == "half_swapped" else 1
        pairs = np.stack([-frequencies, frequencies], axis=1 if self.layout == "interleaved" else 0)
        return np.pad(sign * pairs.ravel(), (0, width - rotated))

    def _cos_sin(self, positions: Int[Array, "*N"], width: int) -> tuple[Array, Array]:
        return angles.cos_sin(positions, self._angles_by_channel(width))

    def _rotate(self, x: Float[Array, "*N D"], positions: Int[Array, "*#N"]) -> Float[Array, "*N D"]:
        width = x.shape[-1]
        rotated = int(width * self.fraction)
        require(
            rotated > 0 and rotated % 2 == 0,
            f"RoPE rotates pairs of channels, but a fraction of {self.fraction} of {width} is {rotated}",
        )
        in_halves = self.layout != "interleaved"
        gap = rotated // 2 if in_halves else 1
        cos, sin = self._cos_sin(positions, width)
        if self.scaling and self.scaling.amplitude != 1:
            gain = np.where(np.arange(width) < rotated, self.scaling.amplitude, 1).astype(np.float32)
            cos, sin = (table * gain.reshape(*[1] * positions.ndim, width) for table in (cos, sin))

        # Rolls rather than strided slices, which a TPU kernel cannot hold.
        partner = jnp.roll(x, gap, axis=-1)
        if 2 * gap != width:
            channel = lax.broadcasted_iota(jnp.int32, x.shape, x.ndim - 1)
            is_first = channel < gap if in_halves else channel & 1 == 0
            partner = jnp.where(is_first, jnp.roll(x, -gap, axis=-1), partner)
        return x * cos + partner * sin


def rope(
    x: Float[Array, "... T H D"],
    positions: Int[Array, "... T"],
    *,
    base: float = 10_000.0,
    layout: str = "half",
    fraction: float = 1.0,
    scaling: Scaling | None = None,
) -> Float[Array, "... T H D"]:
    """Applies `RoPE` to queries or keys, for any attention function.

    Args:
        x: The queries or the keys.
        positions: Each token's position, as an integer that fits in int32.
        base: The slowest frequency is nearly 1 / base.
        layout: Which channels are paired, as in `RoPE`.
        fraction: The share of the channels that rotate.
        scaling: One of `pe.scalings`.

    Returns:
        The rotated vectors, in the shape and dtype of `x`.

    Example:
        >>> x = jnp.array([[[1.0, 0.0]]])
        >>> [round(c, 4) for c in rope(x, jnp.array([1]))[0, 0].tolist()]  # (cos 1, sin 1)
        [0.5403, 0.8415]
    """
    x, positions = jnp.asarray(x), integers("positions", positions)
    angles.check_heads_and_positions(x, positions)
    encoding = RoPE(base, layout, fraction, scaling)
    check_positions(encoding, positions)
    return encoding._rotate(x.astype(jnp.float32), angles.over_heads(positions, x.ndim)).astype(x.dtype)


def with_scaling(encoding: Encoding, scaling: Scaling) -> Encoding:
    """`encoding`, with this scaling in place of its own in each `RoPE` that it holds."""
    if isinstance(encoding, Composite):
        return encoding.mapped(lambda part: with_scaling(part, scaling))
    return dataclasses.replace(encoding, scaling=scaling) if isinstance(encoding, RoPE) else encoding
