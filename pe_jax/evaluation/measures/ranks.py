"""Ranks encodings by their stored accuracy on longer problems, for each task and seed, and averages 1 / rank."""

import collections
from collections.abc import Mapping
from typing import Any

import numpy as np

from pe_jax.digests import sha256_of_examples
from pe_jax.errors import UserError, require
from pe_jax.evaluation import labels, plots, results
from pe_jax.evaluation.base import Evaluation, Job, Runs, View
from pe_jax.evaluation.measures.accuracy import LONGER, overall
from pe_jax.rows import Metric, Rows, Summary


def ranks(contests: Mapping[str, Mapping[str, float]]) -> Rows:
    """Each entrant's mean reciprocal rank, best first, given its accuracy in each contest.

    Entrants that tie share the reciprocals of the ranks that they fill, so that their order does not matter.
    """
    names = list(dict.fromkeys(name for scores in contests.values() for name in scores))
    for contest, scores in contests.items():
        require(
            len(scores) == len(names), f"{contest} lacks {', '.join(n for n in names if n not in scores)}"
        )

    label_of = labels.readable(names)

    def row(name: str) -> dict[str, Any]:
        shares = [
            np.mean(
                [1 / rank for rank, x in enumerate(sorted(scores.values())[::-1], 1) if x == scores[name]]
            )
            for scores in contests.values()
        ]
        return {
            "run": label_of[name],
            "reciprocal_rank": float(np.mean(shares)),
            "standard_error": float(np.std(shares, ddof=1) / len(shares) ** 0.5) if len(shares) > 1 else None,
            "accuracy": float(np.mean([scores[name] for scores in contests.values()])),
            "contests": len(shares),
        }

    return sorted(map(row, names), key=lambda row: -row["reciprocal_rank"])


def _stored(run: Any) -> tuple[results.Result, float]:
    """What training measured last, and its accuracy on the test's longer problems."""
    path = run.folder / "results/accuracy.json"
    for result in results.read(path) if path.exists() else []:
        for row in overall(result.rows):
            if (row["split"], row["lengths"]) == ("test", LONGER):
                return result, row["accuracy"]
    raise UserError(f"{run.folder} has no accuracy on longer problems: train it with task.test_length")


class Ranks(Evaluation):
    view = View(
        {"run": "", "reciprocal_rank": ".3f", "standard_error": ".3f", "accuracy": ".3f", "contests": ","},
        plots.of_dots(None, "reciprocal_rank", "standard_error"),
        Summary((), (Metric("reciprocal_rank", "mean reciprocal rank"),)),
    )

    def plan(self, runs: Runs) -> list[Job]:
        contests: dict[str, dict[str, float]] = collections.defaultdict(dict)
        targets: dict[str, str | None] = {}
        for run in runs.stored():
            config, (result, score) = run.config, _stored(run)
            contest = f"{config.task.name} at seed {config.seed}"
            require(
                result.step == config.train.steps,
                f"{run.folder} is unfinished: its accuracy is of step {result.step}",
            )
            require(
                targets.setdefault(contest, result.targets) == result.targets,
                f"{run.folder} is not known to have been asked the same problems as the others of {contest}",
            )
            require(
                run.encoding not in contests[contest],
                f"{run.folder} repeats another's task, seed and encoding",
            )
            contests[contest][run.encoding] = score
        return [Job(None, sha256_of_examples(targets), lambda loaded, progress: ranks(contests))]
