"""Beam search through a translator's cache."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from pe_jax.data.tokenizers import Tokens
from pe_jax.errors import require
from pe_jax.kernels.sharded import BATCH
from pe_jax.models import generation, sharding
from pe_jax.models.cache import LayerCache
from pe_jax.models.placement import Placement
from pe_jax.models.translator import Translator

_SENTENCES_AT_ONCE = 32  # for each shard of the batch


@dataclasses.dataclass(frozen=True)
class Search:
    """Keeps `beams` unfinished translations. A finished one scores log-likelihood / ((5 + length) / 6)^penalty."""

    beams: int = 4
    penalty: float = 0.6

    def __post_init__(self) -> None:
        require(self.beams > 0, f"the number of beams must be positive, not {self.beams}")
        require(0 <= self.penalty < np.inf, f"the length penalty must be 0 or more, not {self.penalty}")

    def score(self, log_likelihood: Array, length: Array | int) -> Array:
        return log_likelihood / ((5 + length) / 6) ** self.penalty


class _State(NamedTuple):
    step: Array
    caches: list[LayerCache]
    tokens: Int[Array, "B beams steps+1"]
    likelihoods: Float[Array, "B beams"]
    best: Int[Array, "B steps+1"]  # of the finished
    best_score: Float[Array, "B"]


def translate(
    model: Translator,
    sources: Sequence[Tokens],
    separator: int,
    search: Search = Search(),
    progress: Callable[[float], None] = lambda share: None,
) -> list[list[int]]:
    """The best translation of each source, which starts with the separator, on the active mesh.

    One is ended at twice its source's length, rounded up to a power of two from 32, or where the encoding ends.
    """
    widths = [max(1 << (len(source) - 1).bit_length(), 16) for source in sources]
    limit = model.at_length(2 * max(widths)).body.max_length or 2 * max(widths)
    longest = max(map(len, sources))
    require(longest <= limit, f"a sentence has {longest} tokens, and the model's encoding holds only {limit}")
    results: dict[int, list[int]] = {}
    for width in sorted(set(widths)):
        members = sorted((n for n, own in enumerate(widths) if own == width), key=lambda n: len(sources[n]))
        shards, steps = sharding.ways(*BATCH), min(2 * width, limit)
        size = shards * min(_SENTENCES_AT_ONCE, -(-len(members) // shards))
        for batch in (members[start : start + size] for start in range(0, len(members), size)):
            padded = [
                np.pad(sources[n], (0, min(width, limit) - len(sources[n])), constant_values=-1)
                for n in batch
            ]
            tokens = np.resize(np.array(padded, np.int32), (size, min(width, limit)))
            found = np.asarray(_search(model.at_length(steps), tokens, separator, search, steps))
            results |= {
                n: row[: row.index(separator)] for n, row in zip(batch, found[:, 1:].tolist(), strict=False)
            }
            progress(len(results) / len(sources))
    return [results[n] for n in range(len(sources))]


@functools.partial(jax.jit, static_argnums=(2, 3, 4))
def _search(
    model: Translator, sources: Int[Array, "B S"], separator: int, search: Search, steps: int
) -> Array:
    count, beams, body = len(sources), search.beams, model.body
    is_real = (sources >= 0).astype(jnp.int32)
    states, rows = model.encode(jnp.maximum(sources, 0), is_real), jnp.arange(count)
    memory = [
        jnp.repeat(jnp.stack(jax.vmap(lambda b: b.remember(states))(own), 1), beams, 2) for own in body.stacks
    ]
    ones, source = jnp.ones((count * beams, 1), jnp.int32), (None, jnp.repeat(is_real, beams, axis=0))

    def advance(state: _State) -> _State:
        caches = [
            cache._replace(source=(own[:, 0], own[:, 1]))
            for cache, own in zip(state.caches, memory, strict=True)
        ]
        placement = Placement(state.step * ones, ones, consecutive=False, source=source)
        hidden, caches = body.run(state.tokens[:, :, state.step].reshape(-1, 1), placement, caches)
        totals = state.likelihoods[..., None] + jax.nn.log_softmax(model.logits(hidden)).reshape(
            count, beams, -1
        )

        # An ending must be among the step's likeliest. Else a smoothed model's floor would let short ones win.
        flat = totals.reshape(count, -1)
        least = jnp.where(state.step == steps - 1, -jnp.inf, jax.lax.top_k(flat, 2 * beams - 1)[0][:, -1:])
        ended = jnp.where(totals[..., separator] >= least, totals[..., separator], -jnp.inf)
        ended = search.score(ended, state.step + 1)
        is_better = ended.max(axis=1) > state.best_score
        best = jnp.where(is_better[:, None], state.tokens[rows, ended.argmax(axis=1)], state.best)

        likelihoods, chosen = jax.lax.top_k(totals.at[..., separator].set(-jnp.inf).reshape(count, -1), beams)
        parents, new = jnp.divmod(chosen, totals.shape[2])
        order = (beams * rows[:, None] + parents).ravel()
        caches = [
            jax.tree.map(lambda x: x[:, order] if x.ndim > 1 else x, own._replace(source=None))
            for own in caches
        ]
        tokens = state.tokens[rows[:, None], parents].at[:, :, state.step + 1].set(new)
        return _State(
            state.step + 1,
            caches,
            tokens,
            likelihoods,
            best,
            jnp.maximum(state.best_score, ended.max(axis=1)),
        )

    def may_improve(state: _State) -> Array:
        return (state.step < steps) & (search.score(state.likelihoods[:, 0], steps) > state.best_score).any()

    blank = jnp.full((count, beams, steps + 1), separator, jnp.int32)
    alive = jnp.full((count, beams), -jnp.inf, jnp.float32).at[:, 0].set(0)
    caches = generation.empty_caches(body, count * beams, steps)
    start = _State(jnp.int32(0), caches, blank, alive, blank[:, 0], jnp.full(count, -jnp.inf, jnp.float32))
    return sharding.constrain(jax.lax.while_loop(may_improve, advance, start).best, "everywhere")
