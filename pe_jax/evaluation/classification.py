"""A fine-tuned model on its task's held-out splits, by that task's own metrics."""

import math
from collections.abc import Callable

import jax
import numpy as np
from jaxtyping import Array
from scipy import stats

from pe_jax.evaluation.subject import Progress, Rows, unwatched
from pe_jax.kernels.sharded import BATCH
from pe_jax.models import sharding
from pe_jax.models.classifier import Classifier
from pe_jax.tasks.classification import Classify

_TOKENS_AT_ONCE = 4096  # for each shard of the batch


def _pearson(truth: np.ndarray, guess: np.ndarray) -> float:
    """A constant guess scores 0."""
    return float(np.corrcoef(truth, guess)[0, 1]) if np.ptp(truth) and np.ptp(guess) else 0.0


def _matthews(truth: np.ndarray, guess: np.ndarray) -> float:
    """The correlation between the classes as one-hot vectors."""
    x, y = (
        hot - hot.mean(axis=0)
        for each in (truth, guess)
        for hot in [each[:, None] == np.union1d(truth, guess)]
    )
    return float((x * y).sum() / (math.sqrt((x * x).sum() * (y * y).sum()) or 1))


METRICS: dict[str, Callable[[np.ndarray, np.ndarray], float]] = {
    "accuracy": lambda truth, guess: float(np.mean(truth == guess)),
    "f1": lambda truth, guess: float(
        2 * (truth * guess).sum() / max(truth.sum() + guess.sum(), 1)
    ),  # of class 1
    "matthews": _matthews,
    "pearson": _pearson,
    "spearman": lambda truth, guess: _pearson(stats.rankdata(truth), stats.rankdata(guess)),
}


def evaluate(name: str, model: Classifier, task: Classify, progress: Progress = unwatched) -> Rows:
    """One row for each held-out split and metric. `constant` is the score of the best guess that ignores the text."""
    layout, rows = task.config.layout, []
    splits = [split for split in task.dataset.splits if split != "train"]
    for done, split in enumerate(splits, 1):
        examples = [task.example(split, index) for index in range(task.size(split))]
        stacked = {key: np.stack([example[key] for example in examples]) for key in examples[0]}
        truth, outputs = stacked.pop("labels"), _outputs(model, stacked)
        guess = outputs.argmax(axis=1) if layout.classes else outputs[:, 0]
        for metric in layout.metrics:
            constant = max(
                METRICS[metric](truth, np.full_like(truth, n)) for n in range(len(layout.classes) or 1)
            )
            row = {"run": name, "split": split, "metric": metric, "score": METRICS[metric](truth, guess)}
            rows.append(row | {"constant": constant, "items": len(truth), "cut": task.too_long(split)})
        progress(done / len(splits))
    return rows


def _outputs(model: Classifier, inputs: dict[str, np.ndarray]) -> np.ndarray:
    count, length = inputs["tokens"].shape
    size = sharding.ways(*BATCH) * max(_TOKENS_AT_ONCE // length, 1)
    batches = (np.arange(start, start + size) % count for start in range(0, count, size))
    return np.concatenate([_apply(model, {key: x[rows] for key, x in inputs.items()}) for rows in batches])[
        :count
    ]


@jax.jit
def _apply(model: Classifier, inputs: dict[str, Array]) -> Array:
    placed = {key: sharding.constrain(x, "tokens") for key, x in inputs.items()}
    return sharding.constrain(model(**placed), "everywhere")
