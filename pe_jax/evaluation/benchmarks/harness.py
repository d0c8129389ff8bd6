"""Runs tasks of lm-evaluation-harness."""

import contextlib
import sys
import tempfile
from collections.abc import Sequence
from typing import Any

from pe_jax import options, storage
from pe_jax.data.tokenizers import portable
from pe_jax.digests import sha256_of_examples
from pe_jax.errors import optional, require, require_choice
from pe_jax.evaluation import base, plots
from pe_jax.evaluation.base import Job, ModelSource, Progress, View, no_progress
from pe_jax.evaluation.loaded import LoadedModel
from pe_jax.rows import Metric, Rows, Summary

_RULER = "ruler", "niah_", "longcxt"  # how the names of its group, its tasks and their tag start


def evaluate(
    loaded: LoadedModel,
    tasks: list[str],
    progress: Progress = no_progress,
    context: int | None = None,
    **more: Any,
) -> Rows:
    """One row for each of the harness's measures. `more` goes to its `simple_evaluate`."""
    from pe_jax.evaluation.benchmarks.harness_model import HarnessModel  # which needs the extra

    model = HarnessModel(loaded, context=context, progress=progress)
    with contextlib.redirect_stdout(sys.stderr):
        outcome = optional("lm_eval", "harness").simple_evaluate(model, tasks=tasks, log_samples=True, **more)
    rows = []
    for task, results in outcome["results"].items():
        items = [
            (x["doc_hash"], x["prompt_hash"], x["target_hash"]) for x in outcome["samples"].get(task, [])
        ]
        for key, value in results.items():
            metric, comma, filter_name = key.partition(",")
            is_absent = metric.isdecimal() and value == -1  # RULER's mark for a length that has no items
            if comma and not metric.endswith("_stderr") and isinstance(value, int | float) and not is_absent:
                error = results.get(f"{metric}_stderr,{filter_name}")
                row = {
                    "run": loaded.name,
                    "measure": f"{task} {key.removesuffix(',none')}",
                    "task": task,
                    "value": float(value),
                    "standard_error": float(error) if isinstance(error, float) else None,
                    "items": outcome["n-samples"].get(task, {}).get("effective"),
                    "cut": model.cut[task],
                    "targets": sha256_of_examples(items),
                }
                rows.append(row)
    return rows


class Harness(base.ScaledModelEvaluation):
    tasks: tuple[str, ...] = options.option(
        "the harness's names, such as hellaswag,arc_easy", options.REQUIRED
    )
    include_path: str | None = options.path("your own tasks, whose files may run code", metavar="FOLDER")
    shots: int | None = options.count("examples in each prompt (default: the task's)", least=0, most=10_000)
    limit: int | None = options.limit("items of each task")
    context: int | None = options.context()
    lengths: tuple[int, ...] | None = options.option(
        "of RULER's prompts, from 4k, 8k, ... 128k (default: 4k)", metavar="N,...", bounds=(4096, 131072)
    )

    view = View(
        {"run": "", "measure": "", "value": ",.4f", "standard_error": ".4f", "items": ",", "cut": ","},
        plots.of_dots("measure", "value", "standard_error"),
        Summary(("measure",), (Metric("value"),), title="lm-evaluation-harness"),
    )

    def jobs(self, models: Sequence[ModelSource]) -> list[Job]:
        folder = self.include_path
        require(folder is None or storage.path(folder).is_dir(), f"--include-path {folder} is not a folder")
        manager = optional("lm_eval.tasks", "harness").TaskManager(include_path=folder)
        for task in self.tasks:
            require_choice("task", task, manager.all_tasks)
        is_ruler = any(task.startswith(_RULER) for task in self.tasks)
        require(is_ruler or not self.lengths, "--lengths cannot apply: it is for RULER's tasks")
        require(all(n.bit_count() == 1 for n in self.lengths or ()), "--lengths must be powers of two")
        require(
            not (self.limit and len(self.lengths or ()) > 1),
            "--limit would keep only the first of --lengths, by which the harness orders its items",
        )

        def measure(loaded: LoadedModel, progress: Progress = no_progress) -> Rows:
            with tempfile.TemporaryDirectory() as scratch:
                sized = {"max_seq_lengths": list(self.lengths or [4096])}
                metadata = sized | {"tokenizer": _bare_tokenizer(loaded, scratch)} if is_ruler else None
                own = type(manager)(include_path=folder, metadata=metadata) if metadata else manager
                more = {"task_manager": own, "num_fewshot": self.shots, "limit": self.limit}
                return evaluate(loaded, list(self.tasks), progress, self.context, **more)

        targets = sha256_of_examples(self.tasks)  # each row also has the digest of its task's items
        return [Job(source, targets, measure) for source in models]


def _bare_tokenizer(loaded: LoadedModel, folder: str) -> str:
    """RULER loads a tokenizer with `trust_remote_code`, so it gets a folder of ours, which names no code."""
    made = portable.converted(loaded.tokenizer, opens=True)
    made.save(storage.path(folder))
    config = {"tokenizer_class": "PreTrainedTokenizerFast"}
    storage.write_json(storage.path(folder) / "tokenizer_config.json", config)
    return folder
