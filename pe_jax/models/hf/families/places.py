"""From a family's table of names to the place in the files of each of a model's weights."""

import re
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from pe_jax.models import weights
from pe_jax.models.base import Model
from pe_jax.models.hf.families.base import Family, Place


class Part(NamedTuple):
    """One layer's share of a stack of weights, or all of a weight that is outside the layers."""

    name: str  # within its layer, such as "mlp.up.kernel"
    layer: int | None
    array: str  # the name of the whole
    at: tuple[int, ...]  # its index in that
    shape: tuple[int, ...]

    @property
    def module(self) -> str:
        return self.name.rpartition(".")[0]

    @property
    def is_encodings(self) -> bool:
        """Whether it is an encoding's parameter, which is no layer's bias or kernel, whatever it is called."""
        return ".encoding." in self.name

    @property
    def is_bias(self) -> bool:
        return self.name.endswith(".bias") and not self.is_encodings

    @property
    def order(self) -> int:
        """The step through its axes that puts a `Place`'s rows first: our kernels have their outputs last."""
        return -1 if self.name.endswith(".kernel") and not self.is_encodings else 1


def parts(model: Model) -> Iterator[Part]:
    body = model.body
    for name, array in weights.split(model)[1].items():
        if stack := re.fullmatch(r"body\.stacks\.(\d+)\.(.*)", name):
            for repeat, layer in enumerate(range(int(stack[1]), body.config.layers, len(body.pattern))):
                yield Part(stack[2], layer, name, (repeat,), array.shape[1:])
        else:
            yield Part(name, None, name, (), array.shape)


def of(family: Family, model: Model) -> dict[Part, Place]:
    """For the family's own model. A bias that the family does not store has no place."""
    by_tensor: dict[str, list[Part]] = {}
    for part in parts(model):
        if (part.module, part.layer) in family.absent:
            continue
        if not part.is_bias or family.stores_bias(part.module):
            by_tensor.setdefault(_tensor(family, part), []).append(part)

    places = {}
    for tensor, members in by_tensor.items():
        if len(members) > 1:
            members.sort(key=lambda part: list(family.names_in(part.layer)).index(part.module))
        shapes = [_stored_shape(family, part) for part in members]
        whole = sum(shape[0] for shape in shapes), *shapes[0][1:]
        groups = family.config.heads if family.fuses_by_head and len(members) > 1 else 1
        edges = np.cumsum([shape[0] // groups for shape in shapes])[:-1]
        for part, rows in zip(
            members, np.hsplit(np.arange(whole[0]).reshape(groups, -1), edges), strict=True
        ):
            places[part] = family.place(part.name, Place(tensor, whole, rows.ravel()))
    return places


def _tensor(family: Family, part: Part) -> str:
    names = family.names_in(part.layer)
    name = family.tensor_name(part.name) or names.get(part.name)
    name = name or names[part.module] + (".bias" if part.is_bias else ".weight")
    return name.format(part.layer)


def _stored_shape(family: Family, part: Part) -> tuple[int, ...]:
    """With its rows first, and without the spare rows of our tables of tokens. A scalar is a vector of one."""
    has_spares = part.module in ("body.embed", "unembed")
    return (family.vocab_size, *part.shape[1:]) if has_spares else part.shape[:: part.order] or (1,)
