"""The usual zero-shot table, over whichever of its six benchmarks you have."""

import argparse
import functools
from collections.abc import Callable

from pe_jax.cli.eval import subjects, views
from pe_jax.data.benchmarks import blimp, choice, lambada
from pe_jax.errors import require
from pe_jax.evaluation import benchmarks, plots, statistics
from pe_jax.evaluation.report.tables import Metric, Summary
from pe_jax.evaluation.subject import Progress, Rows, Subject, stages

VIEW = views.View(
    "zeroshot",
    columns={
        "run": "",
        "benchmark": "",
        "accuracy": ".3f",
        "standard_error": ".3f",
        "chance": ".3f",
        "items": ",",
    },
    plot=functools.partial(plots.dots, key="benchmark", value="accuracy", error="standard_error"),
    summary=Summary(("benchmark",), (Metric("accuracy"),)),
)

_NAMES = {
    "lambada": "LAMBADA",
    "blimp": "BLiMP",
    "cbt": "CBT",
    "hellaswag": "HellaSwag",
    "piqa": "PIQA",
    "arc_easy": "ARC-Easy",
}

Benchmark = Callable[[Subject, Progress], Rows]  # whose last row is its only one, or their mean


def main(arguments: argparse.Namespace) -> None:
    given = {name: _read(key, arguments) for key, name in _NAMES.items() if getattr(arguments, key)}
    require(
        given, "name a benchmark's files, with --lambada, --blimp, --cbt, --hellaswag, --piqa or --arc-easy"
    )
    subjects.measure_each(arguments, VIEW, _evaluate, given)


def _read(key: str, arguments: argparse.Namespace) -> Benchmark:
    path, first, context = getattr(arguments, key), slice(arguments.limit), arguments.context
    if key == "lambada":
        passages = lambada.read(path)[first]
        return lambda subject, shown: benchmarks.lambada(subject, passages, shown, context)
    if key == "blimp":
        paradigms = [each._replace(pairs=each.pairs[first]) for each in blimp.read(path)]
        return lambda subject, shown: benchmarks.blimp(subject, paradigms, shown)
    files = [each._replace(questions=each.questions[first]) for each in choice.read(path)]
    return lambda subject, shown: benchmarks.choice(subject, files, shown, context)


def _evaluate(subject: Subject, given: dict[str, Benchmark], progress: Progress) -> Rows:
    rows = []
    for (name, benchmark), part in zip(given.items(), stages(progress, [1] * len(given)), strict=True):
        row = {"chance": 0.0} | benchmark(subject, part)[-1] | {"benchmark": name}
        rows.append({key: row[key] for key in VIEW.columns})
    return statistics.with_mean(rows, "benchmark", "chance")
