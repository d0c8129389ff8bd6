"""The evaluations that training runs as it goes. A task names the ones that apply to it."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

from pe_jax.errors import require_positive
from pe_jax.evaluation import length
from pe_jax.evaluation.subject import Subject
from pe_jax.tasks.base import Task


@dataclasses.dataclass(frozen=True)
class EvalConfig:
    """The `eval` section of a config. docs/training.md describes each key."""

    every: int | None = None
    lengths: tuple[int, ...] | None = None
    tokens: int = length.DEFAULT_TOKENS

    def __post_init__(self) -> None:
        require_positive("eval", self, "every", "tokens")


class Outcome(NamedTuple):
    rows: list[dict[str, Any]]  # stored under results/
    scalars: dict[str, float]  # added to the step's metrics


Evaluation = Callable[[str, Any], Outcome]  # of a run's name and its model


def _length(config: EvalConfig, task: Task, abstract_model: Any) -> Evaluation:
    split = task.dataset.splits["validation"]
    lengths = length.choose_lengths(config.lengths, task.length, [abstract_model], [split])
    targets = length.choose_targets(split, lengths, task.length, config.tokens)

    def evaluate(name: str, model: Any) -> Outcome:
        rows = length.evaluate(Subject(name, model, task.dataset.tokenizer, task.length), targets)
        return Outcome(rows, {f"validation_loss/{row['length']}": row["loss"] for row in rows})

    return evaluate


_EVALUATIONS = {"length": _length}


def for_task(config: EvalConfig, task: Task, abstract_model: Any) -> dict[str, Evaluation]:
    """The task's evaluations. What would make one fail is raised now, before any training."""
    return {name: _EVALUATIONS[name](config, task, abstract_model) for name in task.evaluations}
