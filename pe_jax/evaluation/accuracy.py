"""Exact match on a task's own held-out problems, by their length."""

import collections
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from pe_jax.errors import require
from pe_jax.evaluation import scoring, statistics
from pe_jax.evaluation.subject import Progress, Rows, Subject, unwatched
from pe_jax.models.language import LanguageModel
from pe_jax.tasks.problems import Problem, Problems

TRAINED, LONGER = "as trained", "longer"


def problems(task: Problems, split: str, model: LanguageModel) -> list[Problem]:
    """The split's distinct problems, from short to long. Raises if the model's encoding cannot hold them."""
    require(found := task.asked(split), f"the {split} split has too few problems: allow longer ones")
    longest = max(len(problem.tokens) for problem in found) - 1
    model.at_length(longest).body.check_length(longest)
    return sorted(found, key=lambda problem: problem.length)


def evaluate(
    subject: Subject, task: Problems, splits: Mapping[str, Sequence[Problem]], progress: Progress = unwatched
) -> Rows:
    """One row for each split and length. An answer is right if greedy decoding would give its every token."""
    requests = [scoring.Request(each.tokens, each.start) for own in splits.values() for each in own]
    results, rows = iter(scoring.score(subject.model, requests, progress)), []
    for split, own in splits.items():
        for length, members in itertools.groupby(own, key=lambda problem: problem.length):
            scored = [next(results) for _ in members]
            row = {
                "run": subject.name,
                "task": task.config.name,
                "split": split,
                "length": length,
                "lengths": TRAINED if length <= task.config.max_length else LONGER,
                "loss": -float(np.mean([each.log_likelihood for each in scored])),
            }
            rows.append(row | statistics.accuracy([each.is_greedy.all() for each in scored]))
    return rows


def overall(rows: Rows) -> Rows:
    """For each run and split, one row for the lengths that training had, and one for any longer."""
    groups = collections.defaultdict(list)
    for row in rows:
        groups[row["run"], row["split"], row["lengths"]].append(row)
    return [
        statistics.with_mean(own, "length", "loss")[-1] | {"split": split, "lengths": lengths}
        for (_, split, lengths), own in groups.items()
    ]


def ranks(contests: Mapping[str, Mapping[str, float]]) -> Rows:
    """Each entrant's mean reciprocal rank, best first, given its accuracy in each contest.

    Entrants that tie share the reciprocals of the ranks that they fill, so that their order does not matter.
    """
    names = list(dict.fromkeys(name for scores in contests.values() for name in scores))
    for contest, scores in contests.items():
        require(
            len(scores) == len(names), f"{contest} lacks {', '.join(n for n in names if n not in scores)}"
        )

    def row(name: str) -> dict[str, Any]:
        shares = [
            np.mean(
                [1 / rank for rank, x in enumerate(sorted(scores.values())[::-1], 1) if x == scores[name]]
            )
            for scores in contests.values()
        ]
        return {
            "run": name,
            "reciprocal_rank": float(np.mean(shares)),
            "standard_error": float(np.std(shares, ddof=1) / len(shares) ** 0.5) if len(shares) > 1 else None,
            "accuracy": float(np.mean([scores[name] for scores in contests.values()])),
            "contests": len(shares),
        }

    return sorted(map(row, names), key=lambda row: -row["reciprocal_rank"])
