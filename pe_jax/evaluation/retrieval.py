"""Retrieval on a grid of lengths and depths: whether a model uses its far context, or only survives it."""

import dataclasses
import itertools
import math
import zlib
from collections.abc import Sequence

import numpy as np

from pe_jax.data.tokenizers import Tokenizer, Tokens
from pe_jax.errors import require, require_choice
from pe_jax.evaluation import scoring
from pe_jax.evaluation.subject import Progress, Rows, Subject, unwatched
from pe_jax.tasks import needles

DEFAULT_TRIALS = 10
DEFAULT_DEPTHS = (0.0, 0.25, 0.5, 0.75, 1.0)

# The filler when there is no text to take it from.
_MONOTONE = " The tide comes in. The tide goes out. The gulls fly over the harbour. Nothing else happens."

Cells = dict[tuple[str, int, float], list[needles.Problem]]  # by kind, length and depth


@dataclasses.dataclass(frozen=True)
class Grid:
    kinds: Sequence[str]
    lengths: Sequence[int]
    depths: Sequence[float] = DEFAULT_DEPTHS
    trials: int = DEFAULT_TRIALS
    seed: int = 0

    def __post_init__(self) -> None:
        for kind in self.kinds:
            require_choice("kind of retrieval", kind, needles.KINDS)
        require(all(0 <= d <= 1 for d in self.depths), f"depths must be from 0 to 1, not {list(self.depths)}")
        require(self.trials > 0, f"the number of trials must be positive, not {self.trials}")
        require(self.seed >= 0, f"the seed cannot be negative, as {self.seed} is")

    def problems(self, tokenizer: Tokenizer, filler: Tokens | None = None) -> Cells:
        """A trial has the same needle and filler in every cell, so that only length and depth vary."""
        text = tokenizer.encode(_MONOTONE) if filler is None else filler

        def trial(kind: str, length: int, depth: float, number: int) -> needles.Problem:
            rng = np.random.default_rng([self.seed, zlib.crc32(kind.encode()), number])
            return needles.problem(kind, tokenizer, text, rng, length=length, depth=depth, held_out=True)

        cells = itertools.product(self.kinds, sorted(self.lengths), sorted(self.depths))
        return {cell: [trial(*cell, number) for number in range(self.trials)] for cell in cells}


def evaluate(subject: Subject, cells: Cells, progress: Progress = unwatched) -> Rows:
    """One row a cell. An exact match is an answer whose every token greedy decoding would give."""
    subject.require_causal()
    requests = [scoring.Request(each.tokens, each.start) for problems in cells.values() for each in problems]
    results = iter(scoring.score(subject.model, requests, progress))
    rows = []
    for (kind, length, depth), problems in cells.items():
        scored = [next(results) for _ in problems]
        row = {
            "run": subject.name,
            "task": kind,
            "length": length,
            "depth": depth,
            "exact_match": float(np.mean([each.is_greedy.all() for each in scored])),
            "chance": problems[0].chance,
            "log_likelihood": float(np.mean([each.log_likelihood for each in scored])),
            "chance_log_likelihood": math.log(problems[0].chance),
            "trials": len(problems),
            "train_length": subject.train_length,
        }
        rows.append(row)
    return rows
