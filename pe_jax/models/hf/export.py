"""A model as transformers would store it: the family that computes the same, and that family's tensors."""

import dataclasses
import math
from collections.abc import Collection, Iterator, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from pe_jax.data.tokenizers import classes
from pe_jax.encodings import parse
from pe_jax.errors import UserError, require
from pe_jax.models import precision, weights
from pe_jax.models.base import Model
from pe_jax.models.config import ModelConfig
from pe_jax.models.hf.families import FAMILIES, places, rotary
from pe_jax.models.hf.families.base import Family, Ours, Place
from pe_jax.models.hf.families.own import Own
from pe_jax.models.hf.families.places import Part
from pe_jax.models.pattern import LayerKind, period

# Our keys that have no part in a trained model's logits, or that are compared in another form.
_NOT_COMPARED = (
    *("dropout", "attention_dropout", "init_scale", "dtype", "remat", "attention"),
    *("encoding", "window", "bias"),
)
_BY_CHANNEL = ("attention.query", "attention.key", "attention.query_norm", "attention.key_norm")


class Choice(NamedTuple):
    family: Family
    settings: dict[str, Any]  # its config.json


def choose(model: Model, name: str, like: Mapping[str, Any], biased: Collection[str] = ()) -> Choice:
    """The first family whose config.json, read back, is this model's. Failing that, the nearest names the cause.

    Args:
        like: The config.json of the public model that this one comes from, if any. Its family is tried first.
        biased: The modules whose biases are not all zero.
    """
    config = model.body.config
    ours = Ours(model, _standard(config, model.body.pattern), biased, like.get("pad_token_id"))
    original_type = like.get("model_type")
    kinds = [kind for kind in FAMILIES.values() if type(model) is kind.model_class]
    kinds = [kind for kind in kinds if kind.model_type == original_type or _keeps_any_tokenizer(kind)]
    reason = f"is {model.description}"
    if model.body.token_inputs:
        reason = f"has a head for the tags that {type(model.body.pattern[0].encoding).__name__} reads"
    require(kinds, f"{name} cannot be exported: it {reason}, which no architecture of transformers has")
    require(
        not any(map(_lacks_factor, ours.layers)),
        f"{name} cannot be exported: its scaling needs its factor, as in yarn(factor=4)",
    )
    nearest = []
    for kind in sorted(kinds, key=lambda kind: kind.model_type != original_type):
        try:
            written = kind.settings_for(ours)
            for settings in (_as_long_as(like, written), written):
                family = kind(settings, special_tokens=config.special_tokens)
                if not (differing := _differences(ours, family)):
                    return Choice(family, settings)
            nearest.append(differing)
        except UserError as error:
            refusal = error
    if not nearest:
        raise UserError(f"{name} cannot be exported: {refusal}")
    stated = dataclasses.asdict(config) | {"encoding": _text(ours.layers)}
    causes = " and ".join(f"model.{key}={stated[key]}" for key in min(nearest, key=len))
    raise UserError(
        f"{name} cannot be exported: no architecture that we write has {causes} in a model like this one"
    )


def code(family: Family, name: str) -> dict[str, bytes]:
    """The family's Python files. An encoding that cannot be written in torch is refused here."""
    try:
        return family.code()
    except UserError as error:
        raise UserError(f"{name} cannot be exported: {error}") from error.__cause__


def biased(model: Model) -> set[str]:
    named = weights.split(model)[1]
    return {
        part.module for part in places.parts(model) if part.is_bias and np.asarray(named[part.array]).any()
    }


def tensors(model: Model, family: Family, dtype: str) -> Iterator[tuple[str, np.ndarray]]:
    """Each tensor of the family's files, made as it is asked for. A bias that the model lacks is zeros."""
    body, named = model.body, weights.split(model)[1]
    ours = {(part.name, part.layer): part for part in places.parts(model)}
    by_tensor: dict[str, list[tuple[Part, Place]]] = {}
    for part, place in places.of(family, jax.eval_shape(family.new_model)).items():
        by_tensor.setdefault(place.tensor, []).append((part, place))

    def rows(part: Part) -> np.ndarray:
        array = np.atleast_1d(np.asarray(named[part.array])[part.at])
        array = array.T if part.order < 0 else array
        kind = body.pattern[(part.layer or 0) % len(body.pattern)]
        if part.module not in _BY_CHANNEL or not kind.attends:
            return array
        order = rotary.channels(kind.encoding, body.config.head_width)
        return array.reshape(-1, len(order), *array.shape[1:])[:, order].reshape(array.shape)

    for name, members in by_tensor.items():
        is_exact = isinstance(family, Own) and members[0][0].is_encodings
        tensor = np.zeros(members[0][1].shape, jnp.dtype("float32" if is_exact else dtype))
        for part, place in members:
            if not part.is_bias or (part.name, part.layer) in ours:
                view, count = place.view(tensor), len(place.rows)
                values = precision.cast(rows(ours[part.name, part.layer])[:count], tensor.dtype, name)
                view[place.rows] = values.reshape(count, *view.shape[1:])
        yield name, tensor


def _keeps_any_tokenizer(kind: type[Family]) -> bool:
    """For some families, transformers builds a tokenizer of their own, whatever the files name."""
    return classes.FORCED.get(kind.model_type, classes.PLAIN) == classes.PLAIN


def _as_long_as(like: Mapping[str, Any], settings: dict[str, Any]) -> dict[str, Any]:
    """Tools cut their inputs to the stated length, which fine-tuning on short texts should not lower."""
    key = "max_position_embeddings"
    is_longer = key in settings and isinstance(like.get(key), int) and like[key] > settings[key]
    return settings | {key: like[key]} if is_longer else settings


def _differences(ours: Ours, family: Family) -> list[str]:
    """Our keys in which the family's model is another function."""
    config = family.config
    wanted = _function(ours.config, list(ours.layers))
    given = _function(config, _standard(config, config.pattern(ours.model.length)))
    stored = {module for module in ours.biased if family.stores_bias(module)}
    kept = stored if config.bias else stored & {"transform"}  # a transformed output has a bias on its logits
    return (
        [key for key in wanted if wanted[key] != given[key]]
        + ["bias"] * (kept != set(ours.biased))
        + ["special_tokens"] * bool(family.special_tokens and not config.special_tokens)
    )


def _standard(config: ModelConfig, pattern: tuple[LayerKind, ...]) -> list[LayerKind]:
    """Every layer, each in the one spelling that compares."""
    kinds = [kind._replace(encoding=rotary.standard(kind.encoding, config.head_width)) for kind in pattern]
    return kinds * (config.layers // len(kinds))


def _function(config: ModelConfig, layers: list[LayerKind]) -> dict[str, Any]:
    """All that decides the logits, given the weights."""
    compared = {
        key: x for key, x in dataclasses.asdict(config.resolved()).items() if key not in _NOT_COMPARED
    }
    scale = config.attention_scale or config.head_width**-0.5
    return compared | {"encoding": layers, "attention_scale": round(math.log(scale), 7)}


def _text(layers: Any) -> str:
    def text(kind: LayerKind) -> str:
        return "+".join([parse.text_of(kind.encoding), *kind.terms])

    return ", ".join(map(text, period(tuple(layers))))


def _lacks_factor(kind: LayerKind) -> bool:
    return getattr(getattr(kind.encoding, "scaling", None), "factor", 1) is None
