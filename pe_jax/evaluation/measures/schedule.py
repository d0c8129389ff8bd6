"""The evaluations that training runs as it goes. A task names the ones that apply to it."""

import dataclasses
from collections.abc import Iterator
from typing import Any

import numpy as np

from pe_jax.data.prepared.dataset import Split
from pe_jax.data.tokenizers import Tokenizer, Tokens
from pe_jax.errors import require, require_positive
from pe_jax.evaluation import listed, named, results
from pe_jax.evaluation.base import Evaluation, Job
from pe_jax.evaluation.loaded import LoadedModel
from pe_jax.evaluation.measures import length, retrieval
from pe_jax.models.heads.tagged import MODES
from pe_jax.rows import Rows
from pe_jax.tasks.base import Task


@dataclasses.dataclass(frozen=True)
class EvalConfig:
    """The `eval` section of a config. docs/reference/config.md describes each key."""

    every: int | None = None
    lengths: tuple[int, ...] | None = None
    tokens: int = length.DEFAULT_TOKENS
    trials: int = retrieval.DEFAULT_TRIALS
    context: int | None = None
    also: listed.Section | None = dataclasses.field(
        default=None, hash=False, metadata={"convert": listed.section}
    )

    def __post_init__(self) -> None:
        require_positive("eval", self, "every", "tokens", "trials", "context")


class _InTraining:
    """The `ModelSource` of a model that is being trained. Its only text is its task's."""

    def __init__(self, task: Task, abstract_model: Any) -> None:
        self._task, self._model = task, abstract_model
        self.name, self.train_length = f"task={task.config.name}", task.length

    def tokenizer(self) -> Tokenizer:
        return self._task.dataset.tokenizer

    def abstract_model(self) -> Any:
        return self._model

    def task(self) -> Task:
        return self._task

    def text(self, path: str | None, split: str = "validation") -> Split:
        documents = self._task.dataset.splits[split]
        return documents.joined() if self._model.given_inputs else documents

    def filler(self, path: str | None) -> Tokens:
        return self._task.dataset.splits["validation"].tokens


class Scheduled:
    """One evaluation, ready to run on each step's model."""

    def __init__(self, kind: type[Evaluation], config: EvalConfig, source: _InTraining) -> None:
        self._kind, self._source = kind, source
        settings = {key: getattr(config, key) for key in kind.config_keys}
        evaluations = [kind.of(given, "eval.{}".format) for given in kind.in_training(source, settings)]
        self._jobs = [(evaluation, job) for evaluation in evaluations for job in evaluation.jobs([source])]
        self._corpora = dict(_of_corpora(config, source)) if kind is length.Length else {}

    def __call__(self, name: str, model: Any, step: int) -> tuple[Rows, dict[str, float]]:
        """The rows to store, and the numbers to add to the step's metrics."""
        variant = MODES["conditional"] if self._kind is length.Length and model.given_inputs else None
        name = f"{name} + {variant}" if variant else name
        loaded = LoadedModel(name, model, self._source.tokenizer(), self._source.train_length)

        def measured(evaluation: Evaluation, job: Job) -> Rows:
            about = results.about(evaluation, job.targets, variant, step) | {"settings": results.IN_TRAINING}
            return [row | about for row in job.measure(loaded)]

        rows = [row for evaluation, job in self._jobs for row in measured(evaluation, job)]
        scalars = self._kind.scalars(rows)
        for corpus, (evaluation, job) in self._corpora.items():
            corpus_rows = [row | {"corpus": corpus} for row in measured(evaluation, job)]
            rows += corpus_rows
            scalars |= {f"{key}/{corpus}": value for key, value in self._kind.scalars(corpus_rows).items()}
        return rows, scalars


def _of_corpora(config: EvalConfig, whole: _InTraining) -> Iterator[tuple[str, tuple[Evaluation, Job]]]:
    """The validation loss of each corpus of a mixture, at one length.

    A target's context is all of its own document. So the length is cut, to a power of two, until the documents that
    allow it hold half of the corpus's tokens.
    """
    for name, task in whole.task().corpora().items() if whole.task().dataset.parts else ():
        sizes = np.sort(np.diff(task.dataset.splits["validation"].offsets))
        usual = int(sizes[np.cumsum(sizes).searchsorted(sizes.sum() / 2, "right")]) - 1
        wanted = min(task.length, *config.lengths or [task.length])
        chosen = wanted if wanted <= usual else 1 << (usual.bit_length() - 1)
        evaluation = length.Length.of({"lengths": chosen, "tokens": config.tokens}, "eval.{}".format)
        (job,) = evaluation.jobs([_InTraining(task, whole.abstract_model())])
        yield name, (evaluation, job)


def for_task(config: EvalConfig, task: Task, abstract_model: Any) -> dict[str, Scheduled]:
    """The task's evaluations. What would make one fail is raised now, before any training."""
    read = {"every", "also", *(key for name in task.evaluations for key in named(name).config_keys)}
    for key, value in vars(config).items():
        is_unset = value == getattr(EvalConfig, key)
        require(is_unset or key in read, f"eval.{key} cannot apply to task={task.config.name}")
    if task.dataset.unscored:
        return {}
    source = _InTraining(task, abstract_model)
    return {name: Scheduled(named(name), config, source) for name in task.evaluations}
