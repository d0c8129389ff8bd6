"""Made-up images whose class is a direction and a distance, so that only position can tell it."""

import dataclasses
import functools
import itertools

import numpy as np

from pe_jax.data.images import Item, Pixels, Size
from pe_jax.data.prepared import splits
from pe_jax.encodings.limits import require_at_most
from pe_jax.errors import require, require_positive
from pe_jax.tasks.images import Images, PatchConfig

_DIRECTIONS = {"above": (-1, 0), "below": (1, 0), "left": (0, -1), "right": (0, 1)}
_NEAR, _FAR = 1, 3
STEPS = {
    f"{distance} {name}": (distance * down, distance * across)
    for distance, (name, (down, across)) in itertools.product((_NEAR, _FAR), _DIRECTIONS.items())
}
RED, GREEN, BLUE = 1, 2, 3
_COLOURS = 160 * np.eye(4, 3, -1, np.uint8)  # black, and then those
_CELLS_A_PAIR = 12


@dataclasses.dataclass(frozen=True)
class CompassConfig(PatchConfig):
    size: tuple[int, ...] = (24,)
    examples: int = 2**14  # to train on
    held_out: int = 512  # for validation, and for the test

    def __post_init__(self) -> None:
        super().__post_init__()
        require_positive("task", self, "examples", "held_out")
        require_at_most("task", self, examples=2**22, held_out=2**20)


class Compass(Images):
    """Each red patch has a blue one at the same step from it, and that step is the class. Green ones are clutter.

    A larger image is a larger canvas: it has more pairs, as densely, and the steps stay as they are.
    """

    Config = CompassConfig
    unused_keys = (*Images.unused_keys, "path", "hold_out_every")
    files = ()
    classes = tuple(STEPS)

    @functools.cached_property
    def items(self) -> list[Item]:
        counts = self.config.examples, self.config.held_out, self.config.held_out
        return [
            Item(
                splits.NAMES[split], label, functools.partial(draw, (split, number), label, self.config.patch)
            )
            for split, count in enumerate(counts)
            for number, label in zip(range(count), itertools.cycle(STEPS))
        ]

    @property
    def recipe(self) -> object:
        return self.config.patch, self.config.examples, self.config.held_out

    def check_size(self, size: Size) -> None:
        least = (_FAR + 1) * self.config.patch
        require(min(size) >= least, f"task=compass needs images of {least} pixels or more on each side")


def draw(seed: tuple[int, int], label: str, patch: int, size: Size) -> Pixels:
    """Every class has as many patches of each colour, so counting them tells nothing."""
    rng, (down, across) = np.random.default_rng([*seed, *size]), STEPS[label]
    cells = np.zeros((size[0] // patch, size[1] // patch), np.int8)
    (rows, columns), wanted = cells.shape, cells.size // _CELLS_A_PAIR
    left = wanted
    for place in rng.permutation(cells.size).tolist():
        row, column = divmod(place, columns)
        other = row + down, column + across
        if 0 <= other[0] < rows and 0 <= other[1] < columns and not (cells[row, column] or cells[other]):
            cells[row, column], cells[other] = RED, BLUE
            if not (left := left - 1):
                break
    cells.flat[rng.choice(np.flatnonzero(cells == 0), wanted, replace=False)] = GREEN
    return _COLOURS[cells].repeat(patch, 0).repeat(patch, 1) + rng.integers(
        96, size=(*size, 3), dtype=np.uint8
    )
