"""Beam search through a translator's cache."""

import dataclasses
import functools
import logging
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from pe_jax.data.tokenizers import Tokens
from pe_jax.errors import require
from pe_jax.kernels.sharded import BATCH
from pe_jax.models import precision, sharding
from pe_jax.models.blocks import LayerCache
from pe_jax.models.decoding.reader import empty_caches
from pe_jax.models.heads.translator import Translator
from pe_jax.models.token_info import TokenInfo

log = logging.getLogger(__name__)

_SENTENCES_AT_ONCE = 32  # for each shard of the batch
_MOST_BEAMS = 256


@dataclasses.dataclass(frozen=True)
class Search:
    """Keeps `beams` unfinished translations. A finished one scores log-likelihood / ((5 + length) / 6)^penalty."""

    beams: int = 4
    penalty: float = 0.6

    def __post_init__(self) -> None:
        require(
            0 < self.beams <= _MOST_BEAMS, f"the beams must number from 1 to {_MOST_BEAMS}, not {self.beams}"
        )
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

    One may be as long as any in training, or twice its source's length rounded up to a power of two, whichever is
    more, as far as the encoding reaches. One that has not ended by then is cut, with a warning.
    """
    results: dict[int, list[int]] = {}
    for width, limit in _limits(model, sources).items():
        left = sorted((n for n, x in enumerate(sources) if _width(x) == width), key=lambda n: len(sources[n]))
        longest = len(sources[left[-1]])
        require(
            longest <= limit, f"a sentence has {longest} tokens, and the model's encoding holds only {limit}"
        )
        # A small cache is quicker, and holds most translations. The others are searched for again.
        for steps in sorted({min(2 * width, limit), limit}):
            for batch, tokens in _batches(sources, left, min(width, limit)):
                with precision.full(model):
                    best, are_final = _search(model.at_length(steps), tokens, separator, search, steps, limit)
                for n, row, is_final in zip(batch, best.tolist(), are_final.tolist(), strict=False):
                    if is_final:
                        results[n] = row[1 : row.index(separator, 1)]
                progress(len(results) / len(sources))
            left = [n for n in left if n not in results]
    translations = [results[n] for n in range(len(sources))]
    if cut := count_cut(model, sources, translations):
        log.warning("%d of %d translations did not end, and are cut at the length limit.", cut, len(sources))
    return translations


def count_cut(model: Translator, sources: Sequence[Tokens], translations: Sequence[list[int]]) -> int:
    """How many of the results of `translate` reached its limit."""
    limits = _limits(model, sources)
    return sum(len(x) + 1 == limits[_width(source)] for source, x in zip(sources, translations, strict=True))


def _width(source: Tokens) -> int:
    return max(1 << (len(source) - 1).bit_length(), 16)


def _limits(model: Translator, sources: Sequence[Tokens]) -> dict[int, int]:
    """For each padded width of a source, the most tokens of its translation, counting the ending."""
    wanted = {width: max(2 * width, model.length) for width in sorted(set(map(_width, sources)))}
    return {width: min(n, model.at_length(n).body.max_length or n) for width, n in wanted.items()}


def _batches(
    sources: Sequence[Tokens], members: list[int], width: int
) -> Iterator[tuple[list[int], Int[np.ndarray, "B width"]]]:
    """The members in batches of one size, each beside its sources, which are padded with -1."""
    shards = sharding.ways(*BATCH)
    size = shards * min(_SENTENCES_AT_ONCE, 1 << ((len(members) - 1) // shards).bit_length())
    for batch in (members[start : start + size] for start in range(0, len(members), size)):
        padded = [np.pad(sources[n], (0, width - len(sources[n])), constant_values=-1) for n in batch]
        yield batch, np.resize(np.array(padded, np.int32), (size, width))


@functools.partial(jax.jit, static_argnums=(2, 3, 4, 5))
def _search(
    model: Translator, sources: Int[Array, "B S"], separator: int, search: Search, steps: int, limit: int
) -> tuple[Int[Array, "B steps+1"], Bool[Array, "B"]]:
    """The best translations of up to `steps` tokens, and whether each is also the best of up to `limit`."""
    count, beams, body = len(sources), search.beams, model.body
    is_real = (sources >= 0).astype(jnp.int32)
    states, rows = model.encode(jnp.maximum(sources, 0), is_real), jnp.arange(count)
    memory = [
        jnp.repeat(jnp.stack(jax.vmap(lambda b: b.source.keys_and_values(states))(stack), 1), beams, 2)
        for stack in body.stacks
    ]
    ones, source = jnp.ones((count * beams, 1), jnp.int32), (None, jnp.repeat(is_real, beams, axis=0))

    def advance(state: _State) -> _State:
        pairs = zip(state.caches, memory, strict=True)
        caches = [cache._replace(source=(kv[:, 0], kv[:, 1])) for cache, kv in pairs]
        info = TokenInfo(state.step * ones, ones, consecutive=False, encoder_output=source)
        hidden, caches = body.run(state.tokens[:, :, state.step].reshape(-1, 1), info, caches)
        log_probabilities = jax.nn.log_softmax(model.logits(hidden)).reshape(count, beams, -1)
        totals = state.likelihoods[..., None] + log_probabilities

        # An ending must be among the step's likeliest. Else a smoothed model's floor would let short ones win.
        flat = totals.reshape(count, -1)
        least = jnp.where(state.step == limit - 1, -jnp.inf, jax.lax.top_k(flat, 2 * beams - 1)[0][:, -1:])
        ended = jnp.where(totals[..., separator] >= least, totals[..., separator], -jnp.inf)
        ended = search.score(ended, state.step + 1)
        is_better = ended.max(axis=1) > state.best_score
        best = jnp.where(is_better[:, None], state.tokens[rows, ended.argmax(axis=1)], state.best)

        likelihoods, chosen = jax.lax.top_k(totals.at[..., separator].set(-jnp.inf).reshape(count, -1), beams)
        parents, new = jnp.divmod(chosen, totals.shape[2])
        order = (beams * rows[:, None] + parents).ravel()
        caches = [cache._replace(source=None) for cache in caches]
        caches = jax.tree.map(lambda x: x[:, order] if x.ndim > 1 else x, caches)
        tokens = state.tokens[rows[:, None], parents].at[:, :, state.step + 1].set(new)
        best_score = jnp.maximum(state.best_score, ended.max(axis=1))
        return _State(state.step + 1, caches, tokens, likelihoods, best, best_score)

    def may_improve(state: _State) -> Bool[Array, "B"]:
        return (state.step < limit) & (search.score(state.likelihoods[:, 0], limit) > state.best_score)

    blank = jnp.full((count, beams, steps + 1), separator, jnp.int32)
    alive = jnp.full((count, beams), -jnp.inf, jnp.float32).at[:, 0].set(0)
    caches = empty_caches(body, count * beams, steps)
    start = _State(jnp.int32(0), caches, blank, alive, blank[:, 0], jnp.full(count, -jnp.inf, jnp.float32))
    end = jax.lax.while_loop(lambda state: (state.step < steps) & may_improve(state).any(), advance, start)
    return sharding.constrain(end.best, "everywhere"), sharding.constrain(~may_improve(end), "everywhere")
