"""Copies the weights of one model into another, which may stack its layers and compose its encodings differently."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array

from pe_jax.encodings.compose import Composite, walk
from pe_jax.errors import require
from pe_jax.models import weights
from pe_jax.models.hf.families.places import parts
from pe_jax.models.weights import Weights

Places = dict[str, tuple[str, int | None]]  # to the name of the array that holds it, and its place in a stack


def places(model: Any) -> Places:
    """Each weight under a name that does not depend on how layers are stacked or encodings composed."""
    pattern = model.body.pattern
    located: Places = {}

    def by_class(name: str, layer: int) -> str:
        before, inside, rest = name.partition("encoding.")
        encoding = pattern[layer % len(pattern)].encoding
        while inside and isinstance(encoding, Composite) and rest[0].isdigit():
            number, _, rest = rest.partition(".")
            encoding = encoding.parts[int(number)]
        return f"{before}{inside}{type(encoding).__name__}.{rest}" if inside else name

    for part in parts(model):
        if part.layer is None:
            located[by_class(part.name, 0)] = part.array, None
        else:
            located[f"{part.layer}.{by_class(part.name, part.layer)}"] = part.array, part.at[0]
    return located


def overwritten(fresh: Weights, model: Any, loaded: Weights, offered: Places) -> Weights:
    """Some new weights of `model`, with each that another model has in its place.

    The parameters of an encoding that the other model lacks become zeros, if that switches the encoding off.

    Args:
        loaded: The other model's weights.
        offered: The `places` of those that may be taken.
    """
    fresh, inert = dict(fresh), _inert(model)
    for key, (target, place) in places(model).items():
        if target not in fresh:
            continue
        index = () if place is None else (place,)
        if key in offered:
            origin, old_place = offered[key]
            value = loaded[origin] if old_place is None else loaded[origin][old_place]
            fresh[target] = fresh[target].at[index].set(_over(fresh[target][index], value, key))
        elif key.rpartition("encoding.")[2] in inert or ".canon." in key:
            fresh[target] = fresh[target].at[index].set(0)
    return fresh


def taken(shapes: Mapping[str, jax.ShapeDtypeStruct], model: Any, other: Any) -> Weights:
    """Weights of `model` that the `other` model has whole, with these dtypes and shardings.

    An array that both models lay out alike is shared, so that a large model is not held twice.
    """
    loaded, offered = weights.split(other)[1], places(other)
    moved = {place[0] for key, place in places(model).items() if offered.get(key) != place}
    shared = {
        name: loaded[name].astype(like.dtype)
        for name, like in shapes.items()
        if name not in moved and loaded[name].shape == like.shape
    }
    rest = {name: like for name, like in shapes.items() if name not in shared}

    def rearranged(loaded: Weights) -> Weights:
        blank = {name: jnp.zeros(like.shape, like.dtype) for name, like in rest.items()}
        return overwritten(blank, model, loaded, offered)

    shardings = {name: like.sharding for name, like in rest.items()}
    return shared | jax.jit(rearranged, out_shardings=shardings)(loaded)


def _inert(model: Any) -> set[str]:
    """The ends of the names, in `places`, of the parameters whose zeros switch an encoding off."""
    encodings = (encoding for kind in model.body.pattern for encoding, _ in walk(kind.encoding))
    return {f"{type(encoding).__name__}.{name}" for encoding in encodings for name in encoding.inert_at_zero}


def _over(fresh: Array, loaded: Array, name: str) -> Array:
    """The loaded weight. A table of tokens or of absolute positions keeps the rows that both have."""
    is_table = fresh.ndim == 2 and (name.endswith(".embedding") or name.startswith("body.encoding."))
    is_table |= name == "transform.bias"  # which has an entry for each token
    require(
        fresh.shape[is_table:] == loaded.shape[is_table:],
        f"init_from has {name} of shape {loaded.shape}, and this run's model needs {fresh.shape}",
    )
    loaded = loaded.astype(fresh.dtype)
    return jnp.concatenate([loaded[: len(fresh)], fresh[len(loaded) :]]) if is_table else loaded
