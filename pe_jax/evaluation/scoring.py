"""Scores many sequences: of unequal lengths, with logits for the targets alone, or every token of one length."""

import itertools
import logging
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from pe_jax.data import per_token
from pe_jax.data.tokenizers import Tokenizer, Tokens, shared_length
from pe_jax.errors import require
from pe_jax.evaluation import packing
from pe_jax.evaluation.base import Progress, no_progress
from pe_jax.evaluation.loaded import LoadedModel
from pe_jax.kernels.sharded import BATCH
from pe_jax.models import precision, sharding
from pe_jax.models.language import LanguageModel

log = logging.getLogger(__name__)

_TARGETS_AT_ONCE = 512
_TOKENS_AT_ONCE = 4096  # for each shard of the batch


class Request(NamedTuple):
    """Asks for the likelihood of `tokens[start:]`, given the tokens before. `start` is 1 or more."""

    tokens: Tokens
    start: int


class Scored(NamedTuple):
    losses: Float[np.ndarray, "targets"]  # in nats
    is_greedy: Bool[np.ndarray, "targets"]  # whether each target is the model's first choice

    @property
    def log_likelihood(self) -> float:
        return -float(self.losses.sum())


def continuations(tokenizer: Tokenizer, context: str, endings: Sequence[str]) -> list[Request]:
    """A request for each ending of a document that opens with `context`.

    The text is tokenised whole, as in training. If a token spans the join, scoring starts with that token,
    and at the same place for every ending, so that their likelihoods can be compared.
    """
    texts = [context.rstrip(), *(context + ending for ending in endings)]
    encoded = list(map(tokenizer.opened, tokenizer.encode_batch(texts)))
    return [Request(tokens, shared_length(*encoded)) for tokens in encoded[1:]]


def with_tags(loaded: LoadedModel, requests: Sequence[Request], texts: Sequence[str]) -> list[Request]:
    """The requests for these whole texts, with tags if the model needs a parse."""
    documents = loaded.documents(texts) if loaded.tagger else [request.tokens for request in requests]
    return [Request(tokens, start) for tokens, (_, start) in zip(documents, requests, strict=True)]


def cut_to_context(
    loaded: LoadedModel, requests: Sequence[Request], context: int | None
) -> tuple[list[Request], list[bool]]:
    """The requests, cut to their last `context` inputs if that is given, and whether each was cut.

    Without `context` nothing is cut, and inputs that are longer than any in training get a warning.
    """
    if context is None:
        if longer := sum(len(tokens) - 1 > loaded.train_length for tokens, _ in requests):
            message = "%d of %d inputs to %s exceed its training length, %d. --context would cut them."
            log.warning(message, longer, len(requests), loaded.name, loaded.train_length)
        return list(requests), [False] * len(requests)
    most = max((len(tokens) - start for tokens, start in requests), default=1)
    require(context >= most, f"a context of {context} tokens cannot hold a continuation of {most}")
    excess = [max(len(tokens) - 1 - context, 0) for tokens, _ in requests]
    if cut := sum(map(bool, excess)):
        log.warning("%d of %d inputs to %s are cut to %d tokens.", cut, len(requests), loaded.name, context)
    return [Request(r.tokens[n:], r.start - n) for r, n in zip(requests, excess, strict=True)], list(
        map(bool, excess)
    )


def score(
    model: LanguageModel, requests: Sequence[Request], progress: Progress = no_progress
) -> list[Scored]:
    """The result of each request, on the active mesh. One that is too long for the encoding raises."""
    own = [model.passes(tokens, start) if start < len(tokens) else [] for tokens, start in requests]
    passes = list(itertools.chain(*own))
    found: dict[int, np.ndarray] = {}
    for hidden, starts in packing.states(model, [each.inputs for each in passes], progress):
        places = np.concatenate([start + passes[index].places for index, start in starts.items()])
        targets = [passes[index].targets for index in starts]
        results = _scores(model, hidden, places, np.concatenate(targets))
        found |= dict(
            zip(starts, np.split(results, np.cumsum(list(map(len, targets))), axis=1), strict=False)
        )
    numbers = itertools.count()
    joined = (np.hstack([np.zeros((2, 0)), *(found[next(numbers)] for _ in each)]) for each in own)
    return [Scored(losses, is_greedy > 0) for losses, is_greedy in joined]


def batch_size(length: int, most_per_shard: int = _TOKENS_AT_ONCE) -> int:
    """How many sequences of this length to run at once, on the active mesh."""
    return sharding.ways(*BATCH) * min(max(_TOKENS_AT_ONCE // length, 1), most_per_shard)


def token_losses(
    model: LanguageModel, sequences: Int[np.ndarray, "N T+1"], progress: Progress = no_progress
) -> Float[np.ndarray, "N T"]:
    """The loss of each token but the first, on the active mesh.

    Every host passes the same sequences and gets all the losses, so none runs out of work before another.
    """
    count, length = sequences.shape[0], sequences.shape[1] - 1
    model, shards = model.at_length(length), sharding.ways(*BATCH)
    size = batch_size(length, -(-count // shards))
    results = []
    for start in range(0, count, size):
        batch = sequences[start : start + size].astype(np.int32)
        results.append(np.asarray(_losses(model, np.resize(batch, (size, length + 1))))[: len(batch)])
        progress((start + len(batch)) / count)
    return np.concatenate(results).astype(np.float64)


def _scores(
    model: LanguageModel, hidden: Array, places: np.ndarray, targets: np.ndarray
) -> Float[np.ndarray, "2 N"]:
    """Each target's loss, and whether it is the first choice, from a bounded number of logits at a time."""
    size = min(_TARGETS_AT_ONCE, max(packing.power_of_two(len(places)), 64))
    wanted = np.pad(np.stack([places, targets]).astype(np.int32), [(0, 0), (0, -len(places) % size)])
    parts = [_head(model, hidden, *chunk) for chunk in np.split(wanted, wanted.shape[1] // size, axis=1)]
    return np.concatenate(jax.device_get(parts), axis=1, dtype=np.float64)


@jax.jit
def _losses(model: LanguageModel, sequences: Array) -> Array:
    with precision.full(model):
        return sharding.constrain(model.sequence_losses(sequences), "everywhere")


@jax.jit
def _head(model: LanguageModel, hidden: Array, places: Array, targets: Array) -> tuple[Array, Array]:
    states, words = hidden.reshape(1, -1, hidden.shape[-1])[:, places], per_token.ids(targets)
    with precision.full(model):
        logits, extra_losses = model.logits(states)[0], model.extra_losses(states, targets[None])
    losses = jax.nn.logsumexp(logits, axis=-1) - jnp.take_along_axis(logits, words[:, None], axis=1)[:, 0]
    losses = (losses[None] + extra_losses)[0]
    return sharding.constrain(losses, "everywhere"), sharding.constrain(
        logits.argmax(axis=-1) == words, "everywhere"
    )
