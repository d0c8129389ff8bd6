"""The evaluations that a config lists under `eval.also`, each with its options and the steps between two runs."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from pe_jax import values
from pe_jax.errors import require, require_choice
from pe_jax.evaluation import EVALUATIONS, named
from pe_jax.evaluation.base import Evaluation, ModelEvaluation

KEY = "eval.also"
RISKY_OPTIONS = "include_path", "trust_code"  # which allow an evaluation to run code

Section = dict[str, dict[str, Any]]  # each entry's keys, by its label


class Entry(NamedTuple):
    evaluation: Evaluation
    every: int | None


def entry(label: str, keys: Mapping[str, Any]) -> Entry:
    """The evaluation that `name` gives, or else the label. All keys but that and `every` are its options."""
    where, options = f"{KEY}.{label}", dict(keys)
    name = str(options.pop("name", label))
    require_choice(f"evaluation in {KEY}:", name, EVALUATIONS)
    kind = named(name)
    require(
        issubclass(kind, ModelEvaluation), f"{where} cannot apply: {name} does not score a model's weights"
    )
    require("step" not in options, f"{where}.step cannot apply: give `every`, the steps between evaluations")
    every = values.convert(int | None, options.pop("every", None), f"{where}.every")
    require(every is None or every > 0, f"{where}.every must be positive, not {every}")
    return Entry(kind.of(options, lambda option: f"{where}.{option}"), every)


def section(kind: Any, value: Any, key: str) -> Section | None:
    """Reads a mapping from labels to keys, or a list of names. Values get their types, so spellings are equal."""
    if not isinstance(value, Mapping):
        is_list_of_keys = isinstance(value, list) and any(isinstance(item, Mapping) for item in value)
        is_inline = isinstance(value, str) and "{" in value
        require(
            not (is_list_of_keys or is_inline),
            f"{key} maps each evaluation's name to its options, as in {key}.ruler.trials=5",
        )
        value = {name: {} for name in values.convert(tuple[str, ...] | None, value, key) or ()}
    entries = {}
    for label, written in value.items():
        require(re.fullmatch(r"[\w-]+", label), f"{key} cannot have {label!r}: use letters, digits, _ and -")
        if (keys := _keys(written, f"{key}.{label}")) is not None:
            evaluation, every = entry(label, keys)
            typed = vars(evaluation) | {"name": evaluation.name(), "every": every}
            entries[label] = {name: typed[name] for name in ["name", *keys]}
    return entries or None


def _keys(written: Any, where: str) -> dict[str, Any] | None:
    """An entry's keys, of which `true` and an empty value have none. `false` removes the entry, and gives None."""
    if isinstance(written, Mapping):
        return {name.replace("-", "_"): value for name, value in written.items()}
    word = str(written).lower()
    require(
        word in ("true", "false", "none", "null", "{}"),
        f"{where} is true, false or a section of keys, as in {where}.every=1000, and not {written!r:.60}",
    )
    return None if word == "false" else {}
