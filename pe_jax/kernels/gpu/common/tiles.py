"""From the dot products of a tile to its logits, in the same way for every kernel.

A tile's first axis is always the worker's own tokens. So in the kernel that owns columns it is transposed.
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int, PyTree

from pe_jax.kernels import compat, masks, softmax
from pe_jax.kernels.call import Operands, Options, Reach, Sequence
from pe_jax.kernels.gpu.common import lags, pipeline
from pe_jax.kernels.gpu.common.pairwise import Hook, Terms
from pe_jax.kernels.gpu.common.pipeline import OWN, TILE, Arrays, Pipeline, Ref, Step, Tiling, Worker

plgpu = compat.mosaic_gpu()

LOG2_E = math.log2(math.e)
STRIP = 8  # columns
_TINY = 2.0**-100  # a factor that leaves nothing of any product but an infinite one


class Inputs(NamedTuple):
    """The kernels' arrays. Lengths are multiples of 128, and widths of 64."""

    q: Float[Array, "B T H D"]  # after the `query` hook
    k: Float[Array, "B S H_kv D"]
    v: Float[Array, "B S H_kv D_v"]
    terms: Terms
    table: Float[Array, "H lags"] | None  # from `lags.table`
    slopes: Float[Array, "H"] | None  # from `slopes.of_heads`, in place of a hook
    segments: tuple[Int[Array, "B T"] | None, Int[Array, "B S"] | None]
    reach: Reach  # the rows' own
    dropout_seeds: tuple[Int[Array, "B H T"] | None, Int[Array, "B 1 S"] | None]
    shift: Int[Array, "B"]


@dataclasses.dataclass(frozen=True)
class Plan:
    """What all the kernels of a call know when they are traced."""

    options: Options
    hook: Hook | None
    pipeline: Pipeline

    @property
    def is_plain(self) -> bool:
        """Whether no cap, no hook and no table of lags acts on the tiles."""
        return self.options.soft_cap is None and self.hook is None and lags.horizon(self.options) is None

    @property
    def unit(self) -> float:
        """The logit that a value of 1 from `Tile.logits` stands for.

        On plain tiles, the scale joins the multiplication inside the softmax.
        """
        return self.options.scale if self.options.scale > 0 and self.is_plain else 1.0

    def tiling(self, inputs: Inputs) -> Tiling:
        is_bare = self.is_plain and inputs.slopes is None and not self.options.dropout_rate
        widths = inputs.k.shape[3], inputs.v.shape[3]
        tiling = self.pipeline.tiling(*widths, is_bare, self.options.soft_cap is not None)
        is_crowded = len(inputs.terms.cols) > 3 and sum(widths) > 128  # each of a key's terms takes registers
        return tiling._replace(apart=tiling.apart or is_crowded)


@dataclasses.dataclass(frozen=True)
class Sweep:
    """One kernel's way through the matrix of logits."""

    plan: Plan
    owns_rows: bool  # whether queries stay put while keys stream, or the reverse
    streamed: int  # the tokens in a streamed block

    @property
    def options(self) -> Options:
        return self.plan.options

    @property
    def band(self) -> lags.Band | None:
        reach = lags.horizon(self.options)
        return None if reach is None else lags.Band(self.options, reach, *self.orient(OWN, self.streamed))

    def orient(self, a: Any, b: Any) -> tuple[Any, Any]:
        """Turns (rows, columns) into (own, streamed), and back."""
        return (a, b) if self.owns_rows else (b, a)

    def arrays(self, inputs: Inputs, resident: dict[str, PyTree], channels: dict[str, PyTree]) -> Arrays:
        """Adds to a kernel's own arrays those that `Tile` reads. The channel "logits" has to exist."""
        terms = inputs.terms
        row_seeds, col_seeds = inputs.dropout_seeds
        segments, reach = jax.tree.map(lambda x: x[:, None], (inputs.segments, inputs.reach))
        own, streamed = self.orient(
            {"terms": terms.rows, "segments": segments[0], "keep_seeds": row_seeds, "reach": reach},
            {"terms": terms.cols, "segments": segments[1], "keep_seeds": col_seeds, "reach": None},
        )
        whole = {"terms": terms.head, "shift": inputs.shift, "slopes": inputs.slopes}
        if self.band and inputs.table is not None:
            near = self.band.tiles(inputs.table, inputs.shift)
            whole |= {"table": inputs.table, "near": near if self.owns_rows else near.swapaxes(3, 4)}
        return Arrays(resident | own, channels | {"logits": channels["logits"] | streamed}, whole)

    def launch(
        self, body: Callable[["Tile"], dict[str, PyTree]], inputs: Inputs, arrays: Arrays, **outputs: Any
    ) -> dict[str, PyTree]:
        """Runs `body` over the tiles that the mask leaves. See `pipeline.Launch` for the outputs."""
        rows, cols = (Sequence(None, segments, {}) for segments in inputs.segments)  # type: ignore[arg-type]
        operands = Operands(
            *inputs[:3], {}, rows._replace(reach=inputs.reach), cols, inputs.shift, jnp.int32(0)
        )
        tables = masks.blocks(self.options, operands, *self.orient(self.plan.pipeline.block, self.streamed))
        launch = pipeline.Launch(
            body=lambda worker: body(Tile(self, worker)),
            arrays=arrays,
            spans=pipeline.schedule(*(x if self.owns_rows else x.swapaxes(1, 2) for x in tables)),
            heads=inputs.q.shape[2],
            streamed=self.streamed,
            last_first=self.owns_rows,
            **outputs,
        )
        return self.plan.pipeline.run(launch)


class Logits(NamedTuple):
    """A tile's masked logits, in `Plan.unit`s, and the way back. Only `peak` and `weights` know how to read them."""

    value: Array
    pull_back: Callable[[Array], tuple[Array, Terms]]  # takes their cotangent back through the hook
    room: Array | None  # (1 - tanh) / 2, where they are capped

    def through_cap(self, cotangent: Array) -> Array:
        """Takes what `pull_back` gave on to the scaled products."""
        return cotangent if self.room is None else cotangent * (self.room * (4 - 4 * self.room))


class Tile:
    """A worker's means of scoring its own tokens against a streamed block."""

    def __init__(self, sweep: Sweep, worker: Worker) -> None:
        self.sweep, self.worker, self.shape = sweep, worker, (OWN, sweep.streamed)
        self._head_terms = [ref[worker.head] for ref in worker.whole["terms"]]
        self._slope = None if worker.whole["slopes"] is None else worker.whole["slopes"][worker.head]

    def logits(self, products: Array, step: Step, block: dict[str, PyTree]) -> Logits:
        """`block` is what the channel "logits" brought."""
        sweep, hook, unit = self.sweep, self.sweep.plan.hook, self.sweep.plan.unit
        mask = functools.partial(self._masked, step=step, block=block)
        # A bias leaves -inf as it is. With no branch between a step and its derivative, they need fewer registers.
        is_scored, room = hook is not None and sweep.options.encoding.has("score"), None
        if (cap := sweep.options.soft_cap) is None:
            logits = products if unit == sweep.options.scale else products * sweep.options.scale
        else:
            logits, room = self._capped(products if is_scored else mask(products), cap)
        if self._slope is not None:
            ramp = self._lags(sweep.streamed)[1].astype(jnp.float32)
            logits += ramp * (self._slope / unit)
        if sweep.band:
            logits = self._add_lag_bias(logits, step)

        terms = Terms(self._head_terms, *self._vectors("terms", block))
        masked = mask(logits) if cap is None and not is_scored else logits
        if hook is None:
            return Logits(masked, lambda cotangent: (cotangent, terms), room)
        hooked = hook.apply(masked, terms, self.spread)
        pull_back = functools.partial(hook.pull_back, logits, terms, spread=self.spread)
        return Logits(mask(hooked) if is_scored else hooked, pull_back, room)

    def kept(self, block: dict[str, PyTree]) -> Bool[Array, "own streamed"] | None:
        """The pairs that dropout leaves, or None if there is no dropout."""
        return (
            None
            if block["keep_seeds"] is None
            else softmax.kept(self.sweep.options, *self._vectors("keep_seeds", block))
        )

    def peak(self, logits: Array, step: Step) -> Array:
        """Each own token's greatest logit, in base 2."""
        to_base_2 = self.sweep.plan.unit * LOG2_E
        if self._slope is None:
            return logits.max(axis=1) * to_base_2
        peaks = functools.reduce(jnp.maximum, strips(logits))
        return (peaks * to_base_2 + self._rest_of_slope(step)).max(axis=1)

    def weights(self, logits: Array, level: Array, step: Step) -> Array:
        """The exponentials of the logits less `level`, which is a tile in base 2."""
        if self._slope is not None:
            level -= jnp.concatenate([self._rest_of_slope(step)] * (self.sweep.streamed // STRIP), axis=1)
        return jnp.exp2(logits * (self.sweep.plan.unit * LOG2_E) - level)

    def spread(self, x: Array) -> Array:
        """A tile of a scalar, or the tile itself."""
        return x if x.ndim else full(self.shape, x)

    def spread_own(self, x: Array) -> Array:
        """A tile of one value for each own token."""
        return spread_rows(x, self.sweep.streamed)

    def spread_streamed(self, ref: Ref) -> Array:
        """A tile of one value for each streamed token, from a received vector."""
        vector = plgpu.load(ref, layout=TILE.reduce(0), optimized=False)
        return plgpu.layout_cast(lax.broadcast_in_dim(vector, self.shape, [1]), TILE)

    def corner(self, step: Step) -> Int[Array, ""]:
        """The distance from the tile's first column to its first row."""
        first_row, first_col = self.sweep.orient(self.worker.first, step.number * self.sweep.streamed)
        shift = self.sweep.options.shift
        return (
            first_row
            - first_col
            + (self.worker.whole["shift"][self.worker.batch] if shift is None else shift)
        )

    def _capped(self, products: Array, cap: float) -> tuple[Array, Array]:
        """The capped logits, where -inf stays, and `Logits.room`. The card's own tanh is good to 11 bits only."""
        scale = self.sweep.options.scale
        root = lax.rsqrt(1 + jnp.exp2(products * (2 * LOG2_E * max(abs(scale), _TINY) / cap)))
        room, limit = root * root, math.copysign(cap, scale)
        return limit - 2 * limit * room + products * _TINY, room

    def _lags(self, width: int) -> tuple[Array, Array]:
        """The lags past the corner, in two parts: two numbers a thread, and constants that take no registers.

        Of a streamed token's index, only bits 1 and 2 differ between threads.
        """
        own, streamed = (
            plgpu.broadcasted_iota(jnp.int32, (OWN, width), axis, layout=TILE) for axis in (0, 1)
        )
        sign = 1 if self.sweep.owns_rows else -1
        return sign * (own - (streamed & 6)), -sign * (streamed & ~6)

    def _rest_of_slope(self, step: Step) -> Array:
        """The part of the slope's bias that `logits` leaves out, in base 2. It is the same in every strip."""
        assert self._slope is not None
        by_thread, slope = self._lags(STRIP)[0].astype(jnp.float32), self._slope * LOG2_E
        return by_thread * slope + self.corner(step).astype(jnp.float32) * slope

    def _vectors(self, name: str, block: dict[str, PyTree]) -> tuple[PyTree, PyTree]:
        own = jax.tree.map(self.spread_own, self.worker.vectors[name])
        return self.sweep.orient(own, pipeline.map_refs(self.spread_streamed, block[name]))

    def _masked(self, logits: Array, step: Step, block: dict[str, PyTree]) -> Array:
        reach, _ = self.sweep.orient(self.worker.vectors["reach"], block["reach"])
        if masks.hides_nothing(self.sweep.options, reach, block["segments"]):
            return logits
        needed = (step.number < self.worker.span.clear_start) | (step.number >= self.worker.span.clear_stop)
        return lax.cond(needed, lambda x: self._mask(x, step, block), lambda x: x, logits)

    def _mask(self, logits: Array, step: Step, block: dict[str, PyTree]) -> Array:
        by_thread, constant = self._lags(self.sweep.streamed)
        distance = lax.optimization_barrier(self.corner(step) + by_thread) + constant
        reach, _ = self._vectors("reach", block)
        visible = masks.visible(self.sweep.options, distance, reach, *self._vectors("segments", block))
        return jnp.where(visible, logits, -jnp.inf)

    def _add_lag_bias(self, logits: Array, step: Step) -> Array:
        worker, band, tiles = self.worker, self.sweep.band, self.worker.whole["near"]
        assert band is not None
        number = band.number(self.corner(step))
        is_near = (number >= 0) & (number < band.count)

        def add_near(logits: Array) -> Array:
            tile = tiles.at[worker.batch if tiles.shape[0] > 1 else 0, worker.head, number]
            return logits + plgpu.load(tile, layout=TILE, optimized=False)

        far_bias = worker.whole["table"][worker.head, jnp.where(number < 0, 0, 2 * band.reach)]
        logits += jnp.where(is_near, 0.0, far_bias)
        return lax.cond(is_near, add_near, lambda x: x, logits)


def strips(tile: Array) -> list[Array]:
    """A tile in strips. Element by element, they combine with no exchange between threads."""
    return [tile[:, first : first + STRIP] for first in range(0, tile.shape[1], STRIP)]


def full(shape: tuple[int, ...], value: float | Array) -> Array:
    """A constant in registers: a tile, or one value for each own token."""
    value = jnp.float32(value) if isinstance(value, float) else value
    return plgpu.layout_cast(lax.broadcast(value, shape), TILE if len(shape) == 2 else TILE.reduce(1))


def spread_rows(x: Array, width: int) -> Array:
    """Repeats one value for each own token `width` times."""
    return plgpu.layout_cast(lax.broadcast_in_dim(x, (OWN, width), [0]), TILE)
