"""Which weights of a new model come from the one that `init_from` names, and which start afresh."""

from typing import Any

import numpy as np

from pe_jax.encodings.compose import Composite
from pe_jax.models import weights
from pe_jax.models.hf.families.places import parts
from pe_jax.runs.sources import ModelSource
from pe_jax.tasks.base import Task

Places = dict[str, tuple[str, int | None]]  # to the name of the array that holds it, and its place in a stack


def places(model: Any) -> Places:
    """Each weight under a name that does not depend on how layers are stacked or encodings composed."""
    pattern = model.body.pattern
    found: Places = {}

    def by_class(name: str, layer: int) -> str:
        before, inside, rest = name.partition("encoding.")
        encoding = pattern[layer % len(pattern)].encoding
        while inside and isinstance(encoding, Composite) and rest[0].isdigit():
            number, _, rest = rest.partition(".")
            encoding = encoding.parts[int(number)]
        return f"{before}{inside}{type(encoding).__name__}.{rest}" if inside else name

    for part in parts(model):
        if part.layer is None:
            found[by_class(part.name, 0)] = part.array, None
        else:
            found[f"{part.layer}.{by_class(part.name, part.layer)}"] = part.array, part.at[0]
    return found


def offered(source: ModelSource, task: Task) -> Places:
    """The source's weights, without a head that was trained on other labels than this task's."""
    shares_head = task.config.shares_labels(getattr(source.task(), "config", None))
    own = places(source.abstract_model())
    return {name: place for name, place in own.items() if shares_head or not name.startswith("head.")}


def fresh(source: ModelSource, task: Task, model: Any) -> dict[str, np.ndarray]:
    """For each array that holds any weight that the source lacks, a mask of those, which broadcasts to it."""
    given, arrays = offered(source, task), weights.split(model)[1]
    masks: dict[str, np.ndarray] = {}
    for name, (array, place) in places(model).items():
        if name not in given:
            layers, *rest = arrays[array].shape or (1,)
            shape = () if place is None else (layers, *[1] * len(rest))
            masks.setdefault(array, np.zeros(shape, bool))[() if place is None else place] = True
    return masks
