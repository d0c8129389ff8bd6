"""Runs tasks of lm-evaluation-harness."""

import argparse
import contextlib
import functools
import importlib
import sys
from typing import Any

from pe_jax import storage, values
from pe_jax.cli.eval import subjects, views
from pe_jax.errors import optional, require, require_choice
from pe_jax.evaluation import plots
from pe_jax.evaluation.report.tables import Metric, Summary
from pe_jax.evaluation.subject import Progress, Rows, Subject

VIEW = views.View(
    "harness",
    columns={"run": "", "measure": "", "value": ",.4f", "standard_error": ".4f", "items": ",", "cut": ","},
    plot=functools.partial(plots.dots, key="measure", value="value", error="standard_error"),
    summary=Summary(("measure",), (Metric("value"),)),
)


def main(arguments: argparse.Namespace) -> None:
    folder, tasks = arguments.include_path, values.split(arguments.tasks)
    require(folder is None or storage.path(folder).is_dir(), f"--include-path {folder} is not a folder")
    require((arguments.shots or 0) >= 0, "--shots cannot be negative")
    manager = optional("lm_eval.tasks", "harness").TaskManager(include_path=folder)
    for task in tasks:
        require_choice("task", task, manager.all_tasks)
    options = {"task_manager": manager, "num_fewshot": arguments.shots, "limit": arguments.limit}
    subjects.measure_each(arguments, VIEW, _evaluate, tasks, context=arguments.context, **options)


def _evaluate(
    subject: Subject, tasks: list[str], progress: Progress, context: int | None, **options: Any
) -> Rows:
    adapter = importlib.import_module("pe_jax.evaluation.harness")  # here, so that `report` needs no extra
    model = adapter.HarnessModel(subject, context=context, progress=progress)
    with contextlib.redirect_stdout(sys.stderr):
        outcome = optional("lm_eval", "harness").simple_evaluate(
            model, tasks=tasks, log_samples=False, **options
        )
    rows = []
    for task, results in outcome["results"].items():
        for key, value in results.items():
            metric, comma, filter_name = key.partition(",")
            if comma and not metric.endswith("_stderr") and isinstance(value, int | float):
                error = results.get(f"{metric}_stderr,{filter_name}")
                row = {
                    "run": subject.name,
                    "measure": f"{task} {key.removesuffix(',none')}",
                    "task": task,
                    "value": float(value),
                    "standard_error": float(error) if isinstance(error, float) else None,
                    "items": outcome["n-samples"].get(task, {}).get("effective"),
                    "cut": model.cut[task],
                }
                rows.append(row)
    return rows
