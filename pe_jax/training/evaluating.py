"""Runs the evaluations of `eval.also` on the weights in memory, as `pe-jax eval` would on that step's checkpoint."""

import collections
import contextlib
import math
import re
import tempfile
import time
from collections.abc import Iterator, Sequence
from typing import Any

import jax
from etils import epath

from pe_jax import hosts, storage
from pe_jax.config.sections import Config
from pe_jax.data.prepared.dataset import Dataset
from pe_jax.errors import UserError
from pe_jax.evaluation import listed, results
from pe_jax.evaluation.base import Evaluation, Job, Progress
from pe_jax.reports.tables import Seed, summarise
from pe_jax.rows import Rows
from pe_jax.run_layout import METRICS, RESULTS
from pe_jax.runs import held, metrics, run, sources
from pe_jax.runs.measuring import Selection, measure
from pe_jax.runs.model_source import Wrapper


class ListedEvaluations:
    """A run's listed evaluations. Their inputs are chosen and checked once, so every step has the same targets.

    Args:
        config: The run's settings.
        folder: Where the run has been described. Results are kept there.
    """

    def __init__(self, config: Config, folder: epath.Path) -> None:
        self._config, self._folder = config, folder
        self._entries = {label: listed.entry(label, keys) for label, keys in (config.eval.also or {}).items()}
        self._jobs: dict[str, list[Job]] = {}
        if self._entries:
            self._source = _InMemory(config, folder)
        for label, (evaluation, _) in self._entries.items():
            with self._on_mesh(label) as selection:
                self._jobs[label] = list(evaluation.plan(selection))
            hosts.agree({f"the targets of {listed.KEY}.{label}": [job.targets for job in self._jobs[label]]})

    def due(self, step: int) -> list[str]:
        """The labels of those to run after this step. All are run after the last."""
        last = self._config.train.steps
        return [
            label
            for label, entry in self._entries.items()
            if step == last or step % (entry.every or self._config.eval.every or last) == 0
        ]

    def run(self, labels: Sequence[str], model: Any, step: int, progress: Progress) -> dict[str, float]:
        """Stores their rows, and returns the numbers to add to the step's metrics."""
        scores: dict[str, float] = {}
        for label in labels:
            evaluation, began = self._entries[label].evaluation, time.perf_counter()
            progress(0.0)
            with self._source.holding(model, step), self._on_mesh(label):
                measured = [measure(evaluation, job, progress) for job in self._jobs[label]]
            for rows in measured if hosts.is_leader() else ():
                results.store(self._folder / RESULTS, rows, inputs="training")
            prefix = metrics.listed_prefix(label)
            scores |= {prefix + name: value for name, value in scalars(evaluation, measured).items()}
            scores[prefix + "seconds"] = time.perf_counter() - began
        return scores

    @contextlib.contextmanager
    def _on_mesh(self, label: str) -> Iterator[Selection]:
        """Enters the evaluation's mesh, if it has its own, and names the entry in any mistake."""
        selection = Selection.of(self._entries[label].evaluation, [self._source])
        try:
            with selection.on_mesh():
                yield selection
        except UserError as error:
            raise UserError(f"{listed.KEY}.{label}: {error}") from None


def check(config: Config, dataset: Dataset) -> None:
    """Raises whatever would make a listed evaluation fail. The run is described in a scratch folder for that."""
    if config.eval.also:
        with tempfile.TemporaryDirectory() as name:
            scratch = storage.path(name)
            run.describe(scratch, config, dataset, {"parameters": 0}, start=0)
            ListedEvaluations(config, scratch)


def logged_at(folder: epath.Path, step: int) -> metrics.Row:
    """That step's row of the metrics, the same on every host. It is empty if the step was not logged."""
    rows = {row["step"]: row for row in metrics.read(folder / METRICS)}
    return hosts.exchange(rows.get(step, {}), "reading the metrics")[0]


class _InMemory(Wrapper):
    """A stored run's tokenizer and text, with the weights that the trainer holds."""

    stored: run.Run

    def __init__(self, config: Config, folder: epath.Path) -> None:
        source = sources.one(str(folder), trust_code=True, objects=config.objects)
        source.name, source.train_length = config.run_dir, config.train.length_at()
        super().__init__(source, None)
        self._model = None

    @contextlib.contextmanager
    def holding(self, model: Any, step: int) -> Iterator[None]:
        """Gives these weights, until the next training step takes their memory."""
        self._model, self.stored.step = model, step
        yield
        self._model = None

    def model(self, mesh: jax.sharding.Mesh) -> Any:
        return held.copy_on(mesh, self._model)

    def name_to_start_from(self) -> str:
        raise UserError("it trains a run of its own, so it cannot be part of training")


def scalars(evaluation: Evaluation, measured: Sequence[Rows]) -> dict[str, float]:
    """The finite figures of the evaluation's main tables in a report, with names such as `score/mean/4096`."""
    by_variant = collections.defaultdict(list)
    for rows in measured:
        by_variant[rows[0]["variant"] or ""].append(Seed(None, rows))
    tables = summarise(evaluation.name(), "", evaluation.view.summary._replace(others=()), by_variant)
    figures = {}
    for number, table in enumerate(tables):
        # A second table of one key, such as its worst beside its mean, goes by its title.
        is_repeated = any(table.key == earlier.key for earlier in tables[:number])
        metric = re.sub(r"\W+", "_", table.metric) if is_repeated else table.key
        for variant, estimates in table.estimates.items():
            for cell, estimate in estimates.items():
                words = [word for word in (variant, metric, *map(str, cell)) if word]
                if math.isfinite(estimate.mean):
                    figures["/".join(words)] = float(estimate.mean)
    return figures
