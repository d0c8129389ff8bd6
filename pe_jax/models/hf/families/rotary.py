"""Writes a RoPE as a config.json states one: the reverse of `RoPE.from_hf`."""

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from jaxtyping import Int

from pe_jax.encodings.base import Encoding
from pe_jax.encodings.hope import HoPE
from pe_jax.encodings.rope import RoPE
from pe_jax.encodings.scalings import NTK, SCALINGS, DynamicNTK, Linear, Proportional
from pe_jax.errors import require
from pe_jax.models.pattern import LayerKind

LOCAL, GLOBAL = "sliding_attention", "full_attention"  # the types of layer

_ORIGINAL = "original_max_position_embeddings"


def first(layers: Iterable[LayerKind]) -> RoPE:
    """That of the first layer that has one, or else any."""
    return next((kind.encoding for kind in layers if isinstance(kind.encoding, RoPE)), RoPE())


def of_layer_type(stated: Mapping[str, Any], layer_type: str, base: float) -> RoPE:
    """In a family with a RoPE for each type of layer.

    The old keys fill in what `rope_parameters` lacks: `base`, and in global layers alone `rope_scaling`.
    """
    by_layer = stated.get("rope_parameters") or {}
    require(
        isinstance(by_layer, Mapping) and by_layer.keys() <= {GLOBAL, LOCAL},
        f"rope_parameters={by_layer!r} is not supported: it needs one section for each type of layer",
    )
    sections = by_layer.get(layer_type) or {}, (layer_type == GLOBAL and stated.get("rope_scaling")) or {}
    require(all(isinstance(section, Mapping) for section in sections), "RoPE's settings must be objects")
    parameters = {"rope_theta": base, **sections[0], **sections[1]}
    others = {key: x for key, x in stated.items() if not key.startswith("rope_")}
    return RoPE.from_hf(others | {"rope_parameters": {layer_type: parameters}}, layer_type=layer_type)


def train_length(rope: RoPE, longest: int) -> int:
    return getattr(rope.scaling, "original_length", None) or longest


def settings(rope: RoPE, length: int) -> dict[str, Any]:
    """For a `standard` RoPE that was trained at `length`, in the schema that transformers 4 and 5 both read."""
    stated: dict[str, Any] = {"rope_theta": rope.base, "max_position_embeddings": length}
    stated |= {"partial_rotary_factor": rope.fraction} if rope.fraction < 1 else {}
    if rope.scaling is None:
        return stated
    options = {key: x for key, x in dataclasses.asdict(rope.scaling).items() if x is not None}
    options.pop("length", None)
    if "keep" in options:
        options["partial_rotary_factor"] = options.pop("keep")
    if (original := options.pop("original_length", None)) and isinstance(rope.scaling, DynamicNTK):
        stated["max_position_embeddings"] = original
    elif original:
        options[_ORIGINAL] = original
        stated["max_position_embeddings"] = max(round(original * options.get("factor", 1)), length)
    kind = next((name for name, cls in SCALINGS.items() if cls is type(rope.scaling)), None)
    return stated | {"rope_scaling": {"rope_type": kind, **options}}


def standard(encoding: Encoding, head_width: int) -> Encoding:
    """A RoPE in the one spelling that transformers has for it, given the order of `channels`."""
    if not isinstance(encoding, RoPE):
        return encoding
    rope = dataclasses.replace(encoding.at_length(1), layout="half")
    rotated = int(head_width * encoding.fraction)
    if isinstance(rope, HoPE) and rope.scaling is None:
        pairs = rotated // 2
        keep = (
            int(np.count_nonzero(rope.frequencies(pairs))) + 0.25
        ) / pairs  # which is rounded down to pairs
        return RoPE(rope.base, fraction=rope.fraction, scaling=Proportional(keep) if keep < 1 else None)
    match rope.scaling:
        case NTK(factor=factor) if factor and rotated > 2:
            base = rope.base * factor ** (rotated / (rotated - 2))
            return dataclasses.replace(rope, base=base, scaling=None)
        case Linear(factor=factor) if factor:
            return dataclasses.replace(rope, scaling=Linear(factor))
        case DynamicNTK(factor=None) as scaling:
            return dataclasses.replace(rope, scaling=dataclasses.replace(scaling, factor=1.0))
    return rope


def channels(encoding: Encoding, head_width: int) -> Int[np.ndarray, "head_width"]:
    """The order of a head's queries and keys in which a RoPE of any layout is one of the layout "half"."""
    order = np.arange(head_width)
    if isinstance(encoding, RoPE):
        rotated = order[: int(head_width * encoding.fraction)]
        pairs = {"interleaved": rotated.reshape(-1, 2).T, "half_swapped": rotated.reshape(2, -1)[::-1]}
        rotated[:] = pairs.get(encoding.layout, rotated).flatten()
    return order
