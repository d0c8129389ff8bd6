"""Generates tokens after prompts. `decoding/` has the parts."""

import collections
from collections.abc import Callable, Collection, Sequence

import numpy as np
from flax import nnx

from pe_jax.data.tokenizers import Tokens
from pe_jax.encodings.limits import LONGEST
from pe_jax.errors import require
from pe_jax.models.decoding.reader import Reader as Reader
from pe_jax.models.decoding.rows import Row, continue_rows, layers_for
from pe_jax.models.decoding.sampling import Sampling as Sampling
from pe_jax.models.language import LanguageModel

DEFAULT_CHUNK = 512
MOST_ROWS = 2**12


def generate(
    model: LanguageModel,
    prompts: Sequence[Tokens],
    steps: int,
    *,
    sampling: Sampling = Sampling(),  # noqa: B008 (frozen)
    seed: int = 0,
    stop_tokens: Collection[int] = (),
    chunk: int = DEFAULT_CHUNK,
    watch: Callable[[int, list[int]], bool | None] = lambda row, tokens: None,
) -> list[list[int]]:
    """Up to `steps` new tokens after each prompt, on the active mesh.

    A row's tokens depend neither on `steps` nor on the other prompts. Where an encoding depends on the total length,
    `growth` says which form of it serves a row, and the row is read again whenever that changes.

    Args:
        stop_tokens: Each ends a row, and is left out of it.
        chunk: How many tokens of the prompts are read at once, which bounds the memory for activations.
        watch: Is shown a row's number and new tokens each time they grow. A true result ends that row.
    """
    require(model.is_causal, "only a causal model can generate")
    require(len(prompts) and all(map(len, prompts)), "every prompt needs a token, if only the separator")
    require(steps > 0 and chunk > 0, f"the steps and the chunk must be positive, not {steps} and {chunk}")
    require(0 <= seed < 2**31, f"the seed must be from 0 to 2^31 - 1, not {seed}")
    require(
        all(0 <= np.min(prompt) <= np.max(prompt) < model.vocab_size for prompt in prompts),
        f"a prompt has a token outside the vocabulary of {model.vocab_size}",
    )
    longest = max(map(len, prompts))
    check_size(len(prompts), longest + steps)
    total = longest + steps - 1
    limit = model.at_length(total).body.max_length or total
    require(
        total <= limit,
        f"a prompt of {longest} tokens and {steps} new ones need {total} positions; the encoding holds {limit}",
    )

    results: list[list[int]] = [[] for _ in prompts]

    def add_token(row: int, token: int) -> bool:
        """Gives whether the row goes on."""
        if token in stop_tokens:
            return False
        results[row].append(token)
        return not watch(row, results[row]) and len(results[row]) < steps

    unfinished = list(range(len(prompts)))
    while unfinished:
        batches = collections.defaultdict(list)
        for row in unfinished:
            text = np.array([*prompts[row], *results[row]], np.int32)
            stage = layers_for(model, len(prompts[row]), len(text), total)
            batches[stage].append(Row(row, text, len(results[row]), steps - len(results[row])))
        unfinished = []
        for (pattern, holds_until), rows in batches.items():
            staged = nnx.clone(model)
            staged.body.pattern = pattern
            unfinished += continue_rows(staged, rows, sampling, seed, chunk, add_token, holds_until)
    return results


def check_size(rows: int, length: int) -> None:
    """Raises unless `rows` sequences of `length` tokens, with their prompts, are within the limits."""
    require(rows <= MOST_ROWS, f"at most {MOST_ROWS:,} texts can be generated at once, not {rows:,}")
    require(
        rows * length <= LONGEST,
        f"at most {LONGEST:,} tokens, prompts included, can be generated at once, not {rows:,} x {length:,}",
    )
