"""Describes an Optax transformation, which has no name of its own, so that a report can say how two differ."""

import types
from collections.abc import Iterator
from typing import Any

import optax

_UNNAMED = ("chain", "with_extra_args_support", "identity", "scale", "scale_by_learning_rate")
_USUAL_NAMES = {"trace": "momentum", "add_decayed_weights": "weight_decay"}


def describe(transformation: optax.GradientTransformation) -> dict[str, str]:
    """The `name` of its stages, such as "adam+weight_decay", and each number that their functions close over."""
    stages, numbers = [], {}
    for function in _functions(transformation, set()):
        stage = function.__qualname__.partition(".")[0]
        if stage not in _UNNAMED and not stage.endswith("_schedule"):
            stages.append(_USUAL_NAMES.get(stage, stage.removeprefix("scale_by_")))
        for name, value in _closure(function).items():
            if (
                stage == "scale" and isinstance(value, int | float) and value < 0
            ):  # a step against the gradient
                numbers["learning_rate"] = str(-value)
            elif isinstance(value, int | float) and stage not in _UNNAMED:
                numbers[f"{stage}.{name}"] = str(value)
    return {"name": "+".join(dict.fromkeys(stages)) or "sgd", **numbers}


def _functions(item: Any, seen: set[int]) -> Iterator[types.FunctionType]:
    """The update functions and the schedules in a transformation, in their order."""
    if isinstance(item, optax.GradientTransformation):
        yield from _functions(item.update, seen)
    elif isinstance(item, list | tuple | dict):
        for part in item.values() if isinstance(item, dict) else item:
            yield from _functions(part, seen)
    elif isinstance(item, types.FunctionType) and id(item) not in seen:
        seen.add(id(item))
        yield item
        yield from _functions(_closure(item), seen)


def _closure(function: types.FunctionType) -> dict[str, Any]:
    cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    return {name: cell.cell_contents for name, cell in cells if cell != types.CellType()}
