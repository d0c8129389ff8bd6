"""Writes a report, and prints its tables."""

from pe_jax import storage
from pe_jax.api import reports
from pe_jax.cli import commands, common
from pe_jax.reports.layout import Layout


def main(arguments: commands.Report) -> None:
    chosen = Layout(
        arguments.baseline, arguments.best, arguments.row, arguments.table, dict(arguments.rename)
    )
    for name, grid, _ in reports.write(arguments.runs, storage.path(arguments.out), chosen).sections:
        common.print_grid(grid.header, grid.rows, range(grid.labels), f"{grid.title} [{name}]")
        print()
