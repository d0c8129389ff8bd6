"""Groups runs by all but their seed, and writes their results as Markdown, CSV, LaTeX, HTML, PNG and PDF."""

import argparse
import collections
import dataclasses
import hashlib
import importlib
import logging
import re
from collections.abc import Iterator, Mapping
from typing import Any

from etils import epath

from pe_jax import storage
from pe_jax.cli import common
from pe_jax.cli.eval import COMMANDS as EVALUATIONS
from pe_jax.data import text
from pe_jax.errors import require, require_choice
from pe_jax.evaluation import plots
from pe_jax.evaluation.report import figures, formats, groups
from pe_jax.evaluation.report.groups import Member, Training
from pe_jax.evaluation.report.tables import Summary
from pe_jax.evaluation.subject import Rows
from pe_jax.models import public
from pe_jax.tasks import TASKS
from pe_jax.tasks.problems import Problems
from pe_jax.training import checkpoints, metrics, run
from pe_jax.training.config import flatten, is_free_on_resume

log = logging.getLogger(__name__)

Summaries = Mapping[str, Summary]


def main(arguments: argparse.Namespace) -> None:
    out = storage.path(arguments.out)
    require(not out.exists() or out.is_dir(), f"--out {out} is a file")
    summaries = {
        name: importlib.import_module(f"pe_jax.cli.eval.{name}").VIEW.summary for name in EVALUATIONS
    }
    warnings: list[str] = []
    grouped = groups.group(list(_members(arguments.runs, summaries, warnings)))
    warnings += groups.warnings(grouped)
    tables, overview = groups.tables(grouped, summaries), groups.overview(grouped)

    shown = [(overview, groups.curves(grouped))] if overview.rows else []
    shown += [(table.grid(), table) for table in tables]
    colours = list(dict.fromkeys(group for _, table in shown for group in table.estimates))
    sections, used = [], collections.Counter[str]()
    for grid, table in shown:
        used[name := re.sub(r"\W+", "-", f"{table.evaluation} {table.metric}")] += 1
        name += f"-{used[name]}" if used[name] > 1 else ""
        figure = figures.figure(table, colours)
        storage.write(out / f"{name}.png", png := plots.render(figure, "png"))
        plots.save(figure, out / f"{name}.pdf")
        sections.append(formats.Section(grid, name, png))
        columns = {key: "" if place < grid.labels else "s" for place, key in enumerate(grid.header)}
        common.print_table(
            [dict(zip(grid.header, row, strict=True)) for row in grid.rows], columns, grid.title
        )
        print()

    for suffix, write in {"md": formats.markdown, "tex": formats.latex, "html": formats.page}.items():
        storage.write(out / f"report.{suffix}", write(sections, warnings))
    storage.write(out / "report.csv", formats.spreadsheet(tables))
    for warning in warnings:
        log.warning("%s", warning)
    log.info("Wrote %s, with the tables and figures beside it.", out / "report.html")


def _members(names: list[str], summaries: Summaries, warnings: list[str]) -> Iterator[Member]:
    folders: dict[epath.Path, epath.Path] = {}
    elsewhere = collections.defaultdict(list)
    for name in dict.fromkeys(names):
        require(
            not public.is_public(name),
            f"{name} keeps no results: write them to a file with `pe-jax eval ... --json`, and name that",
        )
        if (path := storage.path(name)).exists() and not path.is_dir():
            for row in _results(path, summaries):
                elsewhere[row["run"]].append(row)
        else:
            folders |= {folder.resolve(): folder for folder in run.find(name)}
    corpora: dict[str, str] = {}
    yield from (_member(run.Run(folder), summaries, corpora, warnings) for folder in folders.values())
    yield from (Member(name, rows) for name, rows in elsewhere.items())


def _member(stored: run.Run, summaries: Summaries, corpora: dict[str, str], warnings: list[str]) -> Member:
    """`corpora` gives the same data one name, wherever each run found it."""
    folder, config, digest = stored.folder, stored.config, stored.manifest["data"]["hash"]
    step = max(checkpoints.steps(folder / run.CHECKPOINTS), default=0)
    curve = metrics.read(folder / run.METRICS)
    step = step or max((row["step"] for row in curve), default=0)  # a run may be copied without its weights
    if step < config.train.steps:
        warnings.append(f"{folder} is unfinished, at step {step} of {config.train.steps}.")
    rows = []
    for path in sorted(folder.glob(f"{run.RESULTS}/*.json")):
        if (found := _results(path, summaries))[0].get("step") == step:
            rows += found
        else:
            warnings.append(
                f"{path} is left out: it is of step {found[0].get('step')}, and the run is at {step}."
            )

    default = config.task.name if issubclass(TASKS[config.task.name], Problems) else "stdlib"
    data = corpora.setdefault(digest, f"{storage.path(config.data.path or default).name} ({digest[:6]})")
    settings = {
        key: value
        for key, value in flatten(dataclasses.asdict(config)).items()
        if key == "train.steps" or not (is_free_on_resume(key) or key == "seed" or key.startswith("data."))
    }
    # Runs that started from different seeds of one sweep are seeds of one another.
    settings |= {
        "data": data,
        "data.tags": config.data.tags,
        "init_from": config.init_from and re.sub(r",?\bseed=\d+", "", config.init_from),
    }
    tokenizer = stored.tokenizer()
    training = Training(
        settings,
        config.seed,
        f"{tokenizer.vocab_size} tokens ({hashlib.sha256(tokenizer.content).hexdigest()[:6]})",
        data,
        stored.manifest["parameters"],
        step * config.train.batch_size * config.train.length,
        curve,
        stored.manifest.get("loss"),
    )
    return Member(str(folder), rows, training)


def _results(path: epath.Path, summaries: Summaries) -> Rows:
    """The rows of a file. Training stores its own without the keys that say what they are."""
    content = text.read_json(path)
    require(
        isinstance(content, list) and content and all(isinstance(row, dict) for row in content),
        f"{path} is not a list of rows, as `pe-jax eval ... --json` prints",
    )
    rows = [{"evaluation": path.stem, "settings": "after training", "variant": None} | row for row in content]
    for number, row in enumerate(rows, 1):
        require_choice(f"evaluation in {path}:", row["evaluation"], summaries)
        by, measures = summaries[row["evaluation"]]
        kinds: dict[str, Any] = {"run": str, "settings": str, "variant": str | None}
        kinds |= {key: int if isinstance(rows[0].get(key), int) or key == "length" else str for key in by}
        kinds |= {each.key: int | float | None for each in measures if each is measures[0] or each.key in row}
        for key, kind in kinds.items():
            require(key in row, f"{path}, row {number}: there is no {key!r}")
            require(isinstance(row[key], kind), f"{path}, row {number}: {key!r} cannot be {row[key]!r:.60}")
    return rows
