"""JAX's gathers, scatters and dynamic slices, as indexing in torch. An index out of range behaves as in JAX."""

import math
from typing import Any

import numpy as np
from jax import lax

from pe_jax.models.hf.to_torch.program import (
    Program,
    Shape,
    Untranslatable,
    Value,
    number,
    permuted,
    size,
    sizes,
    subscripted,
)


def span(start: Any, stop: Any, length: Any, step: int = 1) -> str:
    """A slice of an axis of this length."""
    bounds = f"{'' if start == 0 else size(start)}:{'' if stop == length else size(stop)}"
    return bounds if step == 1 else f"{bounds}:{step}"


def arange(shape: Shape, axis: int) -> str:
    """The indices along one axis, shaped to broadcast against the others."""
    subscripts = [":" if other == axis else "None" for other in range(len(shape))]
    return subscripted(f"torch.arange({size(shape[axis])}, device=device)", subscripts)


def dynamic_slice(program: Program, x: str, starts: list[Value], shape: Shape, slice_sizes: Shape) -> str:
    for axis, (start, length, count) in enumerate(zip(starts, shape, slice_sizes, strict=True)):
        if count == length:
            continue
        last = size(length - count)
        if start.is_number:
            first = max(int(start.constant), 0)
            x = f"{x}.narrow({axis}, {first if first == 0 else f'min({first}, {last})'}, {size(count)})"
        else:
            indices = program.add(f"{program.tensor(start)}.clamp(0, {last}) + {arange((count,), 0)}")
            x = f"{x}.index_select({axis}, {indices})"
    return x


def gather(
    program: Program,
    x: str,
    indices: Value,
    shape: Shape,
    index_shape: Shape,
    *,
    dimension_numbers: lax.GatherDimensionNumbers,
    slice_sizes: Shape,
    mode: lax.GatherScatterMode,
    fill_value: Any,
    **_: Any,
) -> str:
    """The indexed axes are moved to the front and subscripted, and the result's axes are then put in order."""
    dims, batch = dimension_numbers, index_shape[:-1]
    slices, subscripts, in_range = [span(0, *pair) for pair in zip(slice_sizes, shape, strict=True)], {}, []
    for column, axis in enumerate(dims.start_index_map):
        start, last = _column(program, indices, index_shape, column), shape[axis] - slice_sizes[axis]
        is_safe = start.constant is not None and _is_within(start.constant, last)
        if is_safe and start.is_number:
            slices[axis] = span(int(start.constant), int(start.constant) + slice_sizes[axis], shape[axis])
            continue
        tensor = program.tensor(start, batch)
        slices[axis], subscripts[axis] = ":", tensor if is_safe else f"{tensor}.clamp(0, {size(last)})"
        if not is_safe and mode == lax.GatherScatterMode.FILL_OR_DROP:
            in_range.append(f"({tensor} >= 0) & ({tensor} <= {size(last)})")
        if is_safe and batch == (last + 1,) and np.array_equal(start.constant, np.arange(last + 1)):
            is_alone = len(dims.start_index_map) == 1 or _only_one_column_varies(indices)
            subscripts[axis] = ":" if is_alone and not dims.operand_batching_dims else tensor
    is_indexed = bool(subscripts)
    for axis, batch_axis in zip(dims.operand_batching_dims, dims.start_indices_batching_dims, strict=True):
        slices[axis], subscripts[axis] = ":", program.add(arange(batch, batch_axis))
    for axis in dims.collapsed_slice_dims:
        subscripts.setdefault(axis, "0")
    x = subscripted(x, slices)

    window_axes, window_subscripts, rank = [], [], len(shape)
    window = [
        axis for axis in range(rank) if axis not in (*dims.collapsed_slice_dims, *dims.operand_batching_dims)
    ]
    for axis in window:
        if axis not in subscripts:
            window_axes.append(axis)
        elif slice_sizes[axis] != 1:  # every window that may be taken, along a new last axis
            x = f"{x}.unfold({axis}, {size(slice_sizes[axis])}, 1)"
            window_axes.append(rank)
            rank += 1
        window_subscripts.append("None" if axis in subscripts and slice_sizes[axis] == 1 else ":")
    indexed = sorted(subscripts)
    x = subscripted(
        permuted(x, indexed + window_axes), [subscripts[axis] for axis in indexed] + window_subscripts
    )
    if batch and not is_indexed:
        x = f"{x}.expand({sizes([*batch, *(slice_sizes[axis] for axis in window)])})"
    if in_range:
        is_inside = subscripted(
            program.add(" & ".join(in_range)), ["..."] * bool(window) + ["None"] * len(window)
        )
        x = f"torch.where({is_inside}, {program.add(x)}, {number(fill_value)})"
    places = [axis for axis in range(len(batch) + len(window)) if axis not in dims.offset_dims]
    return permuted(x, np.argsort([*places, *dims.offset_dims]).tolist())


def scatter(
    program: Program,
    tensors: list[str],
    indices: Value,
    shapes: list[Shape],
    accumulates: bool,
    *,
    dimension_numbers: lax.ScatterDimensionNumbers,
    mode: lax.GatherScatterMode,
    **_: Any,
) -> str:
    """Each update goes where the matching gather would read it from. One out of range goes to a spare slot."""
    (x, _indices, updates), (shape, index_shape, update_shape), dims = tensors, shapes, dimension_numbers
    window = iter(update_shape[axis] for axis in dims.update_window_dims)
    dropped = (*dims.inserted_window_dims, *dims.operand_batching_dims)
    count = size(math.prod(shape))
    slots = gather(
        program,
        program.add(f"torch.arange(1, 1 + {count}, device=device).reshape({sizes(shape)})"),
        indices,
        shape,
        index_shape,
        dimension_numbers=lax.GatherDimensionNumbers._make(dims),
        slice_sizes=tuple(1 if axis in dropped else next(window) for axis in range(len(shape))),
        mode=mode if mode == lax.GatherScatterMode.CLIP else lax.GatherScatterMode.FILL_OR_DROP,
        fill_value=0,
    )
    padded = program.add(f"functional.pad({x}.flatten(), (1, 0))")
    written = program.add(f"{padded}.index_put(({program.add(slots)},), {updates}, accumulate={accumulates})")
    return f"{written}[1:].reshape({sizes(shape)})"


def _column(program: Program, indices: Value, shape: Shape, column: int) -> Value:
    """The indices into one axis."""
    if indices.dtype.kind != "i":
        raise Untranslatable(f"indices of the dtype {indices.dtype}")
    if indices.constant is not None:
        array = indices.constant
        return indices if indices.is_number else Value.known(array[..., min(column, array.shape[-1] - 1)])
    code = subscripted(program.tensor(indices, shape), [":"] * (len(shape) - 1) + [str(column)])
    return Value(shape[:-1], indices.dtype, program.add(code))


def _is_within(starts: np.ndarray, last: Any) -> bool:
    """Whether they are all from 0 to `last`, whatever size a symbol in that stands for."""
    return bool(starts.min() >= 0 and starts.max() <= (last if isinstance(last, int | np.integer) else 0))


def _only_one_column_varies(indices: Value) -> bool:
    """Whether the other columns of constant indices are zeros, which need no subscript."""
    return np.count_nonzero(indices.constant.any(axis=0)) == 1
