"""Errors on the flip-flop task, with reads and writes as often as in training, rarer and more often."""

import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from pe_jax import options
from pe_jax.data.tokenizers import Tokens
from pe_jax.digests import sha256_of_examples
from pe_jax.errors import require
from pe_jax.evaluation import base, plots, scoring
from pe_jax.evaluation.base import Job, ModelSource, Progress, View, no_progress
from pe_jax.evaluation.loaded import LoadedModel
from pe_jax.rows import Metric, Rows, Summary
from pe_jax.tasks import flip_flop

IGNORED = {"sparse": 0.98, "dense": 0.1}


def evaluate(
    loaded: LoadedModel, tests: Mapping[str, Sequence[Tokens]], progress: Progress = no_progress
) -> Rows:
    """One row for each test. A read is wrong unless its bit is the likeliest token."""
    requests = [scoring.Request(tokens, 1) for own in tests.values() for tokens in own]
    results, rows = iter(scoring.score(loaded.model, requests, progress)), []
    for name, own in tests.items():
        right = np.concatenate([next(results).is_greedy[tokens[:-1] == flip_flop.READ] for tokens in own])
        rows.append({"run": loaded.name, "test": name, "error": float(np.mean(~right)), "reads": len(right)})
    return rows


class FlipFlop(base.ScaledModelEvaluation):
    split: str = options.split("to draw from", "test")
    sequences: int = options.count("in each of the three tests", 200, most=2**20)
    length: int | None = options.count("of each sequence (default: as trained)", most=options.LONGEST)

    view = View(
        {"run": "", "test": "", "error": ".2%", "reads": ","},
        plots.of_dots("test", "error", None),
        Summary(("test",), (Metric("error"),), title="Flip-flop"),
    )

    @classmethod
    def name(cls) -> str:
        return "flip_flop"

    def jobs(self, models: Sequence[ModelSource]) -> Iterator[Job]:
        for source in models:
            require(
                isinstance(task := source.task(), flip_flop.FlipFlop),
                f"{source.name} was not trained on task=flip_flop",
            )
            length = self.length or task.length
            options.require_room(3 * self.sequences * length, f"{self.sequences:,} such sequences")
            source.abstract_model().at_length(length).body.check_length(length)
            tests = {
                name: [flip_flop.draw(self.split, n, length, ignore) for n in range(self.sequences)]
                for name, ignore in ({"as trained": task.config.ignore} | IGNORED).items()
            }
            targets = sha256_of_examples(list(tests.values()))
            yield Job(source, targets, functools.partial(evaluate, tests=tests))

    @classmethod
    def in_training(cls, source: ModelSource, config: dict[str, Any]) -> list[dict[str, Any]]:
        return [{"split": "validation", "sequences": 32}]

    @staticmethod
    def scalars(rows: Rows) -> dict[str, float]:
        return {f"validation_error/{row['test'].replace(' ', '_')}": row["error"] for row in rows}
