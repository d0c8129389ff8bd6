"""Tiles of a dense mask or bias, which is read where it lies and never broadcast."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int, Shaped


class Window(NamedTuple):
    """Where a tile lies in [B, H, T, S]."""

    dense_index: Int[Array, "lanes R 2"]  # each head's example, and its number among this call's heads
    first_row: Int[Array, ""]
    first_col: Int[Array, ""]
    height: int
    width: int

    def read(self, x: Shaped[Array, "#B #H #T #S"]) -> Shaped[Array, "lanes R*T S"]:
        numbers = lax.GatherDimensionNumbers((2, 3), (0, 1), (0, 1, 2, 3))
        sizes = 1, 1, 1 if x.shape[2] == 1 else self.height, 1 if x.shape[3] == 1 else self.width
        tile = lax.gather(x, self._corners(x), numbers, sizes, mode="promise_in_bounds")
        return lax.collapse(jnp.broadcast_to(tile, (*tile.shape[:2], self.height, self.width)), 1, 3)

    def add(self, total: Float[Array, "#B #H #T #S"], tile: Float[Array, "lanes R*T S"]) -> Array:
        """The transpose of `read`."""
        tile = tile.reshape(*self.dense_index.shape[:2], self.height, self.width)
        tile = tile.sum([axis for axis in (2, 3) if total.shape[axis] == 1], keepdims=True)
        numbers = lax.ScatterDimensionNumbers((2, 3), (0, 1), (0, 1, 2, 3))
        return lax.scatter_add(total, self._corners(total), tile, numbers, mode="promise_in_bounds")

    def _corners(self, x: Array) -> Int[Array, "lanes R 4"]:
        place = jnp.broadcast_to(jnp.stack([self.first_row, self.first_col]), self.dense_index.shape)
        is_shared = np.array([[[size == 1 for size in x.shape]]])
        return jnp.where(~is_shared, jnp.concatenate([self.dense_index, place], axis=2), 0)
