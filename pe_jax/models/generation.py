"""Reading a prompt in chunks through a cache, and then choosing tokens one at a time."""

import collections
import dataclasses
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from pe_jax.data import per_token
from pe_jax.data.tokenizers import Tokens
from pe_jax.encodings import growth
from pe_jax.encodings.limits import LONGEST
from pe_jax.errors import require
from pe_jax.kernels.sharded import BATCH
from pe_jax.models import cpu, sharding
from pe_jax.models.blocks import LayerCache
from pe_jax.models.language import LanguageModel
from pe_jax.models.layers import Hidden
from pe_jax.models.pattern import LayerKind
from pe_jax.models.token_info import TokenInfo
from pe_jax.models.transformer import Transformer, run_stacks

DEFAULT_CHUNK = 512
MOST_ROWS = 2**12


@dataclasses.dataclass(frozen=True)
class Sampling:
    """How the next token is chosen.

    Attributes:
        temperature: Divides the logits. 0 is greedy.
        top_k: Keeps only this many of the likeliest tokens, and any that tie with the last.
        top_p: Then keeps the fewest likeliest tokens whose probabilities reach this sum.
    """

    temperature: float = 0.0
    top_k: int | None = None
    top_p: float | None = None

    def __post_init__(self) -> None:
        require(0 <= self.temperature < np.inf, f"the temperature must be 0 or more, not {self.temperature}")
        require(self.top_k is None or self.top_k > 0, f"top-k must be positive, not {self.top_k}")
        require(self.top_p is None or 0 < self.top_p <= 1, f"top-p must be in (0, 1], not {self.top_p}")
        require(
            self.temperature > 0 or (self.top_k is None and self.top_p is None),
            "top-k and top-p have no effect on greedy decoding: give a temperature above 0",
        )

    def choose(self, logits: Float[Array, "vocab_size"], key: PRNGKeyArray) -> Int[Array, ""]:
        if self.temperature == 0:
            return logits.argmax()
        logits = (logits - logits.max()) / self.temperature
        if self.top_k is not None:
            least = jax.lax.top_k(logits, min(self.top_k, len(logits)))[0][-1]
            logits = jnp.where(logits >= least, logits, -jnp.inf)
        if self.top_p is not None:
            ranked = jnp.sort(logits, descending=True)
            shares = jax.nn.softmax(ranked)
            least = ranked.min(where=jnp.cumsum(shares) - shares < self.top_p, initial=0.0)
            logits = jnp.where(logits >= least, logits, -jnp.inf)
        return jax.random.categorical(key, logits)


class Reader:
    """A model partway through a batch of sequences. It gives what a pass over each whole sequence would."""

    def __init__(self, body: Transformer, batch: int, capacity: int) -> None:
        self.body, self.capacity = body, capacity
        self.stages = [jax.tree.flatten(stacks) for stacks in cpu.stages(list(body.stacks))]
        self.caches = [empty_caches(body, batch, capacity, len(self.stages)) for _ in self.stages]
        self.filled, self.lengths = 0, np.zeros(batch, np.int32)
        self.has_ended = np.zeros(batch, bool)

    def read(self, tokens: Int[np.ndarray, "B T"], is_real: Bool[np.ndarray, "B T"] | None = None) -> Hidden:
        """The final states of the next tokens. Padding, where `is_real` is false, may open or end a row."""
        is_real = np.ones(tokens.shape, bool) if is_real is None else is_real
        lengths = self.lengths[:, None] + np.cumsum(is_real, axis=1, dtype=np.int32)
        is_ending = ~is_real & (lengths > 0)
        has_ended = self.has_ended[:, None] | np.logical_or.accumulate(is_ending, axis=1)
        require(
            not (is_real & has_ended).any(), "padding must come before a row's first token or after its last"
        )
        filled = self.filled + tokens.shape[1]
        require(filled <= self.capacity, f"the cache holds {self.capacity} tokens, and this makes {filled}")
        self.body.check_length(int(lengths.max()))
        inputs = tokens.astype(np.int32), np.maximum(lengths - 1, 0), is_real.astype(np.int32)
        x, facts = enter(self.body, *inputs)
        layout = self.body.config, self.body.pattern, self.stages[0][1]
        for number, (arrays, _) in enumerate(self.stages):
            x, self.caches[number] = run_stage(layout, arrays, self.caches[number], x, facts, number)
        self.filled, self.lengths, self.has_ended = filled, lengths[:, -1], has_ended[:, -1]
        return _leave(self.body.norm, x)


def check_size(rows: int, length: int) -> None:
    """Raises unless `rows` sequences of `length` tokens, with their prompts, are within the limits."""
    require(rows <= MOST_ROWS, f"at most {MOST_ROWS:,} texts can be generated at once, not {rows:,}")
    require(
        rows * length <= LONGEST,
        f"at most {LONGEST:,} tokens, prompts included, can be generated at once, not {rows:,} x {length:,}",
    )


def generate(
    model: LanguageModel,
    prompts: Sequence[Tokens],
    steps: int,
    *,
    sampling: Sampling = Sampling(),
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
    check_size(len(prompts), (longest := max(map(len, prompts))) + steps)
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
            stage = _stage(model, len(prompts[row]), len(text), total)
            batches[stage].append(_Row(row, text, len(results[row]), steps - len(results[row])))
        unfinished = []
        for (pattern, holds_until), rows in batches.items():
            staged = nnx.clone(model)
            staged.body.pattern = pattern
            unfinished += _continue_rows(staged, rows, sampling, seed, chunk, add_token, holds_until)
    return results


class _Row(NamedTuple):
    number: int  # among the prompts
    text: Tokens  # its prompt, and the tokens that were chosen so far
    steps_done: int
    steps_left: int


def _stage(
    model: LanguageModel, prompt_length: int, length: int, total: int
) -> tuple[tuple[LayerKind, ...], int]:
    """The layers that serve a row which has `length` tokens so far, and the greatest length that they serve."""
    stages = [growth.stage(kind.encoding, prompt_length, length, total) for kind in model.body.pattern]
    kinds = zip(model.body.pattern, stages, strict=True)
    pattern = tuple(kind._replace(encoding=stage.encoding) for kind, stage in kinds)
    return pattern, min(stage.holds_until for stage in stages)


def _continue_rows(
    model: LanguageModel,
    rows: list[_Row],
    sampling: Sampling,
    seed: int,
    chunk: int,
    add_token: Callable[[int, int], bool],
    holds_until: int,
) -> list[int]:
    """Adds tokens to each row until it ends or is longer than `holds_until`. Gives the numbers of the latter."""
    steps = max(min(row.steps_left, holds_until - len(row.text) + 1) for row in rows)
    reader, hidden = _read_texts(model, [row.text for row in rows], steps - 1, chunk)
    spare_rows = 0, len(hidden) - len(rows)
    numbers = np.pad(np.array([row.number for row in rows], np.int32), spare_rows)
    steps_done = np.pad(np.array([row.steps_done for row in rows], np.int32), spare_rows)

    is_open, outgrown = np.arange(len(hidden)) < len(rows), []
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
    return outgrown


def _read_texts(model: LanguageModel, texts: list[Tokens], room: int, chunk: int) -> tuple[Reader, Hidden]:
    """A reader that has read the texts and has `room` for more tokens, and the states of its last chunk.

    Texts are padded on the left, so that all rows write to the same slots and every chunk has one shape.
    """
    longest = max(map(len, texts))
    chunks = -(-longest // chunk)
    width, batch = longest + -longest % chunks, len(texts) + -len(texts) % sharding.ways(*BATCH)
    padded = np.full((batch, width), -1, np.int32)
    for row, text in enumerate(texts):
        padded[row, width - len(text) :] = text
    is_real = padded >= 0
    tokens = np.asarray(_inputs(model, np.maximum(padded, 0), is_real.astype(np.int32)))
    reader = Reader(model.body, batch, width + room)
    for part in np.split(np.arange(width), chunks):
        hidden = reader.read(tokens[:, part], is_real[:, part])
    return reader, hidden


empty_caches = jax.jit(Transformer.empty_caches, static_argnums=(1, 2, 3))


@jax.jit
def _inputs(model: LanguageModel, tokens: Array, segment_ids: Array) -> Array:
    return sharding.constrain(model.inputs(tokens, segment_ids), "everywhere")


@jax.jit
def enter(body: Transformer, tokens: Array, positions: Array, segment_ids: Array) -> tuple[Hidden, dict]:
    """What the first layer reads, and the arrays of its `TokenInfo`."""
    x, info = body.input(tokens, TokenInfo(positions, segment_ids, consecutive=False))
    return x, {"positions": info.positions, "segment_ids": segment_ids, "tags": info.tags}


@jax.jit(static_argnums=0, donate_argnums=2)
def run_stage(
    layout: tuple, arrays: list[Array], caches: list[LayerCache], x: Hidden, facts: dict, number: int
) -> tuple[Hidden, list[LayerCache]]:
    """Runs one stage's layers. Its weights come flattened, since flattening them would outlast a small layer."""
    config, pattern, structure = layout
    stacks, info = jax.tree.unflatten(structure, arrays), TokenInfo(**facts, consecutive=False)
    return run_stacks(config, pattern, stacks, x, info, caches, first=number * len(arrays[0]))


@jax.jit
def _leave(norm: Callable[[Hidden], Hidden], x: Hidden) -> Hidden:
    return norm(x)


@jax.jit(static_argnums=2)
def next_tokens(
    model: LanguageModel,
    hidden: Hidden,
    sampling: Sampling,
    seed: int,
    steps: Int[np.ndarray, "B"] | int,
    rows: Int[np.ndarray, "B"] | None = None,
) -> Array:
    """A row's random key follows from its step and its number, which by default is its place in the batch."""

    def key_for(step: Array, row: Array) -> PRNGKeyArray:
        return jax.random.fold_in(jax.random.fold_in(jax.random.key(seed), step), row)

    numbers = jnp.arange(len(hidden)) if rows is None else jnp.asarray(rows)
    keys = jax.vmap(key_for)(jnp.broadcast_to(steps, len(hidden)), numbers)
    chosen = jax.vmap(sampling.choose)(model.logits(hidden[:, -1:])[:, 0], keys)
    return sharding.constrain(model.following(hidden[:, -1:], chosen[:, None]), "everywhere")
