"""Continuing a batch of texts, one token at a time, for as long as one form of the encoding serves them."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from pe_jax import waiting
from pe_jax.data import per_token
from pe_jax.data.tokenizers import Tokens
from pe_jax.encodings import growth
from pe_jax.models.decoding.reader import read_texts
from pe_jax.models.decoding.sampling import Sampling, next_tokens
from pe_jax.models.language import LanguageModel
from pe_jax.models.pattern import LayerKind


class Row(NamedTuple):
    number: int  # among the prompts
    text: Tokens  # its prompt, and the tokens that were chosen so far
    steps_done: int
    steps_left: int


def layers_for(
    model: LanguageModel, prompt_length: int, length: int, total: int
) -> tuple[tuple[LayerKind, ...], int]:
    """The layers that serve a row which has `length` tokens so far, and the greatest length that they serve."""
    stages = [growth.stage(kind.encoding, prompt_length, length, total) for kind in model.body.pattern]
    kinds = zip(model.body.pattern, stages, strict=True)
    pattern = tuple(kind._replace(encoding=stage.encoding) for kind, stage in kinds)
    return pattern, min(stage.holds_until for stage in stages)


def continue_rows(
    model: LanguageModel,
    rows: list[Row],
    sampling: Sampling,
    seed: int,
    chunk: int,
    add_token: Callable[[int, int], bool],
    holds_until: int,
) -> list[int]:
    """Adds tokens to each row until it ends or is longer than `holds_until`. Gives the numbers of the latter."""
    steps = max(min(row.steps_left, holds_until - len(row.text) + 1) for row in rows)
    reader, hidden = read_texts(model, [row.text for row in rows], steps - 1, chunk)
    spare_rows = 0, len(hidden) - len(rows)
    numbers = np.pad(np.array([row.number for row in rows], np.int32), spare_rows)
    steps_done = np.pad(np.array([row.steps_done for row in rows], np.int32), spare_rows)

    is_open = np.arange(len(hidden)) < len(rows)
    outgrown = []
    with waiting.on("generating") as wait:
        for step in range(steps):
            following = np.asarray(next_tokens(model, hidden, sampling, seed, steps_done + step, numbers))
            chosen = per_token.ids(following[:, 0])
            for place in np.flatnonzero(is_open):
                row = rows[place]
                is_open[place] = add_token(row.number, int(chosen[place]))
                if is_open[place] and len(row.text) + step >= holds_until:
                    is_open[place] = False
                    outgrown.append(row.number)
            if not is_open.any():
                break
            hidden = reader.read(following, is_open[:, None])
            wait.advance((step + 1) / steps)
    return outgrown
