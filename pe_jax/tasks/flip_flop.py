"""Flip-flop language modelling (Liu et al. 2023, arXiv 2306.00946): recall the last bit that was written."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray

from pe_jax.data.prepared.dataset import Dataset, Split
from pe_jax.data.prepared.splits import NAMES
from pe_jax.data.prepared.writer import Piece
from pe_jax.data.tokenizers import Symbols, Tokenizer, Tokens
from pe_jax.errors import UserError, require, require_positive
from pe_jax.models.config import ModelConfig
from pe_jax.models.language import LanguageModel
from pe_jax.tasks.base import Batch, Example, TaskConfig
from pe_jax.tasks.symbolic import Symbolic

SYMBOLS = Symbols.of("wri01")
WRITE, READ, IGNORE, ZERO, ONE = SYMBOLS.numbers("wri01")
SHORTEST = 96  # from here on, a held-out sequence is all but sure to be new


@dataclasses.dataclass(frozen=True)
class FlipFlopConfig(TaskConfig):
    ignore: float = 0.8  # the share of instructions that are to be ignored, in training
    examples: int = 1_000_000

    def __post_init__(self) -> None:
        require(0 <= self.ignore < 1, f"task.ignore must be in [0, 1), not {self.ignore}")
        require_positive("task", self, "examples")


def draw(split: str, index: int, length: int, ignore: float) -> Tokens:
    """Instructions and bits in turn, from a write to a read. A read's bit is the last that was written."""
    require(
        length % 2 == 0 and length >= SHORTEST,
        f"flip-flop needs an even length of {SHORTEST} or more, not {length}",
    )
    rng, count = np.random.default_rng([NAMES.index(split), index, length]), length // 2
    instructions = rng.choice([WRITE, READ, IGNORE], count, p=[(1 - ignore) / 2, (1 - ignore) / 2, ignore])
    instructions[[0, -1]], bits = (WRITE, READ), rng.choice([ZERO, ONE], count)
    written = np.maximum.accumulate(np.arange(count) * (instructions == WRITE))
    return np.stack([instructions, np.where(instructions == READ, bits[written], bits)], axis=1).ravel()


class FlipFlop(Symbolic):
    """An example is one sequence of `train.length` tokens. The loss is on the bits after reads alone."""

    Config = FlipFlopConfig
    evaluations = ("flip_flop",)
    unused_keys = (*Symbolic.unused_keys, "path", "hold_out_every")

    def symbols(self) -> Symbols:
        return SYMBOLS

    def find_dataset(self) -> Dataset:
        sample = [
            Piece(s, True, draw(s, n, self.length, self.config.ignore)) for s in NAMES for n in range(8)
        ]
        return self.sampled(sample)

    def held_out(self, path: str, tokenizer: Tokenizer, split: str = "validation") -> Split:
        raise UserError("--data cannot apply: task=flip_flop makes its own sequences")

    def size(self, split: str) -> int:
        return self.config.examples

    def example(self, split: str, index: int, key: np.random.Generator) -> Example:
        return {"tokens": draw(split, index, self.length, self.config.ignore).astype(np.int32)}

    def example_shapes(self) -> dict[str, jax.ShapeDtypeStruct]:
        return {"tokens": jax.ShapeDtypeStruct((self.length,), jnp.int32)}

    def model(self, config: ModelConfig, key: PRNGKeyArray) -> LanguageModel:
        return LanguageModel(config, self.vocab_size, self.length, key)

    def loss(self, model: LanguageModel, batch: Batch, key: PRNGKeyArray | None) -> tuple[Array, Array]:
        tokens = batch["tokens"]
        targets, weights = jnp.roll(tokens, -1, axis=1), (tokens == READ).astype(jnp.float32)
        return model.total_loss(model.body(tokens, key=key), targets, weights), weights.sum()
