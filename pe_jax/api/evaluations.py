"""Runs an evaluation on stored models, and keeps each run's rows with it."""

import contextlib
import json
import logging
import os
from collections.abc import Iterator, Sequence
from typing import Any

import jax
from rich import progress

from pe_jax import compilation, hosts, storage, waiting
from pe_jax.api.models import Names, Runs, listed
from pe_jax.config import names as folder_names
from pe_jax.console import stderr
from pe_jax.data.readers import corpus
from pe_jax.digests import sha256_of_examples
from pe_jax.errors import UserError, require
from pe_jax.evaluation import labels, named, plots, results
from pe_jax.evaluation.base import Evaluation, Job, ModelEvaluation, Progress, no_progress
from pe_jax.reports import naming
from pe_jax.rows import Rows
from pe_jax.runs import measuring, run
from pe_jax.runs.sources import ModelSource
from pe_jax.training import inputs

log = logging.getLogger(__name__)


def evaluate(name: str, runs: Names = (), *, plot: str | os.PathLike | None = None, **options: Any) -> Rows:
    """Evaluates runs and public models, as `pe-jax eval NAME` does. Each run keeps its rows, for `report`.

    A run that has these very results already, from the same code and files, is not evaluated again.

    Args:
        name: The evaluation, such as "length", "retrieval" or "perplexity".
        runs: A run's or a sweep's directory, `hf:NAME`, a Hugging Face folder or an opened run; or a list of those.
        plot: A .png, .pdf or .svg file to save the plot to. By default none is made.
        **options: Those of `pe-jax eval NAME --help`, with `_` for `-`. A list may be a list or text.

    Returns:
        The rows that `--json` prints. A figure that is not finite is None.

    Example:
        rows = pe.evaluate("length", "runs/quickstart", lengths=[128, 1024], scaling=["none", "yarn"])
        losses = {(row["run"], row["length"]): row["loss"] for row in rows}
    """
    evaluation = named(name).of(options)
    if plot is not None:
        plots.check_name(storage.path(plot))
    rows = evaluation.view.compare(measure(evaluation, listed(runs)))
    if plot is not None and hosts.is_leader():
        plots.Picture(storage.path(plot)).save(evaluation.view.plot(with_objects_named(rows)))
    return json.loads(json.dumps(rows), parse_constant=lambda not_finite: None)


@compilation.cached()
def measure(evaluation: Evaluation, names: Sequence[str | ModelSource]) -> Rows:
    """Every model's rows. All inputs are checked first, and then the models are loaded one at a time."""
    require(names or not evaluation.takes_runs, f"{evaluation.name()} needs a run")
    require(not names or evaluation.takes_runs is not False, f"{evaluation.name()} takes no run")
    runs, rows = Runs.of(evaluation, names), []
    with runs.on_mesh() if names and isinstance(evaluation, ModelEvaluation) else contextlib.nullcontext():
        jobs = list(evaluation.plan(runs))
        hosts.agree({f"the targets of {job.source and job.source.name}": job.targets for job in jobs})
        made_from = _inputs(evaluation)
        for number, job in enumerate(jobs, 1):
            if job.source is None:
                about = results.about(evaluation, job.targets, variant=None, step=None)
                rows += [row | about for row in job.measure(None, progress=no_progress)]
            elif stored := _recalled(evaluation, job, made_from):
                log.info("%s has been evaluated so already; these are its stored results.", job.source.name)
                rows += stored
            else:
                with _progress_bar(f"{job.source.name} ({number} of {len(jobs)})") as advance:
                    rows += _measure(evaluation, job, made_from, advance)
    return rows


def with_objects_named(rows: Rows) -> Rows:
    """For a table or a plot. An encoding, a task or an optimiser in a folder's name gets the name of a report."""
    folders = {measuring.folder_of(row) for row in rows if labels.has_digest(row["run"])}
    stored = [run.Run(folder) for folder in map(storage.path, sorted(folders)) if run.is_run(folder)]
    optimizers = {
        x.config.train.optimizer: x.manifest["optimizer"] for x in stored if "optimizer" in x.manifest
    }
    described = {text: text for x in stored for text in x.config.objects} | naming.of_optimizers(optimizers)
    label_of = labels.readable(sorted(described.values()))
    for text, description in described.items():
        rows = [
            row | {"run": row["run"].replace(folder_names.spelt(text), label_of[description])} for row in rows
        ]
    return rows


@contextlib.contextmanager
def unless_read_only(what: str) -> Iterator[None]:
    """A folder that cannot be written to does not cost the figures."""
    try:
        yield
    except OSError as error:
        log.warning("Cannot save %s: %s", what, error)


def _inputs(evaluation: Evaluation) -> str:
    """A digest of what the figures depend on, beside the options and the weights: code, devices and files."""
    facts: list[object] = [
        inputs.of_software(),
        dict(jax.sharding.get_mesh().shape),
        jax.devices()[0].device_kind,
    ]
    for name, declaration in evaluation.declared().items():
        if (value := getattr(evaluation, name)) is not None and declaration.metavar == "RUN":
            facts += inputs.of_model(value).values()
        elif value is not None and declaration.is_path:
            facts += inputs.of_files(value).values() if storage.is_local(value) else _in_bucket(value)
    return sha256_of_examples(*facts)


def _in_bucket(pattern: str) -> list[object]:
    with contextlib.suppress(UserError):  # it is the prefix of a pair of files, which are all targets
        return [(found.length, found.mtime) for path in corpus.files(pattern) for found in [path.stat()]]
    return []


def _recalled(evaluation: Evaluation, job: Job, made_from: str) -> Rows | None:
    """What the job gave before, if every host finds that."""
    source, rows = job.source, None
    if (folder := source.results) is not None:
        about = results.about(evaluation, job.targets, source.variant, source.step)
        rows = results.recall(folder, about, sha256_of_examples(made_from, source.checksum), source.name)
    return rows if hosts.gather(rows is not None).all() else None


def _measure(evaluation: Evaluation, job: Job, made_from: str, advance: Progress) -> Rows:
    source = job.source
    rows = measuring.measure(evaluation, job, advance)
    if hosts.is_leader() and (folder := source.results) is not None:
        with unless_read_only("the results"):
            results.store(folder, rows, sha256_of_examples(made_from, source.checksum))
    return rows


@contextlib.contextmanager
def _progress_bar(name: str) -> Iterator[Progress]:
    """A bar on a terminal. Elsewhere a line for each model, and the time left whenever the log falls silent."""
    hidden = not (stderr.is_terminal and hosts.is_leader())
    if hidden:
        log.info("Evaluating %s", name)
    columns = progress.SpinnerColumn(), progress.TextColumn("{task.description}", markup=False)
    bar = progress.Progress(
        *columns,
        progress.BarColumn(),
        progress.TimeRemainingColumn(),
        console=stderr,
        transient=True,
        disable=hidden,
    )
    with bar, waiting.on(f"evaluating {name}") as wait:
        task = bar.add_task(name, total=1)

        def advance(share: float) -> None:
            wait.advance(share)
            bar.update(task, completed=share)

        yield advance
