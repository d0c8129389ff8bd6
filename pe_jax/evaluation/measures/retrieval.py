"""Retrieval on a grid of lengths and depths: whether a model uses its far context, or only survives it."""

import dataclasses
import functools
import itertools
import math
import zlib
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from pe_jax import options, values
from pe_jax.data.tokenizers import Tokenizer, Tokens
from pe_jax.digests import sha256_of_examples
from pe_jax.errors import require
from pe_jax.evaluation import base, plots, scoring, statistics
from pe_jax.evaluation.base import Job, ModelSource, Progress, View, no_progress
from pe_jax.evaluation.loaded import LoadedModel
from pe_jax.evaluation.measures.length import choose_lengths
from pe_jax.rows import Metric, Rows, Summary
from pe_jax.tasks import needles

DEFAULT_KINDS = "passkey", "multikey", "span"
KINDS = tuple(needles.KINDS)
DEFAULT_TRIALS = 10
DEFAULT_DEPTHS = (0.0, 0.25, 0.5, 0.75, 1.0)

_MOST_PROBLEMS = 2**17

# The filler when there is no text to take it from.
_MONOTONE = " The tide comes in. The tide goes out. The gulls fly over the harbour. Nothing else happens."

Cells = dict[tuple[str, int, float], list[needles.Problem]]  # by kind, length and depth


@dataclasses.dataclass(frozen=True)
class Grid:
    kinds: Sequence[str]
    lengths: Sequence[int]
    depths: Sequence[float] = DEFAULT_DEPTHS
    trials: int = DEFAULT_TRIALS
    seed: int = 0

    def problems(self, tokenizer: Tokenizer, filler: Tokens | None = None) -> Cells:
        """A trial has the same needle and filler in every cell, so that only length and depth vary."""
        count = len(self.kinds) * len(self.depths) * self.trials  # at each length
        total = count * len(self.lengths)
        require(
            total <= _MOST_PROBLEMS, f"the grid has {total:,} problems, and the limit is {_MOST_PROBLEMS:,}"
        )
        options.require_room(count * sum(self.lengths), f"a grid of {total:,} problems")
        text = tokenizer.encode_within(_MONOTONE) if filler is None else filler

        def trial(kind: str, length: int, depth: float, number: int) -> needles.Problem:
            rng = np.random.default_rng([self.seed, zlib.crc32(kind.encode()), number])
            return needles.problem(kind, tokenizer, text, rng, length=length, depth=depth, held_out=True)

        cells = itertools.product(self.kinds, sorted(self.lengths), sorted(self.depths))
        return {cell: [trial(*cell, number) for number in range(self.trials)] for cell in cells}


def digest_of(cells: Cells) -> str:
    return sha256_of_examples([(each.tokens, each.start) for problems in cells.values() for each in problems])


def evaluate(loaded: LoadedModel, cells: Cells, progress: Progress = no_progress) -> Rows:
    """One row a cell. An exact match is an answer whose every token greedy decoding would give."""
    loaded.require_causal()
    requests = [scoring.Request(each.tokens, each.start) for problems in cells.values() for each in problems]
    results = iter(scoring.score(loaded.model, requests, progress))
    rows = []
    for (kind, length, depth), problems in cells.items():
        scored = [next(results) for _ in problems]
        row = {
            "run": loaded.name,
            "task": kind,
            "length": length,
            "depth": depth,
            "exact_match": float(np.mean([each.is_greedy.all() for each in scored])),
            "floor": problems[0].floor,
            "chance": problems[0].chance,
            "log_likelihood": float(np.mean([each.log_likelihood for each in scored])),
            "chance_log_likelihood": math.log(problems[0].chance),
            "trials": len(problems),
            "train_length": loaded.train_length,
        }
        rows.append(row)
    return rows


def plot(rows: Rows) -> Figure:
    """Exact match on the length x depth grid: a row of maps for each run, and a column for each task."""
    runs, tasks, lengths, depths = (plots.distinct(rows, key) for key in ("run", "task", "length", "depth"))
    size = len(tasks) * (1.1 + 0.5 * max(len(lengths), 3)) + 1, len(runs) * (1.3 + 0.3 * len(depths))
    figure = plots.new(*size)
    cells = {(row["run"], row["task"], row["length"], row["depth"]): row["exact_match"] for row in rows}
    for run, strip in zip(runs, figure.subfigures(len(runs), squeeze=False).flat, strict=True):
        strip.suptitle(plots.escaped(run), fontweight="bold", fontsize="medium")
        for task, axes in zip(tasks, strip.subplots(1, len(tasks), squeeze=False).flat, strict=True):
            grid = np.array([[cells.get((run, task, n, depth), np.nan) for n in lengths] for depth in depths])
            image = axes.imshow(grid, vmin=0, vmax=1, aspect="auto")
            for (y, x), share in np.ndenumerate(grid):
                ink = "black" if share > 0.6 else "white"
                axes.text(x, y, f"{share:.0%}", ha="center", va="center", color=ink, fontsize="small")
            axes.set_xticks(range(len(lengths)), map(values.short, lengths))
            axes.set_yticks(range(len(depths)), (f"{depth:.0%}" for depth in depths))
            axes.set(title=task, xlabel="length (tokens)", ylabel="depth" if task == tasks[0] else "")
        strip.colorbar(image, ax=axes, label="exact match")
    return figure


class Retrieval(base.ScaledModelEvaluation):
    config_keys = "lengths", "trials"

    tasks: tuple[str, ...] = options.option(
        "the kinds of needle", DEFAULT_KINDS, metavar="KIND,...", choices=KINDS
    )
    lengths: tuple[int, ...] | None = options.lengths()
    depths: tuple[float, ...] = options.option(
        "from 0, the start, to 1, the end", DEFAULT_DEPTHS, bounds=(0, 1)
    )
    trials: int = options.count("problems a cell", DEFAULT_TRIALS, most=_MOST_PROBLEMS)
    seed: int = options.count("of the problems", 0, least=0)
    data: str | None = options.path("the filler (default: a run's validation split, or a repeated sentence)")

    view = View(
        {"run": "", "task": "", "length": ",", "depth": ".0%", "exact_match": ".2f", "floor": ".2f"}
        | {"log_likelihood": ".2f", "chance_log_likelihood": ".2f", "trials": ","},
        plot,
        Summary(
            ("task", "length"),
            (
                Metric("exact_match"),
                Metric("exact_match", "exact match at the worst depth", min),
                Metric("log_likelihood"),
            ),
        ),
    )

    def jobs(self, models: Sequence[ModelSource]) -> Iterator[Job]:
        train_length = min(source.train_length for source in models)
        lengths = choose_lengths(self.lengths, train_length, [s.abstract_model() for s in models], [])
        grid, shared = Grid(self.tasks, lengths, self.depths, self.trials, self.seed), dict[str, Cells]()
        for source in models:
            cells = grid.problems(source.tokenizer(), source.filler(self.data))
            cells = shared.setdefault(targets := digest_of(cells), cells)  # so that a sweep holds them once
            yield Job(source, targets, functools.partial(evaluate, cells=cells))

    @classmethod
    def in_training(cls, source: ModelSource, config: dict[str, Any]) -> list[dict[str, Any]]:
        return [config | {"tasks": source.task().config.kinds}]

    @staticmethod
    def scalars(rows: Rows) -> dict[str, float]:
        worst_last = sorted(rows, key=lambda row: -row["exact_match"])
        means = statistics.means(rows, ("task", "length"), "log_likelihood")
        return {f"{row['task']}/{row['length']}": row["exact_match"] for row in worst_last} | {
            f"{row['task']}_loss/{row['length']}": -row["log_likelihood"] for row in means
        }
