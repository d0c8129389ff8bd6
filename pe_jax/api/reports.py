"""Gathers what runs have stored, groups the runs by all but their seed, and writes the report."""

import collections
import contextlib
import dataclasses
import logging
import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence

from etils import epath

from pe_jax import objects, storage
from pe_jax.api.models import Names, listed
from pe_jax.config.sections import flatten, is_free_on_resume
from pe_jax.digests import sha256, sha256_of_examples
from pe_jax.errors import UserError, require
from pe_jax.evaluation import EVALUATIONS, labels, named, results
from pe_jax.models.hf import public
from pe_jax.reports import files, formats, layout, naming
from pe_jax.reports.groups import DIVERGED, UNFINISHED, Member, Training
from pe_jax.reports.layout import Layout, Report
from pe_jax.reports.tables import flags, in_words
from pe_jax.rows import Rows
from pe_jax.run_layout import METRICS
from pe_jax.runs import metrics, run
from pe_jax.runs.measuring import location
from pe_jax.tasks import TASKS
from pe_jax.tasks.problems import Problems
from pe_jax.training import optimizer

log = logging.getLogger(__name__)

_OF_DATA = "data.tags", "data.weights"  # which the digest of the data need not cover


def report(
    runs: Names,
    out: str | os.PathLike = "report",
    baseline: str | None = None,
    *,
    best: str | Sequence[str] = (),
    rows: str | Sequence[str] = (),
    tables: str | Sequence[str] = (),
    rename: Mapping[str, str] | None = None,
) -> Rows:
    """Tabulates and plots stored results as means over seeds, as `pe-jax report` does. It evaluates nothing.

    Args:
        runs: A run's or a sweep's directory, an opened run, or a file of rows from `--json`; or a list of those.
        out: The folder to write to. A file there that an earlier report did not write is never replaced.
        baseline: A row's name. Each table is followed by the differences from it, paired by seed.
        best: Keys such as "train.learning_rate". Each group is shown at its best values, on validation data.
        rows: The names of the rows to show, in order. A `*` stands for any text.
        tables: The same for tables, which are named as their files are, such as "length-loss".
        rename: New names for rows, and new captions for tables.

    Returns:
        The lines of report.csv, each with a `group`, a `metric`, and its `mean`, `spread` and `seeds`. With a
        baseline they also have the `difference`, half of its 95% interval as `difference_margin`, and `pairs`.

    Example:
        lines = pe.report("runs/arms", out="paper/", baseline="RoPE", best="train.learning_rate")
        gaps = {(x["group"], x["length"]): x["difference"] for x in lines if x["metric"] == "loss"}
    """
    is_text = isinstance(rename, Mapping | None) and all(isinstance(x, str) for x in (rename or {}).values())
    require(is_text, f"rename= maps old names to new ones, and cannot be {rename!r:.60}")
    best, rows, tables = ([x] if isinstance(x, str) else list(x or ()) for x in (best, rows, tables))
    chosen = Layout(baseline, best, rows, tables, rename or {})
    return formats.records(write(list(map(location, listed(runs))), storage.path(out), chosen).tables)


def write(names: Sequence[str], out: epath.Path, chosen: Layout) -> Report:
    require(names, "a report needs a run")
    require(not out.exists() or out.is_dir(), f"--out {out} is a file")
    notes: list[str] = []
    members = list(_members(names, notes))
    shorten = naming.shortener(text for member in members for text in _texts(member))
    trainings = [member.training for member in members if member.training]
    optimizers = naming.of_optimizers(
        {x.settings["train.optimizer"]: x.optimizer for x in trainings if x.optimizer}
    )
    members = [_shortened(member, lambda text: shorten(optimizers.get(text, text))) for member in members]
    evaluated = {result.evaluation for member in members for result in [*member.results, *member.earlier]}
    summaries = {name: named(name).view.summary for name in EVALUATIONS if name in evaluated}
    made = layout.report(members, summaries, list(map(shorten, notes)), chosen)
    files.write(made, out)
    for warning in made.warnings:
        log.warning("%s", warning)
    log.info("Wrote %s, with the tables and figures beside it.", out / "report.html")
    return made


def _texts(member: Member) -> Iterator[str]:
    """All that may be a path, or name one."""
    if member.training:
        yield member.name
        yield from (value for value in member.training.settings.values() if isinstance(value, str))
    for result in [*member.results, *member.earlier]:
        yield from [] if member.training else [result.run.removesuffix(f" + {result.variant}")]
        yield from (result.variant or "", *(value for _, value in flags(result.settings)))


def _shortened(member: Member, shorten: Callable[[str], str]) -> Member:
    """With no absolute path in anything that a report writes."""
    training = member.training
    if training:
        settings = {key: shorten(x) if isinstance(x, str) else x for key, x in training.settings.items()}
        training = dataclasses.replace(training, settings=settings)

    def renamed(stored: Sequence[results.Result]) -> list[results.Result]:
        return [
            x._replace(settings=shorten(x.settings), variant=x.variant and shorten(x.variant)) for x in stored
        ]

    return Member(shorten(member.name), renamed(member.results), training, earlier=renamed(member.earlier))


def _members(names: Sequence[str], notes: list[str]) -> Iterator[Member]:
    folders: dict[epath.Path, epath.Path] = {}
    elsewhere = collections.defaultdict(list)
    for name in names:
        require(
            not public.is_public(name),
            f"{name} keeps no results: write them to a file with `pe-jax eval ... --json`, and name that",
        )
        if (path := storage.path(name)).exists() and not path.is_dir():
            for result in results.read(path):
                elsewhere[result.run].append(result)
        else:
            folders |= {storage.resolved(folder): folder for folder in run.find(name)}
    known: dict[str, str] = {}
    for folder in folders.values():
        yield from _stages(run.Run(folder), known, notes)
    yield from (Member(name, results.distinct(its_results)) for name, its_results in elsewhere.items())


def _stages(stored: run.Run, known: dict[str, str], notes: list[str]) -> Iterator[Member]:
    """The run as it was before each extension, where it has results from then, and as it is now."""
    folder, steps, curve = stored.folder, stored.config.train.steps, metrics.read(stored.folder / METRICS)
    last_logged = max((row["step"] for row in curve), default=0)
    now = stored.step or last_logged  # it may be copied without its weights
    if stored.diverged_at is not None:
        notes.append(
            f"{folder} diverged at step {stored.diverged_at}, so the means of its other seeds leave it out."
        )
    elif now < steps:
        notes.append(f"{folder} is unfinished, at step {now} of {steps}.")
    all_results, shown = results.distinct(_results(folder / run.RESULTS)), set()
    stages = [*stored.extensions, {"step": now, "steps": steps}]
    training = _training(stored, known)
    for number, stage in enumerate(stages):
        step = stage["step"]
        at_step = [result for result in all_results if result.step == step]
        if at_step or stage is stages[-1]:
            history = [f"extended at step {_progress(before)}" for before in stages[:number]]
            if stage is stages[-1] and stored.diverged_at is not None:
                history.append(f"{DIVERGED} {stored.diverged_at}")
            elif step < stage["steps"]:
                history.append(f"{UNFINISHED} {step}")
            shown |= {result.question for result in at_step}
            then = dataclasses.replace(
                training,
                settings=training.settings | {"train.steps": stage["steps"]},
                tokens=step * training.tokens_per_step,
                curve=[row for row in curve if row["step"] <= step],
                history=tuple(history),
            )
            earlier = [result for result in all_results if result.step is not None and result.step < step]
            yield Member(str(folder), at_step, then, earlier=earlier)
    steps_of = collections.Counter((result.question, result.targets) for result in all_results)
    shown |= {
        question for (question, _), count in steps_of.items() if count > 1
    }  # against the tokens trained
    notes += (
        f"{stale.evaluation} ({in_words(stale.settings) or 'by default'}) of {folder}"
        f"{f' + {stale.variant}' * bool(stale.variant)} is left out: "
        f"it is of step {stale.step}, and the run is at {now}."
        for stale in all_results
        if stale.question not in shown
    )


def _progress(stage: dict[str, int]) -> str:
    return f"{stage['step']}" + f" of {stage['steps']}" * (stage["step"] != stage["steps"])


def _results(folder: epath.Path) -> Iterator[results.Result]:
    """Those in a run's folder of results, and those that were set aside when it was extended."""
    for path in storage.children(folder):
        if path.suffix == ".json" and not path.name.startswith("."):
            yield from results.read(path)
        elif path.name.startswith("step-"):
            yield from _results(path)


def _training(stored: run.Run, known: dict[str, str], descendants: tuple[str, ...] = ()) -> Training:
    """`known` gives the same data one name, and parents of the same settings too, wherever each run found them."""
    config, hashed, tokenizer = stored.config, stored.manifest["data"]["hash"], stored.tokenizer()
    is_generated = issubclass(TASKS.get(config.task.name, Problems), Problems)
    (task,) = labels.readable([config.task.name]).values()
    default = task if is_generated else "stdlib"
    paths = config.data.path if isinstance(config.data.path, tuple) else [config.data.path or default]
    data = _name_once(known, hashed, " + ".join(storage.path(path).name for path in paths))
    settings = {
        key: value
        for key, value in flatten(dataclasses.asdict(config)).items()
        if key in _OF_DATA or not (is_free_on_resume(key) or key == "seed" or key.startswith("data."))
    }
    if objects.NAME.fullmatch(config.train.optimizer):  # which took the place of these keys
        settings = {key: value for key, value in settings.items() if key not in optimizer.REPLACED}
    parent, its_seeds = _parent(config.init_from, known, descendants)
    return Training(
        settings | stored.code.by_content() | {"data": data, "init_from": parent},
        config.seed,
        f"{tokenizer.vocab_size} tokens ({sha256(tokenizer.content, 6)})",
        data,
        stored.manifest["parameters"],
        loss="that of masked tokens" if config.task.name == "masked" else stored.manifest.get("loss"),
        parent=its_seeds,
        arm=config.arm,
        length=config.train.length_at(),
        optimizer=stored.manifest.get("optimizer"),
        tokens_per_step=config.train.batch_size * config.train.length,
    )


def _name_once(known: dict[str, str], digest: str, name: str) -> str:
    """The name that this digest was first given. Another digest of the same name gets a number."""
    return known.setdefault(digest, labels.numbered([*known.values(), name], "{} ({})")[-1])


def _parent(
    name: str | None, known: dict[str, str], descendants: tuple[str, ...]
) -> tuple[str | None, str | None]:
    """A name for the model that a run started from, which its other seeds share; and what tells it from those."""
    if name is None:
        return None, None
    shared = labels.without_seed(name)
    with contextlib.suppress(UserError, OSError):  # it is gone, or is no run
        if name not in descendants and not name.startswith(public.PREFIX):
            stored = run.Run(storage.path(name))
            parent = _training(stored, known, (*descendants, name))
            digest = sha256_of_examples(parent.settings, stored.config.train.steps, stored.extensions)
            return _name_once(known, digest, shared), f"{parent.seed} {parent.parent}"
    return shared, " ".join([*re.findall(r"\bseed=(\d+)", name), "None"])
