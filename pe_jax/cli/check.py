"""Checks encodings, and prints a table with a note for each failure."""

from typing import Any

import jax

from pe_jax.api import checks
from pe_jax.cli import commands, common
from pe_jax.console import stdout


def main(arguments: commands.Check) -> int:
    rows = checks.check(arguments.encoding, interpret=arguments.interpret)
    if arguments.json:
        common.print_json(rows)
    else:
        _show(
            rows,
            f"On {rows[0]['chip']}, with jax {jax.__version__}{', interpreting Pallas' * arguments.interpret}",
        )
    return int(any(row["result"] in ("FAILED", "IMPRECISE") for row in rows))


def _show(rows: list[dict[str, Any]], title: str) -> None:
    reasons = list(dict.fromkeys(row["reason"] for row in rows if "reason" in row))
    table: dict[str, dict[str, str]] = {}
    for row in rows:
        note = f" [{reasons.index(row['reason']) + 1}]" if "reason" in row else ""
        table.setdefault(row["encoding"], {"encoding": row["encoding"]})[row["check"]] = row["result"] + note
    common.print_table(
        list(table.values()), dict.fromkeys(["encoding", *(row["check"] for row in rows)], ""), title
    )
    for number, reason in enumerate(reasons, 1):
        stdout.print(f"[{number}] {reason}")
