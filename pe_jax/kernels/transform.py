"""Runs an encoding's `transform` hook, which is all that reads coordinates. No kernel sees either."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from pe_jax.encodings.base import KERNEL_HOOKS, Encoding, Params, Vectors
from pe_jax.encodings.checks import Checks, require_shape
from pe_jax.encodings.compose import Composite
from pe_jax.encodings.coordinates import Coordinates, widened
from pe_jax.errors import UserError, require
from pe_jax.kernels import hooks
from pe_jax.kernels.call import Operands, Options
from pe_jax.kernels.tokens import Layout, Places

Pair = tuple[Coordinates, Coordinates]  # the queries' and the keys'


@dataclasses.dataclass(frozen=True, repr=False)
class Applied(Encoding):
    """What a kernel gets for an encoding that `transform` has applied in full: no hooks, and its name for messages."""

    name: str

    def __repr__(self) -> str:
        return self.name


def coordinates(
    encoding: Encoding, given: tuple, layout: Layout, places: tuple[Places, Places], is_causal: bool
) -> Pair | None:
    """Checks `coordinates` and `kv_coordinates`, and fills them in. None if the encoding has no `transform`."""
    require(
        encoding.reads_coordinates or all(x is None for x in given),
        f"{encoding} does not read coordinates: give it positions, or use one such as pe.AxialRoPE()",
    )
    if not encoding.has("transform"):
        return None
    if all(x is None for x in given):
        return Coordinates.of(places[0].positions[..., None]), Coordinates.of(places[1].positions[..., None])

    rows, cols = map(_checked, ("coordinates", "kv_coordinates"), given, places)
    indices = [None if x is None else np.arange(x.digits.shape[1]) for x in (rows, cols)]
    index, kv_index = layout.pair("coordinates", indices, (None, None), is_causal)
    require(
        kv_index is not None,
        "pass kv_coordinates too: they default to coordinates only with as many queries as keys",
    )
    rows, cols = rows or _taken(cols, index), cols or _taken(rows, kv_index)
    require(rows.axes == cols.axes, f"coordinates have {rows.axes} axes, and kv_coordinates {cols.axes}")
    return _padded(widened(rows, cols), widened(cols, rows), places[0].segments, places[1].segments)


def apply(options: Options, operands: Operands, pair: Pair | None) -> tuple[Options, Operands]:
    """The call that is left for a kernel."""
    if pair is None:
        return options, operands
    encoding, before = options.encoding, (operands.q, operands.k)
    sides = operands.rows.side, operands.cols.side
    vectors = map(Vectors, map(hooks.widened, before), pair, sides)
    q, k = encoding.transform(_params_of_shard(options, operands), *vectors)
    message = f"{encoding} must map each query and key to one width; got q {q.x.shape} and k {k.x.shape}"
    for mapped, x in zip((q, k), before, strict=True):
        require_shape(mapped.x, (*x.shape[:3], q.x.shape[-1]), message)

    rest, params, side, kv_side = _remainder(encoding, operands.params, q.side, k.side)
    side, kv_side = jax.tree.map(
        lambda x: jnp.broadcast_to(x, (q.x.shape[0], *x.shape[1:])).astype(hooks.wide_dtype(operands.q)),
        (side, kv_side),
    )
    return dataclasses.replace(options, encoding=rest), operands._replace(
        q=q.x.astype(operands.q.dtype),
        k=k.x.astype(operands.k.dtype),
        params=params,
        rows=operands.rows._replace(side=side),
        cols=operands.cols._replace(side=kv_side),
    )


def _params_of_shard(options: Options, operands: Operands) -> Params:
    """The parameters of the heads that q holds. An axis is by head if its size doubles with their number."""
    _, _, heads, head_dim = operands.q.shape
    if heads == options.num_heads:
        return operands.params

    def shapes(num_heads: int) -> Params:
        sizes = {"num_heads": num_heads, "head_dim": head_dim, "model_dim": head_dim}
        return jax.eval_shape(lambda: options.encoding.init(jax.random.key(0), **sizes))

    def of_shard(x: Array, usual: Array, doubled: Array) -> Array:
        for axis in np.flatnonzero(np.not_equal(usual.shape, doubled.shape)).tolist():
            width = x.shape[axis] // options.num_heads
            x = jax.lax.dynamic_slice_in_dim(x, operands.first_head * width, heads * width, axis)
        return x

    if not jax.tree.leaves(operands.params):
        return operands.params
    return jax.tree.map(of_shard, operands.params, shapes(options.num_heads), shapes(2 * options.num_heads))


def _checked(name: str, given: Any, places: Places) -> Any:
    if given is None:
        return None
    parsed = Coordinates.of(given)
    batch, length = places.positions.shape
    shape = parsed.digits.shape[:3]
    if shape[0] not in (1, batch) or shape[1] != length:
        raise UserError(f"{name} must be [{batch}, {length}, axes] or [{length}, axes], not {list(shape)}")
    if parsed.fraction is not None:  # under `jax.jit`, the NaN itself reaches the output
        is_held = parsed.fraction == parsed.fraction
        Checks().require(
            is_held if places.segments is None else is_held | (places.segments == 0)[..., None],
            f"{name} must be finite, and small enough for their dtype to hold every integer: 2^24 in float32. "
            "Give timestamps as NumPy's float64 or int64, and under jax.jit as pe.Coordinates.of(timestamps)",
        )
    if isinstance(parsed.digits, np.ndarray):  # the digits that are known to be zero would only cost time
        used = np.flatnonzero(parsed.digits.any(axis=(0, 1, 2)))
        parsed = parsed._replace(digits=parsed.digits[..., : used.max(initial=0) + 1])
    return parsed


def _taken(source: Coordinates, index: Array) -> Coordinates:
    if index.shape[1] == source.digits.shape[1]:
        return source
    return jax.tree.map(
        lambda x: jnp.take_along_axis(x, jnp.expand_dims(index, range(2, x.ndim)), axis=1), source
    )


def _padded(rows: Coordinates, cols: Coordinates, segments: Any, kv_segments: Any) -> Pair:
    """Padding may hold anything, so it is moved to where the first real key stands."""
    if segments is None:
        return rows, cols

    def where(chosen: Array, x: Array, other: Any) -> Array:
        return jnp.where(jnp.expand_dims(chosen, range(2, x.ndim)), x, other)

    is_real = kv_segments != 0
    is_first = is_real & (jnp.arange(is_real.shape[1])[None] == is_real.argmax(axis=1, keepdims=True))
    first = jax.tree.map(lambda x: where(is_first, x, 0).sum(axis=1, keepdims=True, dtype=x.dtype), cols)
    rows = jax.tree.map(lambda x, other: where(segments != 0, x, other), rows, first)
    cols = jax.tree.map(lambda x, other: where(is_real, x, other), cols, first)
    return rows, cols


def _remainder(encoding: Encoding, *trees: dict) -> tuple[Any, ...]:
    """The encoding, its parameters and its side values, less the parts whose work is now done."""
    if not isinstance(encoding, Composite):
        later_hooks = "attend", "output", *KERNEL_HOOKS
        is_done = encoding.has("transform") and not any(map(encoding.has, later_hooks))
        return (Applied(str(encoding)), *({} for _ in trees)) if is_done else (encoding, *trees)
    parts = {
        str(n): _remainder(part, *(tree.get(str(n), {}) for tree in trees))
        for n, part in enumerate(encoding.parts)
    }
    left = (part for part, *_ in parts.values())
    pruned = (tree | {n: part[place] for n, part in parts.items()} for place, tree in enumerate(trees, 1))
    return encoding.mapped(lambda _: next(left)), *pruned
