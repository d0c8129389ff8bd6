"""Describes encodings without a run."""

import os
from collections.abc import Iterable

import numpy as np

from pe_jax import compilation, storage, values
from pe_jax.encodings import parse
from pe_jax.encodings.base import Encoding
from pe_jax.errors import require
from pe_jax.evaluation import plots
from pe_jax.evaluation.show import figure
from pe_jax.evaluation.show.layer import UntrainedLayer
from pe_jax.evaluation.show.wavelengths import wavelengths
from pe_jax.models.config import ModelConfig
from pe_jax.models.pattern import entries
from pe_jax.rows import Rows

_MOST_VALUES = 2**27  # of one sequence's keys
_DISTANCES = 400


@compilation.cached()
def show(
    encodings: str | Encoding | Iterable[str | Encoding],
    out: str | os.PathLike | None = None,
    *,
    heads: int = 8,
    head_dim: int = 64,
    train_length: int = 1024,
    length: int | None = None,
) -> Rows:
    """Measures what each encoding does in one untrained layer, as `pe-jax show` does.

    Args:
        encodings: An encoding or its text, such as "rope(base=5e5)"; or a list of those.
        out: A .png, .pdf or .svg to draw the picture in.
        heads: The layer's heads.
        head_dim: The width of each.
        train_length: What wavelengths are compared with, and FLOPs counted at.
        length: The tokens that the query looks back over. By default four times `train_length`.

    Returns:
        A row for each encoding, with `distances`, each head's mean logits there for `matching` and for `random`
        content, its `wavelengths` in tokens, its costs, and the `refusals` of the kernels that cannot serve it.

    Example:
        (rope,) = pe.show(pe.RoPE(base=5e5), "rope.png", train_length=8192)
        untrained = [x for x in rope["wavelengths"] if x > 8192]
    """
    listed = [encodings] if isinstance(encodings, str | Encoding) else list(encodings)
    require(listed, "name an encoding to show")
    length = 4 * train_length if length is None else length
    for name, size in {"heads": heads, "head_dim": head_dim, "train_length": train_length}.items():
        require(values.convert(int, size, name) > 0, f"{name} must be positive, not {size}")
    require(length >= max(train_length, 2), f"length must be at least 2 and train_length, not {length}")
    require(
        length * heads * head_dim <= _MOST_VALUES,
        f"length x heads x head_dim may be at most {_MOST_VALUES:,}: show fewer heads",
    )
    if out is not None:
        plots.check_name(storage.path(out))
    layers = [_layer(each, heads, head_dim, train_length, length) for each in listed]
    names = [each if isinstance(each, str) else repr(each) for each in listed]
    rows = [{"encoding": name} | _measure(layer) for name, layer in zip(names, layers, strict=True)]
    if out is not None:
        plots.Picture(storage.path(out)).save(figure.draw(rows))
    return rows


def _layer(encoding: str | Encoding, heads: int, head_dim: int, *lengths: int) -> UntrainedLayer:
    text = encoding if isinstance(encoding, str) else parse.text_of(encoding)
    layers = sum(entry.repeats for entry in entries(text))
    require(layers == 1, f"{text!r} is a pattern of {layers} layers: name each layer's encoding on its own")
    return UntrainedLayer(ModelConfig(text, layers=1, width=heads * head_dim, heads=heads), *lengths)


def _measure(layer: UntrainedLayer) -> dict:
    distances = np.unique(np.geomspace(1, max(layer.length - 1, 1), _DISTANCES).round().astype(int))
    return {
        "train_length": layer.train_length,
        **layer.costs(),
        "wavelengths": wavelengths(layer),
        "distances": distances.tolist(),
        **{content: logits.tolist() for content, logits in layer.logits(distances).items()},
    }
