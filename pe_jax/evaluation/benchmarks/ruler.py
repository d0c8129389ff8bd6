"""RULER: retrieval, tracing and counting at each length, and the longest length at which a model passes."""

import functools
import itertools
import statistics
import zlib
from collections.abc import Iterator, Sequence

import numpy as np
from matplotlib.figure import Figure

from pe_jax import options
from pe_jax.data.benchmarks import ruler
from pe_jax.data.tokenizers import Tokenizer
from pe_jax.digests import sha256_of_examples
from pe_jax.errors import UserError, require
from pe_jax.evaluation import base, completion, plots
from pe_jax.evaluation.base import Job, ModelSource, Progress, View, no_progress
from pe_jax.evaluation.loaded import LoadedModel
from pe_jax.evaluation.measures.length import choose_lengths
from pe_jax.rows import Metric, Rows, Summary

TASKS = tuple(ruler.TASKS)
_MOST_FILLER = 2**22  # tokens of the text that are read
_LEAST_SHARE = 0.95  # of its length that every item fills

Cells = dict[
    tuple[str, int], tuple[list[ruler.Item], int]
]  # by task and length: the items, and the new tokens


def evaluate(
    loaded: LoadedModel, cells: Cells, progress: Progress = no_progress, *, threshold: float
) -> Rows:
    """A row for each task and length, and one for each length's mean. Scores are percentages."""
    loaded.require_causal()
    rows: Rows = []
    done = base.split_progress(progress, [length for _, length in cells])
    for ((task, length), (items, steps)), report in zip(cells.items(), done, strict=True):
        prompts, scores = loaded.documents([item.prompt for item in items]), list[float]()
        for batch in completion.batches(prompts):
            outputs = completion.complete(loaded, [prompts[n] for n in batch], steps)
            scores += [100 * items[n].score(output.text) for n, output in zip(batch, outputs, strict=True)]
            report(len(scores) / len(items))
        rows.append({"task": task, "length": length, "score": statistics.mean(scores), "trials": len(items)})
    lengths = plots.distinct(rows, "length")
    means = {n: statistics.mean(row["score"] for row in rows if row["length"] == n) for n in lengths}
    effective = max((n for n in lengths if means[n] > threshold), default=0)
    rows += [{"task": "mean", "length": n, "score": means[n], "effective_length": effective} for n in lengths]
    return [{"run": loaded.name, **row, "train_length": loaded.train_length} for row in rows]


def plot(rows: Rows) -> Figure:
    figure = plots.panels(rows, "task", "run", "length", {"score": "score (%)"}, log=True)
    for axes in figure.axes:
        axes.set_ylim(-3, 103)
    return figure


class Ruler(base.ScaledModelEvaluation):
    tasks: tuple[str, ...] = options.option("some of the 11", TASKS, metavar="TASK,...", choices=TASKS)
    lengths: tuple[int, ...] | None = options.lengths()
    trials: int = options.count("items for each task and length", 20, most=10_000)
    new_tokens: int | None = options.count("to generate (default: RULER's, 30 to 128 by task)", most=4096)
    threshold: float = options.option(
        "the mean score that an effective length exceeds", 85.6, bounds=(0, 100)
    )
    seed: int = options.count("of the items", 0, least=0)
    data: str | None = options.path("the filler (default: a run's validation split)")

    view = View(
        {"run": "", "task": "", "length": ",", "score": ".1f", "trials": ",", "effective_length": ","},
        plot,
        Summary(("task", "length"), (Metric("score"),), title="RULER"),
    )

    def jobs(self, models: Sequence[ModelSource]) -> Iterator[Job]:
        train_length = min(source.train_length for source in models)
        lengths = choose_lengths(self.lengths, train_length, [s.abstract_model() for s in models], [])
        options.require_room(len(self.tasks) * self.trials * sum(lengths), "these items")
        made = functools.cache(functools.partial(self.cells, lengths=lengths))
        for source in models:
            cells = made(source.tokenizer(), self._words(source))
            measure = functools.partial(evaluate, cells=cells, threshold=self.threshold)
            yield Job(source, sha256_of_examples(list(cells.items())), measure)

    def cells(self, tokenizer: Tokenizer, words: Sequence[str], lengths: Sequence[int]) -> Cells:
        """A trial has the same answers at every length. Its prompt and its new tokens fill that length."""

        def make(task: str, trial: int, amount: int) -> ruler.Item:
            rng = np.random.default_rng([self.seed, zlib.crc32(task.encode()), trial])
            return ruler.TASKS[task].make(rng, amount, words)

        def size(item: ruler.Item) -> int:
            return 1 + len(tokenizer.encode(item.prompt))

        cells: Cells = {}
        for task, length in itertools.product(self.tasks, lengths):
            bare = [make(task, trial, 0) for trial in range(self.trials)]
            least = max(len(tokenizer.encode(" " + ", ".join(item.answers))) for item in bare)
            steps = self.new_tokens or max(ruler.TASKS[task].new_tokens, least)
            require(steps >= least, f"an answer of {task} may take {least} tokens, over --new-tokens {steps}")
            fitting = (
                ruler.filled(ruler.TASKS[task], functools.partial(make, task, trial), size, length - steps)
                for trial in range(self.trials)
            )
            items = [item for item in fitting if item is not None]
            if len(items) < self.trials:
                needed = max(map(size, bare)) + steps
                raise UserError(
                    f"{task} takes {needed} tokens, over {length}: give other --lengths or --tasks"
                )
            shortest = min(map(size, items)) + steps
            require(
                shortest >= _LEAST_SHARE * length,
                f"{task} fills only {shortest} of {length} tokens: give other --lengths or --tasks",
            )
            cells[task, length] = items, steps
        return cells

    def _words(self, source: ModelSource) -> tuple[str, ...]:
        if not (readers := [task for task in self.tasks if ruler.TASKS[task].needs_text]):
            require(self.data is None, "--data cannot apply: none of these tasks hides its needles in text")
            return ()
        filler = source.filler(self.data)
        words = () if filler is None else source.tokenizer().decode(np.asarray(filler[:_MOST_FILLER])).split()
        require(
            sum(word.endswith((".", "?", "!")) for word in words) > 1,
            f"{', '.join(readers)} hide needles between sentences: give --data, such as a book",
        )
        return tuple(words)
