"""What a report shows: which rows and tables, in what order, and under what names."""

import dataclasses
import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from pe_jax.errors import UserError, require, require_choice
from pe_jax.evaluation import labels
from pe_jax.reports import curves, groups, paired, tuning
from pe_jax.reports.groups import Groups, Member
from pe_jax.reports.tables import Grid, Table
from pe_jax.rows import Summary


@dataclasses.dataclass(frozen=True)
class Layout:
    """The user's choices, as `pe.report` describes them."""

    baseline: str | None = None
    best: Sequence[str] = ()
    rows: Sequence[str] = ()
    tables: Sequence[str] = ()
    rename: Mapping[str, str] = dataclasses.field(default_factory=dict)


class Shown(NamedTuple):
    name: str  # of its files, and in its label
    grid: Grid
    plotted: Table | None


class Report(NamedTuple):
    tables: list[Table]  # those of the CSV
    sections: list[Shown]
    rows: list[str]  # in the order that fixes their colours
    warnings: list[str]


def report(
    members: Sequence[Member], summaries: Mapping[str, Summary], notes: Sequence[str], layout: Layout
) -> Report:
    grouped = groups.group(tuning.best(members, layout.best, summaries) if layout.best else members)
    unnamed = [
        *tuning.tables(grouped),
        *groups.tables(grouped, summaries),
        *curves.tables(grouped, summaries),
    ]
    stems = (re.sub(r"\W+", "-", f"{table.evaluation} {table.metric}").strip("-") for table in unnamed)
    tables = dict(zip(labels.numbered(stems, "{}-{}"), unnamed, strict=True))
    row_names = _row_names(grouped, unnamed, layout.rename)
    rows = {old: row_names[old] for old in _matching("row", layout.rows, row_names)}
    baselines = [] if layout.baseline is None else _matching("baseline", [layout.baseline], row_names)
    require(len(baselines) < 2, f"--baseline {layout.baseline} matches {len(baselines)} rows: name one")
    owners = dict.fromkeys(_owner(old, grouped) or old for old in [*rows, *baselines])
    kept = {row_names[name]: grouped[name] for name in owners if name in grouped}
    warnings = [*notes, *groups.warnings(kept), *tuning.warnings(kept)]

    for baseline in baselines:
        tables = _with_differences(tables, baseline, row_names[baseline])
    tables = {name: table.with_rows(rows) for name, table in tables.items()}
    tables = {name: table for name, table in tables.items() if table.estimates}
    for baseline in baselines:
        paired_rows = [row for table in tables.values() if table.baseline for row in table.estimates]
        require(paired_rows, f"no other row shares a table, its targets and a seed with {layout.baseline}")
        compared = {_owner(row, kept) for row in (*paired_rows, row_names[baseline])}
        if alone := [name for name in kept if name not in compared]:
            warnings.append(f"{' and '.join(alone)} cannot be paired with the baseline, by seed and targets.")

    shown = {name: _shown(name, table) for name, table in tables.items()}
    overview = Shown("training-loss", groups.overview(kept), groups.curves(kept))
    settings = Shown("settings", groups.differing(kept), None)
    shown = {section.name: section for section in (overview, settings) if section.grid.rows} | shown
    for old in layout.rename:
        require_choice("row or table to rename", old, [*row_names, *shown])
    picked = [shown[name] for name in _matching("table", layout.tables, {name: name for name in shown})]
    sections = [
        x._replace(grid=x.grid._replace(title=layout.rename.get(x.name, x.grid.title))) for x in picked
    ]
    exported = [tables[section.name] for section in picked if section.name in tables]
    return Report(exported, sections, list(rows.values()), warnings)


def _shown(name: str, table: Table) -> Shown:
    if table.is_along_tokens:
        return Shown(name, *curves.abridged(table))
    return Shown(name, table.grid(), table)


def _with_differences(tables: Mapping[str, Table], baseline: str, title: str) -> dict[str, Table]:
    """After each table, that of its differences."""
    interleaved = {}
    for name, table in tables.items():
        interleaved[name] = table
        interleaved[f"{name}-difference"] = dataclasses.replace(
            paired.differences(table, baseline), baseline=title
        )
    return interleaved


def _row_names(grouped: Groups, tables: Sequence[Table], rename: Mapping[str, str]) -> dict[str, str]:
    """Each row's new name, by its old one. A variant follows its group, and takes that group's new name."""
    order = {name: place for place, name in enumerate(grouped)}
    rows = dict.fromkeys([*grouped, *(row for table in tables for row in table.estimates)])
    names: dict[str, str] = {}
    for row in sorted(rows, key=lambda row: order.get(_owner(row, grouped) or row, len(order))):
        old = _owner(row, rename)
        new = row if old is None else rename[old] + row.removeprefix(old)
        require(new.strip(), f"the new name of {row} is blank")
        require(new not in names.values(), f"two rows would be named {new}")
        names[row] = new
    return names


def _owner(row: str, names: Mapping[str, object]) -> str | None:
    """The name that is this row's, or that it is a variant or a part of."""
    return max((x for x in names if row == x or row.startswith((f"{x} + ", f"{x} ("))), key=len, default=None)


def _matching(what: str, patterns: Sequence[str], names: Mapping[str, str]) -> list[str]:
    """The old names that the patterns give, by those or by the new ones, in the patterns' order. `*` is any text."""
    matched: list[str] = []
    for pattern in patterns:
        wild = re.compile(".*".join(map(re.escape, re.split(r"\*+", pattern))), re.DOTALL)
        exact = [old for old, new in names.items() if pattern == new] or [pattern] * (pattern in names)
        matches = exact or [old for old, new in names.items() if wild.fullmatch(old) or wild.fullmatch(new)]
        if not matches:
            listed = ", ".join(map(repr, names.values()))
            raise UserError(f"no {what} is named {pattern!r}; choose from: {listed:.1000}")
        matched += matches
    return list(dict.fromkeys(matched if patterns else names))
