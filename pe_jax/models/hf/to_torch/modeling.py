"""Puts the modelling file together."""

from collections.abc import Sequence
from pathlib import Path

from pe_jax.models.config import ModelConfig
from pe_jax.models.hf.to_torch import hooks
from pe_jax.models.pattern import LayerKind

FILENAME = "modeling_pe_jax.py"


def source(config: ModelConfig, pattern: Sequence[LayerKind]) -> str:
    """The fixed decoder, followed by the constants and the class of each encoding in the pattern."""
    constants: dict[str, str] = {}
    names, classes = {}, []
    for place, kind in enumerate(pattern):
        if kind.encoding not in names:
            parts = "".join(hooks.flat_name(type(part).__name__) for part in kind.parts)
            names[kind.encoding] = name = f"{parts}Hooks{place or ''}"
            classes.append(hooks.source(name, kind.encoding, config, place == 0, constants))
    decoder = Path(__file__).with_name(FILENAME).read_text("utf-8").removeprefix("# mypy: ignore-errors\n")
    tables = "\n".join(f"{name} = {text}" for text, name in constants.items())
    listed = f"ENCODINGS += [{', '.join(f'{names[kind.encoding]}()' for kind in pattern)}]"
    heading = "# The rest of this file is generated from the encodings' hooks in JAX."
    return "\n\n\n".join(filter(None, [decoder.rstrip(), heading, tables, *classes, listed])) + "\n"
