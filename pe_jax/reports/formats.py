"""A report as Markdown, CSV and HTML. In each, a name from the user is only ever text."""

import base64
import csv
import html
import io
import re
from collections.abc import Callable, Sequence
from typing import NamedTuple

from pe_jax.reports.tables import Estimate, Grid, Table
from pe_jax.rows import Row, Rows

# The fixed columns of the CSV.
_BEFORE, _AFTER = ("evaluation", "settings", "metric", "group"), Estimate._fields
_PAIRED = "baseline", "difference", "difference_margin", "pairs"

_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; max-width: 62rem; margin: 2rem auto; padding: 0 1rem }
h2 { font-size: 1.1rem; margin-top: 2.5rem; overflow-wrap: anywhere }
table { border-collapse: collapse; display: block; overflow-x: auto; font-variant-numeric: tabular-nums }
th, td { padding: 0.2rem 0.7rem; text-align: right; white-space: nowrap; border-bottom: 1px solid #ddd }
.label { text-align: left; white-space: normal; min-width: 6rem }
code { color: #777 }
.warning { background: #fff4d6; padding: 0.5rem 0.8rem }
img { max-width: 100%; margin-top: 1rem }
"""


class Section(NamedTuple):
    grid: Grid
    name: str  # of its files, without their suffix
    png: bytes | None = None


def markdown(sections: Sequence[Section], warnings: Sequence[str]) -> str:
    def escape(text: str) -> str:
        return re.sub(
            r"([\\`*\[\]|#$~!@]|:(?=\S)|(?<![^\W_])_|_(?![^\W_]))",
            r"\\\1",
            html.escape(one_line(text), False),
        )

    blocks = ["# Report", *(f"> **Warning:** {escape(warning)}" for warning in warnings)]
    for grid, name, png in sections:
        header, *rows = (f"| {' | '.join(row)} |" for row in marked(grid, escape, "**{}**"))
        rule = "|" + ":--|" * grid.labels + "--:|" * (len(grid.header) - grid.labels)
        blocks += [f"## {escape(grid.title)}", escape(grid.note), "\n".join([header, rule, *rows])]
        blocks += [f"![{name}]({name}.png)"] * (png is not None)
    return "\n\n".join(filter(None, blocks)) + "\n"


def page(sections: Sequence[Section], warnings: Sequence[str]) -> str:
    """One file of HTML, which holds its figures and loads nothing."""

    def row(tag: str, cells: Sequence[str], labels: int) -> str:
        opening = [f'<{tag} class="label">'] * labels + [f"<{tag}>"] * (len(cells) - labels)
        parts = (f"{start}{cell}</{tag}>" for start, cell in zip(opening, cells, strict=True))
        return f"<tr>{''.join(parts)}</tr>"

    lines = [
        *("<!doctype html>", '<html lang="en">', '<meta charset="utf-8">', "<title>Report</title>"),
        '<meta name="viewport" content="width=device-width">',
        *(f"<style>{_STYLE}</style>", "<h1>Report</h1>"),
        *(f'<p class="warning">{html.escape(warning)}</p>' for warning in warnings),
    ]
    for grid, name, png in sections:
        header, *rows = marked(grid, html.escape, "<b>{}</b>")
        lines += [f'<h2 id="{name}">{html.escape(grid.title)}</h2>']
        lines += [
            f"<p>{html.escape(grid.note)} <code>{name}</code></p>",
            "<table>",
            row("th", header, grid.labels),
        ]
        lines += [*(row("td", cells, grid.labels) for cells in rows), "</table>"]
        if png is not None:
            lines.append(f'<img alt="{name}" src="data:image/png;base64,{base64.b64encode(png).decode()}">')
    return "\n".join([*lines, "</html>\n"])


def marked(grid: Grid, escape: Callable[[str], str], bold: str) -> list[list[str]]:
    """The header and the rows, escaped, with the best in the template `bold`."""
    return [
        [(bold if (y, x) in grid.bold else "{}").format(escape(cell)) for x, cell in enumerate(row)]
        for y, row in enumerate([grid.header, *grid.rows], -1)
    ]


def records(tables: Sequence[Table]) -> Rows:
    """One for each estimate, with any difference from the baseline. A key that a table does not have is None."""
    keys = list(dict.fromkeys(key for table in tables for key in table.by))
    names = [f"by_{key}" if key in _BEFORE + _AFTER + _PAIRED else key for key in keys]
    lines: dict[tuple, Row] = {}
    for table in sorted(tables, key=lambda table: table.baseline is not None):
        for group, estimates in table.estimates.items():
            heading = table.evaluation, table.settings, table.metric, group
            for cell in (cell for cell in table.cells if cell in estimates):
                coordinates = dict(zip(table.by, cell, strict=True))
                labels = zip([*_BEFORE, *names], [*heading, *map(coordinates.get, keys)], strict=True)
                line = lines.setdefault((heading, cell), dict(labels))
                if table.baseline:
                    line.update(zip(_PAIRED, (table.baseline, *estimates[cell]), strict=True))
                else:
                    line.update(estimates[cell]._asdict())
    paired = _PAIRED * any(table.baseline for table in tables)
    return [line | {key: line.get(key) for key in paired} for line in lines.values()]


def spreadsheet(tables: Sequence[Table]) -> str:
    """CSV with one line for each estimate, at full precision."""

    def inert(value: object) -> object:  # a spreadsheet would run such text as a formula
        return f"'{value}" if isinstance(value, str) and re.match(r"\s*[=+@-]|[\t\r]", value) else value

    writer, lines = csv.writer(content := io.StringIO()), records(tables)
    writer.writerow(lines[0] if lines else _BEFORE + _AFTER)
    writer.writerows(map(inert, line.values()) for line in lines)
    return content.getvalue()


def one_line(text: str) -> str:
    return re.sub(r"[\s\x00-\x1f\x7f]", " ", text)
