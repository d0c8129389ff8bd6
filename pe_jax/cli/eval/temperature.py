"""Fits a factor on the logits of each head of the global layers, with all else frozen, and stores a new run."""

import argparse

import numpy as np
from matplotlib.figure import Figure

from pe_jax import storage
from pe_jax.cli.eval import subjects, views
from pe_jax.errors import require
from pe_jax.evaluation import plots
from pe_jax.evaluation.report.tables import Metric, Summary
from pe_jax.evaluation.subject import Progress, Rows, Subject
from pe_jax.models import weights
from pe_jax.tasks.language import Language
from pe_jax.training import loading, sources
from pe_jax.training.config import Config
from pe_jax.training.loop import Trainer
from pe_jax.training.sources import Source


def _plot(rows: Rows) -> Figure:
    return plots.panels(rows, "run", "head", "layer", {"factor": "factor on the logits"})


VIEW = views.View(
    "temperature",
    columns={"run": "", "layer": "d", "head": "d", "factor": ".3f"},
    plot=_plot,
    summary=Summary(("layer",), (Metric("factor"),)),
)


def main(arguments: argparse.Namespace) -> None:
    with subjects.opened(arguments) as models:
        configs = [_config(source, arguments) for source in models]
        require(
            len({c.run_dir for c in configs}) == len(configs),
            "two runs have one name: fit them into two folders",
        )
        for trainer in [Trainer(config) for config in configs]:
            trainer.train()
        fitted = [sources.one(config.run_dir, trust_code=arguments.trust_code) for config in configs]
        arguments.runs = [arguments.out]
        subjects.measure(arguments, VIEW, fitted, _factors)


def _config(source: Source, arguments: argparse.Namespace) -> Config:
    """The recipe of Wang et al. (arXiv 2404.12224), but for where the factors start."""
    model = source.abstract_model().at_length(arguments.length)
    model.body.check_length(arguments.length)
    require(isinstance(source.task(), Language | None), f"{source.name} has no long sequences to fit on")
    line = model.body.config.with_global("temperature")
    require("+temperature" in line, f"{source.name} has no layer without a window, so it has nothing to fit")
    settings = {
        "init_from": source.name,
        "run_dir": storage.path(arguments.out) / storage.path(source.name).name,
        "seed": source.seed,
        "data.path": arguments.data,
        "model.encoding": line,
        "model.dropout": 0,
        "train.only": "temperature",
        "train.length": arguments.length,
        "train.steps": arguments.steps,
        "train.batch_size": arguments.batch_size,
        "train.learning_rate": 0.05,
        "train.warmup_steps": arguments.steps // 10,
        "eval.lengths": arguments.length,
        "eval.tokens": 1024,
    }
    mesh = [f"mesh.{size}" for size in (arguments.mesh or "").replace(" ", "").split(",") if size]
    return loading.load(
        [*(f"{key}={value}" for key, value in settings.items() if value is not None), *mesh]
    ).runs[0]


def _factors(source: Source, subject: Subject, progress: Progress) -> Rows:
    body = subject.model.body
    rows = [
        {
            "run": subject.name,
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
