"""Where does attention go while a model retrieves? The four parts are those of Yang et al. (arXiv 2501.18795)."""

import collections
import functools
from collections.abc import Iterator, Sequence

import numpy as np
from matplotlib.figure import Figure

from pe_jax import options
from pe_jax.errors import require
from pe_jax.evaluation import plots
from pe_jax.evaluation.analyses.samples import Sampled
from pe_jax.evaluation.base import Job, ModelSource, Progress, View, no_progress
from pe_jax.evaluation.loaded import LoadedModel
from pe_jax.evaluation.measures.retrieval import KINDS, Grid, digest_of
from pe_jax.models import capture
from pe_jax.rows import Metric, Rows, Summary
from pe_jax.tasks.needles import Problem

PARTS = "beginning", "needle", "context", "end"

_BEGINNING = 10  # tokens


def evaluate(loaded: LoadedModel, problems: Sequence[Problem], progress: Progress = no_progress) -> Rows:
    """One row for each kind of layer and each part: the share of attention of the queries that give the answer.

    The end is the question and the answer. `tokens` is the part's share of the sequence.
    """
    found, sizes = collections.defaultdict(list), []
    numbers = capture.attending(loaded.model, loaded.name)
    for done, problem in enumerate(problems, 1):
        tokens = problem.tokens[:-1]
        part = np.full(len(tokens), PARTS.index("context"))
        spans = {
            "beginning": slice(_BEGINNING),
            "needle": problem.needle,
            "end": slice(problem.question, None),
        }
        for name, span in spans.items():
            part[span] = PARTS.index(name)
        sizes.append(np.bincount(part, minlength=len(PARTS)) / len(part))
        for layer in capture.layers(loaded.model, tokens[None]):
            if layer.number not in numbers:
                continue
            queries = np.arange(problem.start - 1, len(tokens))
            weights = sum(x.mean(axis=(0, 1)).sum(axis=0) for _, x in layer.attention(queries)) / len(queries)
            found[str(layer.kind)].append(np.bincount(part, weights, len(PARTS)))
        progress(done / len(problems))
    return [
        {"run": loaded.name, "kind": kind, "part": name, "mass": share, "tokens": size}
        for kind, shares in found.items()
        for name, share, size in zip(PARTS, np.mean(shares, axis=0), np.mean(sizes, axis=0), strict=True)
    ]


def plot(rows: Rows) -> Figure:
    """A bar for each run and kind of layer."""
    bars = list(dict.fromkeys((row["run"], row["kind"]) for row in rows))
    figure = plots.new(10, 1.2 + 0.45 * len(bars))
    axes, left = figure.subplots(), np.zeros(len(bars))
    for number, part in enumerate(PARTS):
        shares = [row["mass"] for row in rows if row["part"] == part]
        axes.barh(range(len(bars)), shares, left=left, label=part, color=plots.colour(number))
        left += shares
    axes.set_yticks(
        range(len(bars)), [plots.escaped(f"{run}\n{kind}") for run, kind in bars], fontsize="small"
    )
    axes.set(xlabel="share of attention", xlim=(0, 1), ylim=(len(bars) - 0.5, -0.5))
    figure.legend(loc="outside upper right", frameon=False, ncols=len(PARTS))
    return figure


class Mass(Sampled):
    task: str = options.option("the kind of needle", "passkey", choices=KINDS)

    view = View(
        {"run": "", "kind": "", "part": "", "mass": ".3f", "tokens": ".3f"},
        plot,
        Summary(("kind", "part"), (Metric("mass"),)),
    )

    def jobs(self, models: Sequence[ModelSource]) -> Iterator[Job]:
        for source in models:
            require(
                not source.abstract_model().given_inputs,
                f"{source.name} needs a parse, and needles have none",
            )
            grid = Grid([self.task], [self.length_for(source)], [0.5], self.sequences)
            cells = grid.problems(source.tokenizer(), source.filler(self.data))
            (problems,) = cells.values()
            yield Job(source, digest_of(cells), functools.partial(evaluate, problems=problems))
