"""Prints how far each run has come. It does not import JAX."""

from pe_jax import waiting
from pe_jax.cli import commands, common
from pe_jax.rows import Row
from pe_jax.runs import progress

_COLUMNS = {"run": "", "state": "", "step": ">", "loss": ".3f", "tokens/s": ",.0f", "time_left": ">"}


def main(arguments: commands.Status) -> None:
    rows = progress.status(arguments.folders)
    if arguments.json:
        common.print_json(rows)
    else:
        common.print_table([_for_the_table(row) for row in rows], _COLUMNS)


def _for_the_table(row: Row) -> Row:
    return row | {
        "step": None if row["step"] is None else f"{row['step']:,}/{row['steps']:,}",
        "tokens/s": row["tokens_per_second"],
        "time_left": waiting.clock(row["seconds_left"]) if row["seconds_left"] else None,
    }
