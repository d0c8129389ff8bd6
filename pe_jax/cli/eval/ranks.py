"""Ranks encodings by their stored accuracy on longer problems, for each task and seed, and averages 1 / rank."""

import argparse
import functools

from pe_jax.cli.eval import views
from pe_jax.data import text
from pe_jax.errors import require
from pe_jax.evaluation import accuracy, plots
from pe_jax.evaluation.report.tables import Metric, Summary
from pe_jax.training import run

VIEW = views.View(
    "ranks",
    columns={
        "run": "",
        "reciprocal_rank": ".3f",
        "standard_error": ".3f",
        "accuracy": ".3f",
        "contests": ",",
    },
    plot=functools.partial(plots.dots, key=None, value="reciprocal_rank", error="standard_error"),
    summary=Summary((), (Metric("reciprocal_rank", "mean reciprocal rank"),)),
)


def main(arguments: argparse.Namespace) -> None:
    contests: dict[str, dict[str, float]] = {}
    for stored in (run.Run(folder) for name in arguments.runs for folder in run.find(name)):
        config, path = stored.config, stored.folder / run.RESULTS / "accuracy.json"
        rows = accuracy.overall(text.read_json(path)) if path.exists() else []
        found = [row for row in rows if (row["split"], row["lengths"]) == ("test", accuracy.LONGER)]
        require(found, f"{stored.folder} has no accuracy on longer problems: train it with task.test_length")
        entrants = contests.setdefault(f"{config.task.name} at seed {config.seed}", {})
        require(
            config.model.encoding not in entrants,
            f"{stored.folder} repeats another's task, seed and encoding",
        )
        entrants[config.model.encoding] = found[0]["accuracy"]
    views.show(arguments, VIEW, accuracy.ranks(contests))
