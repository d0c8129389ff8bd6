"""The loss and the scores of a chat model or a user's own task, on the held-out examples."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np

from pe_jax.digests import sha256_of_examples
from pe_jax.errors import require
from pe_jax.evaluation import base, scoring
from pe_jax.evaluation.base import Job, ModelSource, Progress, View, no_progress
from pe_jax.evaluation.measures import classification
from pe_jax.kernels import sharded
from pe_jax.models import precision, sharding
from pe_jax.models.base import Model
from pe_jax.rows import Metric, Rows, Summary
from pe_jax.tasks.base import Measured


def evaluate(loaded: Any, task: Measured, progress: Progress = no_progress) -> Rows:
    """One row for each held-out split and measure. Every example counts once, at the length that it has."""
    rows, lengths = [], _lengths(task)
    for done, (split, length) in enumerate(lengths.items(), 1):
        count, model, parts = task.size(split), loaded.model.at_length(length), []
        size = scoring.batch_size(length, count)
        for start in range(0, count, size):
            examples = [task.example(split, index % count) for index in range(start, start + size)]
            batch = {name: np.stack([example[name] for example in examples]) for name in examples[0]}
            parts.append(jax.device_get(jax.jit(_measures, static_argnums=0)(task, model, batch)))
        sums, weight = jax.tree.map(lambda *x, n=count: np.concatenate(x)[:n].sum(dtype=np.float64), *parts)
        require(weight > 0, f"the weights of the {split} split sum to {weight:g}")
        about = {"run": loaded.name, "split": split, "length": length, "examples": count}
        rows += [about | {"metric": name, "score": float(total / weight)} for name, total in sums.items()]
        progress(done / len(lengths))
    return rows


def _lengths(task: Measured) -> dict[str, int]:
    return {split: len(task.example(split, 0)["tokens"]) for split in task.dataset.splits if split != "train"}


def _measures(task: Measured, model: Any, batch: dict[str, Any]) -> Any:
    with precision.full(model):
        return jax.tree.map(lambda x: sharding.constrain(x, "everywhere"), task.measures(model, batch))


class Loss(base.ScaledModelEvaluation):
    model_kind = Model

    view = View(
        {"run": "", "split": "", "length": ",", "metric": "", "score": ".4f", "examples": ","},
        classification.plot,
        Summary(("split", "metric"), (Metric("score"),), title="Held-out examples"),
    )

    def jobs(self, models: Sequence[ModelSource]) -> Iterator[Job]:
        for source in models:
            task, model = source.task(), source.abstract_model()
            require(
                isinstance(task, Measured),
                f"{source.name} is {model.description}, and this needs a run of task=chat or of a task of your own",
            )
            for split, length in (lengths := _lengths(task)).items():
                model.at_length(length).body.check_length(length)
                batch = {
                    name: x[None].repeat(sharding.ways(*sharded.BATCH), 0)
                    for name, x in task.example(split, 0).items()
                }
                jax.eval_shape(task.measures, model.at_length(length), batch)
            targets = sha256_of_examples(task.dataset.hash, task.scored(lengths))
            yield Job(source, targets, functools.partial(evaluate, task=task))

    scalars = staticmethod(classification.Classification.scalars)
