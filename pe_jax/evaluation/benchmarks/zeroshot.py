"""The usual zero-shot table, over whichever of its six benchmarks you have."""

import functools
from collections.abc import Iterator, Mapping, Sequence

from pe_jax import options
from pe_jax.digests import sha256_of_examples
from pe_jax.errors import require
from pe_jax.evaluation import base, plots, statistics
from pe_jax.evaluation.base import Job, ModelSource, Progress, View, no_progress
from pe_jax.evaluation.benchmarks.blimp import Blimp
from pe_jax.evaluation.benchmarks.choice import Choice
from pe_jax.evaluation.benchmarks.lambada import Lambada
from pe_jax.evaluation.loaded import LoadedModel
from pe_jax.rows import Metric, Rows, Summary

_BENCHMARKS: dict[str, tuple[str, type[base.Evaluation]]] = {
    "lambada": ("LAMBADA", Lambada),
    "blimp": ("BLiMP", Blimp),
    "cbt": ("CBT", Choice),
    "hellaswag": ("HellaSwag", Choice),
    "piqa": ("PIQA", Choice),
    "arc_easy": ("ARC-Easy", Choice),
}
_COLUMNS = {"run": "", "benchmark": "", "accuracy": ".3f", "standard_error": ".3f", "chance": ".3f"}
_COLUMNS |= {"items": ",", "cut": ","}


def evaluate(loaded: LoadedModel, parts: Mapping[str, Job], progress: Progress = no_progress) -> Rows:
    """Each benchmark's last row, which is its only one or their mean, and then the mean of those."""
    rows = []
    for (name, job), shown in zip(
        parts.items(), base.split_progress(progress, [1] * len(parts)), strict=True
    ):
        row = {"chance": 0.0, "cut": 0} | job.measure(loaded, progress=shown)[-1] | {"benchmark": name}
        rows.append({key: row[key] for key in _COLUMNS})
    return statistics.with_mean(rows, "benchmark", "chance")


class ZeroShot(base.ScaledModelEvaluation):
    lambada: str | None = options.path("its file or folder")
    blimp: str | None = options.path("its file or folder")
    cbt: str | None = options.path("its file or folder")
    hellaswag: str | None = options.path("its file or folder")
    piqa: str | None = options.path("its file or folder")
    arc_easy: str | None = options.path("its file or folder")
    limit: int | None = options.limit("items of each file")
    context: int | None = options.context()
    parser: str | None = options.parser()

    view = View(
        _COLUMNS,
        plots.of_dots("benchmark", "accuracy", "standard_error"),
        Summary(("benchmark",), (Metric("accuracy"),), title="Zero-shot benchmarks"),
    )

    def jobs(self, models: Sequence[ModelSource]) -> Iterator[Job]:
        given = {
            name: kind.of(
                {"data": path} | {x: getattr(self, x) for x in ("limit", "context") if x in kind.declared()}
            )
            for key, (name, kind) in _BENCHMARKS.items()
            if (path := getattr(self, key))
        }
        require(given, f"name a benchmark's files, with any of {', '.join(map(options.flag, _BENCHMARKS))}")
        for source, *own in zip(models, *(each.jobs(models) for each in given.values()), strict=True):
            parts = dict(zip(given, own, strict=True))
            targets = sha256_of_examples([job.targets for job in own])
            yield Job(source, targets, functools.partial(evaluate, parts=parts))
