"""What commands share: checking text, and printing results."""

import json
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from rich import box
from rich.table import Table

from pe_jax.console import stdout
from pe_jax.errors import printable, require


def print_json(content: Any) -> None:
    """JSON has no NaN or infinity, so they become null."""
    strict = json.loads(json.dumps(content), parse_constant=lambda not_finite: None)
    print(json.dumps(strict, indent=1))


def print_table(
    rows: Sequence[Mapping[str, Any]], columns: Mapping[str, str], title: str | None = None
) -> None:
    """Prints the keys in `columns`, each with its format. Text, whose format is "", goes to the left."""
    header = ["+/-" if key.endswith("_margin") else key.replace("_", " ") for key in columns]
    cells = [
        ["-" if row.get(key) is None else format(row[key], x) for key, x in columns.items()] for row in rows
    ]
    print_grid(header, cells, [place for place, spec in enumerate(columns.values()) if not spec], title)


def print_grid(
    header: Sequence[str], rows: Sequence[Sequence[str]], left: Collection[int], title: str | None = None
) -> None:
    """Prints cells of text. Those of the columns in `left` go to the left."""
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, padding=(0, 1, 0, 0), pad_edge=False)
    for place, heading in enumerate(header):
        table.add_column(printable(heading, keep=""), justify="left" if place in left else "right")
    for row in rows:
        table.add_row(*(printable(cell, keep="") for cell in row))
    if title:
        stdout.print(title, style="bold")
    # At its natural width, however narrow the terminal, so that no figure is ever cut.
    stdout.size = (10_000, 25)
    stdout.print(table, soft_wrap=False)


def checked(argument: str, flag: str) -> str:
    """Text from the command line, where it may have any bytes."""
    require(argument == argument.encode(errors="ignore").decode(), f"{flag} is not valid UTF-8")
    return argument
