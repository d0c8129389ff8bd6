"""The model under evaluation, and the one way to run it over many sequences."""

import dataclasses
from collections.abc import Callable

import jax
import numpy as np
from jaxtyping import Array, Float, Int

from pe_jax.data.tokenizers import Tokenizer
from pe_jax.kernels.sharded import BATCH
from pe_jax.models import sharding
from pe_jax.models.language import LanguageModel

_TOKENS_AT_ONCE = 4096  # for each shard of the batch

Progress = Callable[[int], None]  # told of each number of tokens done


@dataclasses.dataclass(frozen=True)
class Subject:
    name: str
    model: LanguageModel
    tokenizer: Tokenizer
    train_length: int


def token_losses(
    model: LanguageModel, sequences: Int[np.ndarray, "N T+1"], progress: Progress = lambda _: None
) -> Float[np.ndarray, "N T"]:
    """The loss of each token but the first, given those before it, on the active mesh.

    Every host passes the same sequences and gets all the losses, so none runs out of work before another.
    """
    count, length = sequences.shape[0], sequences.shape[1] - 1
    model, shards = model.at_length(length), sharding.ways(*BATCH)
    size = shards * min(max(_TOKENS_AT_ONCE // length, 1), -(-count // shards))
    results = []
    for start in range(0, count, size):
        batch = sequences[start : start + size].astype(np.int32)
        results.append(np.asarray(_losses(model, np.resize(batch, (size, length + 1))))[: len(batch)])
        progress(len(batch) * length)
    return np.concatenate(results).astype(np.float64)


@jax.jit
def _losses(model: LanguageModel, sequences: Array) -> Array:
    tokens, targets = (sharding.constrain(x, "tokens") for x in (sequences[:, :-1], sequences[:, 1:]))
    return sharding.constrain(model.losses(model.decoder(tokens), targets), "everywhere")
