"""The record of a run: `metrics.jsonl`, and TensorBoard's events if they are wanted."""

import json
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from etils import epath

from pe_jax import storage
from pe_jax.data import text
from pe_jax.errors import optional
from pe_jax.runs import lock

Row = dict[str, Any]


def read(path: epath.Path) -> list[Row]:
    """The rows. A last line that a crash cut short is left out."""
    *lines, last = (path.read_bytes() if path.exists() else b"").decode("utf-8-sig", "replace").split("\n")
    whole = enumerate([*lines, last * last.endswith("}")], 1)
    return [text.parse_json(line, f"{path}, line {number}") for number, line in whole if line.strip()]


def listed_prefix(label: str) -> str:
    """How the fields of an entry of `eval.also` start."""
    return f"eval/{label}/"


def unscored(labels: Iterable[str], row: Row) -> list[str]:
    """Those of these entries of `eval.also` that have no field in the row."""
    return [label for label in labels if not any(name.startswith(listed_prefix(label)) for name in row)]


class Log:
    """Appends rows. Those after `step`, where the run resumes, are dropped: they are about to be made again."""

    def __init__(self, path: epath.Path, step: int, *, tensorboard: bool) -> None:
        self._path, self._board = path, None
        self._lines = {row["step"]: _line(row) for row in read(path) if step and row["step"] <= step}
        self.flush()
        if tensorboard:
            writer = optional("tensorboardX", "tensorboard").SummaryWriter
            self._board = writer(os.fspath(path.parent / "tensorboard"), purge_step=step + 1)

    def draft(self, row: Row) -> None:
        """Has `flush` keep a row that is still to gain scores. Appending the whole row replaces it."""
        self._lines[row["step"]] = _line(row)

    def append(self, row: Row) -> None:
        was_drafted = row["step"] in self._lines
        self.draft(row)
        if was_drafted:
            self.flush()
        elif storage.is_local(self._path):  # a bucket cannot append, and is brought up to date by `flush`
            with storage.writing(self._path), Path(self._path).open("a") as file:
                file.write(_line(row))
        if self._board is not None:
            for name in row.keys() - {"step"}:
                self._board.add_scalar(name, row[name], row["step"])

    def flush(self) -> None:
        """Makes the rows durable. Call it before a checkpoint, so that none of its steps can go missing."""
        lock.check(self._path.parent)
        storage.write(self._path, "".join(self._lines.values()))

    def close(self) -> None:
        if self._board is not None:
            self._board.close()
        self.flush()


def _line(row: Row) -> str:
    return json.dumps(row) + "\n"
