"""A fine-tuned model on its task's held-out splits, by that task's own metrics."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jaxtyping import Array
from matplotlib.figure import Figure
from scipy import stats

from pe_jax import options
from pe_jax.digests import sha256_of_examples
from pe_jax.errors import require
from pe_jax.evaluation import base, plots, scoring
from pe_jax.evaluation.base import Job, ModelSource, Progress, View, no_progress
from pe_jax.models import precision, sharding
from pe_jax.models.heads import classifier
from pe_jax.rows import Metric, Rows, Summary
from pe_jax.tasks.classification import Classify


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


def check(model: classifier.Classifier, task: Classify, context: int | None) -> None:
    """Raises unless the model's encoding holds every held-out item, whole or cut to `context` tokens."""
    for split in _held_out(task):
        sizes = _sizes(task, split, context)
        limit = model.at_length(longest := int(sizes.max())).body.max_length or longest
        require(
            longest <= limit,
            f"{(sizes > limit).sum()} of {len(sizes)} items of {split} have up to {longest} tokens, and the "
            f"encoding holds a length of {limit}. Use one that holds more, or cut them: "
            f"with eval.context={limit} in training, and --context {limit} after it",
        )


def evaluate(
    loaded: Any, task: Classify, progress: Progress = no_progress, context: int | None = None
) -> Rows:
    """One row for each held-out split and metric. `constant` is the score of the best guess that ignores the text.

    An item is read whole, even if it is `longer` than any in training, unless `context` has it `cut`.
    """
    layout, rows, splits = task.config.layout, [], _held_out(task)
    for done, split in enumerate(splits, 1):
        sizes = _sizes(task, split, context)
        truth, outputs = _outputs(loaded.model, task, split, sizes, context)
        guess = outputs.argmax(axis=1) if layout.classes else outputs[:, 0]
        counts = {
            "items": len(truth),
            "longer": int((sizes > task.length).sum()),
            "cut": int((sizes < _sizes(task, split, None)).sum()),
        }
        for metric in layout.metrics:
            constant = max(
                METRICS[metric](truth, np.full_like(truth, n)) for n in range(len(layout.classes) or 1)
            )
            row = {
                "run": loaded.name,
                "split": split,
                "metric": metric,
                "score": METRICS[metric](truth, guess),
            }
            rows.append(row | {"constant": constant} | counts)
        progress(done / len(splits))
    return rows


def _held_out(task: Classify) -> list[str]:
    return [split for split in task.dataset.splits if split != "train"]


def _sizes(task: Classify, split: str, context: int | None) -> np.ndarray:
    """Each item's tokens, with the separator that ends it, as far as the context goes."""
    sizes = np.diff(task.dataset.splits[split].offsets) + 1
    return sizes if context is None else sizes.clip(max=context)


def _outputs(
    model: classifier.Classifier, task: Classify, split: str, sizes: np.ndarray, context: int | None
) -> tuple[np.ndarray, np.ndarray]:
    """Each item's label, and the model's outputs. Items are padded to the training length, or to a doubling of it."""
    widths = task.length << np.ceil(np.log2(sizes / task.length)).clip(0).astype(int)
    widest = int(widths.max())
    widths = widths.clip(max=min(context or widest, model.at_length(widest).body.max_length or widest))
    labels, outputs = [], []
    for width in np.unique(widths).tolist():
        wide = type(task)(task.config, task.data, width, lambda: task.dataset)
        members, size = np.flatnonzero(widths == width), scoring.batch_size(width)
        for own in np.split(members, range(size, len(members), size)):
            examples = [wide.example(split, index) for index in np.resize(own, size).tolist()]
            batch = {key: np.stack([example[key] for example in examples]) for key in examples[0]}
            labels.append(batch.pop("labels")[: len(own)])
            outputs.append(np.asarray(jax.jit(_apply)(model.at_length(width), batch))[: len(own)])
    return np.concatenate(labels), np.concatenate(outputs)


def _apply(model: classifier.Classifier, inputs: dict[str, Array]) -> Array:
    placed = {key: sharding.constrain(x, "tokens") for key, x in inputs.items()}
    with precision.full(model):
        return sharding.constrain(model(**placed), "everywhere")


def plot(rows: Rows) -> Figure:
    return plots.dots(
        [row | {"line": f"{row['split']} {row['metric']}"} for row in rows], "line", "score", None
    )


class Classification(base.ScaledModelEvaluation):
    model_kind = classifier.Classifier
    config_keys = ("context",)

    context: int | None = options.count(
        "cut items to N tokens (default: never)", least=5, most=options.LONGEST
    )

    view = View(
        {"run": "", "split": "", "metric": "", "score": ".3f", "constant": ".3f"}
        | {"items": ",", "longer": ",", "cut": ","},
        plot,
        Summary(("split", "metric"), (Metric("score"),)),
    )

    def jobs(self, models: Sequence[ModelSource]) -> Iterator[Job]:
        for source in models:
            check(source.abstract_model(), task := source.task(), self.context)
            splits = [task.dataset.splits[name] for name in _held_out(task)]
            items = [(x.tokens, x.offsets, x.columns["labels"][x.offsets[:-1]].tolist()) for x in splits]
            measure = functools.partial(evaluate, task=task, context=self.context)
            yield Job(source, sha256_of_examples(items, self.context), measure)

    @staticmethod
    def scalars(rows: Rows) -> dict[str, float]:
        return {f"{row['split']}/{row['metric']}": row["score"] for row in rows}
