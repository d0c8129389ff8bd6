"""Fits a factor on the logits of each head of the global layers, with all else frozen, and stores a new run."""

from typing import Any

import numpy as np

from pe_jax import options, storage
from pe_jax.digests import sha256_of_examples
from pe_jax.errors import require
from pe_jax.evaluation import plots
from pe_jax.evaluation.base import Job, ModelEvaluation, Progress, Runs, View, no_progress
from pe_jax.evaluation.loaded import LoadedModel
from pe_jax.models import language, pattern, weights
from pe_jax.rows import Metric, Rows, Summary
from pe_jax.tasks import language as text_task


def evaluate(loaded: LoadedModel, progress: Progress = no_progress) -> Rows:
    """One row for each head that has a factor."""
    body = loaded.model.body
    rows = [
        {
            "run": loaded.name,
            "layer": repeat * len(body.pattern) + place,
            "head": head,
            "factor": float(factor),
        }
        for place, stack in enumerate(body.stacks)
        for name, factors in weights.split(stack)[1].items()
        if name.endswith(".temperature")
        for (repeat, head), factor in np.ndenumerate(np.asarray(factors))
    ]
    return sorted(rows, key=lambda row: (row["layer"], row["head"]))


class Temperature(ModelEvaluation):
    length: int = options.count("to fit at", options.REQUIRED, most=options.LONGEST)
    out: str = options.option(
        "for the new runs, one for each RUN", options.REQUIRED, metavar="FOLDER", picks_models=True
    )
    data: str | None = options.path("text to fit on (default: each run's training split)")
    steps: int = options.count("of fitting", 200, most=10**7)
    batch_size: int = options.count("of fitting", 8, most=2**16)

    view = View(
        {"run": "", "layer": "d", "head": "d", "factor": ".3f"},
        plots.of_panels("run", "head", "layer", {"factor": "factor on the logits"}),
        Summary(("layer",), (Metric("factor"),)),
    )

    def plan(self, runs: Runs) -> list[Job]:
        recipes = [self._recipe(source) for source in runs.models(language.LanguageModel)]
        is_distinct = len({recipe["run_dir"] for recipe in recipes}) == len(recipes)
        require(is_distinct, "two runs have one name: fit them into two folders")
        return [
            Job(source, sha256_of_examples(source.task().dataset.hash), evaluate)
            for source in runs.train(recipes)
        ]

    def _recipe(self, source: Any) -> dict[str, Any]:
        """That of Wang et al. (arXiv 2404.12224), but for where the factors start."""
        model = source.abstract_model().at_length(self.length)
        model.body.check_length(self.length)
        require(
            isinstance(source.task(), text_task.Language | None),
            f"{source.name} has no long sequences to fit on",
        )
        line = model.body.config.with_global("temperature")
        require(
            "+temperature" in line,
            f"{source.name} has no layer of attention without a window, so it has nothing to fit",
        )
        return {
            "init_from": source.name_to_start_from(),
            "run_dir": str(storage.path(self.out) / storage.path(source.name).name),
            "seed": source.seed,
            "model.encoding": pattern.trained_at(line, model.length),
            "model.dropout": 0,
            "model.attention_dropout": 0,
            "train.only": "temperature",
            "train.length": self.length,
            "train.steps": self.steps,
            "train.batch_size": self.batch_size,
            "train.learning_rate": 0.05,
            "train.warmup_steps": self.steps // 10,
            "eval.lengths": self.length,
            "eval.tokens": 1024,
        } | ({"data.path": self.data} if self.data else {})
