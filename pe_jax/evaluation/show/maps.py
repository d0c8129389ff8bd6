"""Whole maps of attention on one text, as arrays and as a picture."""

import io
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int
from matplotlib.colors import LogNorm
from matplotlib.figure import Figure

from pe_jax import values
from pe_jax.data import per_token
from pe_jax.data.tokenizers import Tokenizer
from pe_jax.errors import printable, require
from pe_jax.evaluation import plots
from pe_jax.evaluation.loaded import LoadedModel
from pe_jax.models import capture, precision
from pe_jax.models.language import LanguageModel

_MOST_WEIGHTS = 2**29  # that are held at once
_MOST_PANELS = 320
_MOST_LABELS = 64  # tokens that are written along an axis
_PIXELS = 128  # along the side of the smallest panel


class Maps(NamedTuple):
    weights: Float[np.ndarray, "layers heads T T"]
    tokens: list[str]
    layers: list[int]
    heads: list[int]


def by_layer(model: LanguageModel, tokens: Int[np.ndarray, "B T"]) -> Iterator[Float[np.ndarray, "B H T T"]]:
    """The weights of each layer that has attention, computed when asked for. What would fail is raised at once."""
    (batch, length), config = tokens.shape, model.body.config
    model.at_length(length).body.check_length(length)
    _require_room(batch * config.heads, length, "give fewer tokens")
    numbers = capture.attending(model)
    layers = (layer for layer in capture.layers(model, tokens) if layer.number in numbers)

    def following() -> np.ndarray:
        with precision.full(model):
            parts = next(layers).attention(np.arange(length), with_sinks=True)
            return np.concatenate([part for _, part in parts], axis=2, dtype=np.float32)

    return (following() for _ in numbers)


def of_text(
    loaded: LoadedModel, text: str, layers: Sequence[int] | None = None, heads: Sequence[int] | None = None
) -> Maps:
    """The maps of these layers and heads, which count from 0, or of all."""
    require(text.strip(), "there is no text to attend to")
    tokens, config = loaded.model.opened(loaded.documents([text])[0]), loaded.model.body.config
    layers, heads = _chosen("layers", layers, config.layers), _chosen("heads", heads, config.heads)
    pattern = loaded.model.body.pattern
    attending = [number for number in range(config.layers) if pattern[number % len(pattern)].attends]
    layers = [number for number in layers if number in attending]
    require(layers, f"none of these layers has attention. Those that do: {attending or 'none'}")
    _require_room(len(layers) * len(heads), len(tokens), "give less text, or pick some layers or heads")
    every = zip(
        attending[: attending.index(layers[-1]) + 1], by_layer(loaded.model, tokens[None]), strict=False
    )
    weights = np.stack([own[0, heads] for number, own in every if number in layers])
    return Maps(weights, [_spelt(loaded.tokenizer, x) for x in per_token.ids(tokens).tolist()], layers, heads)


def arrays(maps: Maps) -> bytes:
    """An .npz file, with an array for each field."""
    np.savez(content := io.BytesIO(), **maps._asdict())
    return content.getvalue()


def plot(maps: Maps) -> Figure:
    """A row of panels for each layer, and a column for each head. In a panel, each query has a row."""
    down, across, length, _ = maps.weights.shape
    require(
        down * across <= _MOST_PANELS,
        f"a picture holds {_MOST_PANELS} maps, and not {down * across:,}: pick some layers or heads",
    )
    has_labels = length <= _MOST_LABELS and length * max(down, across) <= 400
    side = max(0.11 * length, 1.8) if has_labels else min(max(12 / max(down, across), 1.2), 5)
    figure = plots.new(2 + side * across, 1.2 + side * down)
    grid = figure.subplots(down, across, squeeze=False)
    scale, edges = LogNorm(least := 0.1 / length, 1), (-0.5, length - 0.5, length - 0.5, -0.5)
    labels = [plots.escaped(printable(x[:16], keep="").replace(" ", "\u2423")) for x in maps.tokens]
    for (y, x), axes in np.ndenumerate(grid):
        shown = _pooled(maps.weights[y, x]).clip(min=least)
        image = axes.imshow(shown, "magma_r", scale, extent=edges, interpolation="nearest")
        axes.set_title(f"head {maps.heads[x]}" * (y == 0), fontsize="medium")
        axes.set_ylabel(f"layer {maps.layers[y]}" * (x == 0))
        for axis, is_outer, turn in [(axes.xaxis, y == down - 1, 90), (axes.yaxis, x == 0, 0)]:
            if not is_outer:
                axis.set_ticks([])
            elif has_labels:
                axis.set_ticks(range(length), labels, fontsize=6.5, rotation=turn)
            else:
                axis.set_ticks(
                    [0, length // 2, length - 1], fontsize="small", labels=[0, length // 2, length - 1]
                )
        axes.tick_params(length=0 if has_labels else 2)
    figure.supxlabel("key", fontsize="medium")
    figure.supylabel("query", fontsize="medium")
    figure.colorbar(image, ax=grid, label="weight", format="%g", shrink=min(4 / (side * down), 0.9), pad=0.02)
    return figure


def _pooled(weights: Float[np.ndarray, "T T"]) -> np.ndarray:
    """The greatest of each block that shares a pixel, so that a thin line does not vanish."""
    starts = np.arange(0, len(weights), -(-len(weights) // _PIXELS))
    return np.maximum.reduceat(np.maximum.reduceat(weights, starts, axis=0), starts, axis=1)


def _chosen(name: str, asked: object, count: int) -> list[int]:
    listed = list(asked) if isinstance(asked, range | np.ndarray) else asked
    found = sorted(set(range(count) if asked is None else values.convert(tuple[int, ...], listed, name)))
    require(
        found and 0 <= found[0] <= found[-1] < count, f"{name} must be from 0 to {count - 1}, not {found}"
    )
    return found


def _require_room(count: int, length: int, advice: str) -> None:
    require(
        count * length**2 <= _MOST_WEIGHTS,
        f"{count:,} maps of {length:,} tokens are {count * length**2:,} weights, and the limit is "
        f"{_MOST_WEIGHTS:,}: {advice}",
    )


def _spelt(tokenizer: Tokenizer, token: int) -> str:
    """Its number, if it has no text or is part of a character."""
    text = tokenizer.spell([token]) if token < tokenizer.vocab_size else ""
    return text if text and "\ufffd" not in text else f"<{token}>"
