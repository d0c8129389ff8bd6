"""The record of a run: `metrics.jsonl`, and TensorBoard's events if they are wanted."""

import json
import os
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


class Log:
    """Appends rows. Those after `step`, where the run resumes, are dropped: they are about to be made again."""

    def __init__(self, path: epath.Path, step: int, *, tensorboard: bool) -> None:
        self._path, self._board = path, None
        self._lines = [json.dumps(row) + "\n" for row in read(path) if step and row["step"] <= step]
        self.flush()
        if tensorboard:
            writer = optional("tensorboardX", "tensorboard").SummaryWriter
            self._board = writer(os.fspath(path.parent / "tensorboard"), purge_step=step + 1)

    def append(self, row: Row) -> None:
        self._lines.append(json.dumps(row) + "\n")
        if storage.is_local(self._path):  # a bucket cannot append, and is brought up to date by `flush`
            with storage.writing(self._path), Path(self._path).open("a") as file:
                file.write(self._lines[-1])
        if self._board is not None:
            for name in row.keys() - {"step"}:
                self._board.add_scalar(name, row[name], row["step"])

    def flush(self) -> None:
        """Makes the rows durable. Call it before a checkpoint, so that none of its steps can go missing."""
        lock.check(self._path.parent)
        storage.write(self._path, "".join(self._lines))

    def close(self) -> None:
        if self._board is not None:
            self._board.close()
        self.flush()
