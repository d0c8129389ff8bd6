"""Results as they are stored: lists of rows, each of which says what was measured, of which weights, and on what."""

import collections
import re
from collections.abc import Iterable
from typing import Any, NamedTuple

from etils import epath

from pe_jax import options, storage
from pe_jax.data import text
from pe_jax.digests import sha256_of_examples
from pe_jax.errors import UserError, require, require_choice
from pe_jax.evaluation import EVALUATIONS, named
from pe_jax.evaluation.base import Evaluation
from pe_jax.rows import COUNTS, Row, Rows

FORMAT = 1
IN_TRAINING = "after training"  # the settings of what the training loop measured


class Result(NamedTuple):
    """One model's rows of one evaluation. `targets` is None if they were stored with no digest."""

    run: str
    evaluation: str
    settings: str
    variant: str | None
    step: int | None
    targets: str | None
    rows: Rows

    @property
    def question(self) -> tuple[str, str, str | None]:
        """What was asked of the model."""
        return self.evaluation, self.settings, self.variant


def about(evaluation: Evaluation, targets: str, variant: str | None, step: int | None) -> Row:
    """What every row has beside its figures."""
    return {
        "format": FORMAT,
        "evaluation": evaluation.name(),
        "options": evaluation.recorded(),
        "settings": evaluation.settings(),
        "variant": variant,
        "step": step,
        "targets": targets,
    }


def store(folder: epath.Path, rows: Rows, inputs: str) -> None:
    """Keeps one model's rows. They replace only those of the same options, weights and targets.

    `inputs` is a digest of all else that the figures depend on, for `recall`.
    """
    storage.write_json(_place(folder, rows), [rows[0] | {"inputs": inputs}, *rows[1:]])


def recall(folder: epath.Path, asked: Row, inputs: str, name: str) -> Rows | None:
    """The rows that `store` kept for what `about` describes, if they have the same inputs, under the model's name."""
    if not (path := _place(folder, [asked])).exists():
        return None
    try:
        (result,) = read(path)
    except ValueError:  # it is damaged, and measuring again replaces it
        return None
    is_current = result.rows[0].pop("inputs", None) == inputs
    return [row | {"run": name} for row in result.rows] if is_current else None


def _place(folder: epath.Path, rows: Rows) -> epath.Path:
    label = sha256_of_examples(*(rows[0][key] for key in ("options", "variant", "step")), _targets(rows))
    return folder / f"{rows[0]['evaluation']}.{label}.json"


def read(path: epath.Path) -> list[Result]:
    """The results in a file that a run keeps, or that `--json` printed."""
    content = text.read_json(path)
    require(
        isinstance(content, list) and content and all(isinstance(row, dict) for row in content),
        f"{path} is not a list of rows, as `pe-jax eval ... --json` prints",
    )
    defaults = {"evaluation": path.stem, "settings": IN_TRAINING} | dict.fromkeys(
        ["variant", "step", "targets"]
    )
    rows = [defaults | row for row in content]
    grouped = collections.defaultdict(list)
    for number, row in enumerate(rows, 1):
        _check(row, rows[0], f"{path}, row {number}")
        grouped[tuple(row[key] for key in Result._fields[:5])].append(row)
    return [
        Result(run, name, _respelled(group[0]), variant, step, _targets(group), group)
        for (run, name, _, variant, step), group in grouped.items()
    ]


def distinct(results: Iterable[Result]) -> list[Result]:
    """One model's results, each once. One with no digest of its targets gives way to a repeat that has one."""
    newest_last = sorted(results, key=lambda result: any("options" in row for row in result.rows))
    kept = {(result.question, result.step, result.targets): result for result in newest_last}
    known = {(question, step) for question, step, targets in kept if targets}
    return [
        result for result in kept.values() if result.targets or (result.question, result.step) not in known
    ]


def _check(row: Row, first: Row, where: str) -> None:
    version = row.get("format", FORMAT)
    require(
        version == FORMAT, f"{where}: it has format {version!r:.20}, and this reads {FORMAT}: upgrade pe_jax"
    )
    require_choice(f"evaluation in {where}:", row["evaluation"], EVALUATIONS)
    summary = named(row["evaluation"]).view.summary
    kinds: dict[str, Any] = {"run": str, "settings": str, "variant": str | None}
    kinds |= {"step": int | None, "targets": str | None}
    kinds |= {key: int if isinstance(first.get(key), int) or key == "length" else str for key in summary.by}
    figures = [metric.key for metric in (*summary.metrics, *COUNTS)]
    kinds |= {key: int | float | None for key in figures if key == figures[0] or key in row}
    for key, kind in kinds.items():
        require(key in row, f"{where}: there is no {key!r}")
        require(isinstance(row[key], kind), f"{where}: {key!r} cannot be {row[key]!r:.60}")
    require(isinstance(row.get("train_length", 1), int), f"{where}: 'train_length' must be a whole number")
    for other in summary.others:
        try:
            numbers = [selected.get(x.key) for selected in other.select([row]) for x in other.metrics]
        except (KeyError, TypeError) as error:
            raise UserError(f"{where}: its figures by {other.by[0]} are damaged: {error!r}") from None
        is_whole = all(isinstance(x, int | float | None) for x in numbers)
        require(is_whole, f"{where}: its figures by {other.by[0]} must be numbers")


def _targets(rows: Rows) -> str | None:
    """One result can have several: training scores each split on its own, and the harness each task."""
    return " ".join(sorted({row["targets"] for row in rows if row["targets"]})) or None


def _respelled(row: Row) -> str:
    """A row with no `options` has its settings as they were typed. They are read as the command line would."""
    if "options" in row or row["settings"] == IN_TRAINING:
        return row["settings"]
    kind = named(row["evaluation"])
    names = {options.flag(name): name for name in kind.declared()}
    _, *parts = re.split(f"(?:^| )({'|'.join(names)}) ", row["settings"])
    try:
        return kind.of(dict(zip(map(names.__getitem__, parts[::2]), parts[1::2], strict=True))).settings()
    except UserError:  # such as a size that is past today's limit
        return row["settings"]
