"""Each mean and spread in the manual is the one that its row and its column name, in the studies' result files."""

import csv
import functools
import re
import runpy

import pytest
import yaml

import pe_jax as pe
from pe_jax.config import loading
from tests.processes import ROOT

FIGURE = re.compile("-?\\d+(?:\\.(\\d+))? \u00b1 [\\d.]*\\d")
TABLE = r"(?m)(?:^\|.*\n)+"
FIGURES = yaml.safe_load((ROOT / "tests/figures.yaml").read_text())
SOURCES = FIGURES["pages"]


@functools.cache
def results(name):
    """A file's rows, with each group taken apart into its encoding, its settings and its variant."""
    with (ROOT / f"studies/results/{name}.csv").open() as file:
        rows = list(csv.DictReader(file))
    for row in rows:
        group, _, row["variant"] = row.get("group", "").partition(" + ")
        row["encoding"], *settings = re.split(r", (?=\w+=)(?![^(]*\))", group)
        row["arm"] = group.partition(", from ")[0]
        row["first_word"], _, row["last_word"] = row["arm"].rpartition(" ")
        row |= {key: value for key, value in (each.split("=", 1) for each in settings) if key not in row}
    return rows


def stored(like, file, times=1, keys=("mean", "spread"), between=" \u00b1 ", **fields):
    """The one result that has these fields, with as many decimals as the figure `like`."""
    fields = {"variant": ""} | fields
    is_last = fields.get("layer") == "last" and fields.pop("layer")
    patterns = {key: re.escape(str(value)).replace(r"\?", ".") for key, value in fields.items()}
    found = [
        row for row in results(file) if all(re.fullmatch(x, row.get(key, "")) for key, x in patterns.items())
    ]
    found = [max(found, key=lambda row: int(row["layer"]))] if is_last else found
    assert len(found) == 1, (file, fields)
    decimals = len(like[1] or "")
    return between.join(f"{times * float(found[0][key]):.{decimals}f}" for key in keys)


def cells(line):
    return [cell.strip() for cell in line.split("|")[1:-1]]


def test_every_page_with_figures_has_their_sources():
    pages = ["README.md", *(str(path.relative_to(ROOT)) for path in ROOT.glob("docs/**/*.md"))]
    assert {page for page in pages if FIGURE.search((ROOT / page).read_text())} == set(SOURCES)


@pytest.mark.parametrize("page", SOURCES)
def test_every_figure_is_its_own_result(page):
    text = (ROOT / page).read_text()
    tables = [each.splitlines() for each in re.findall(TABLE, text) if FIGURE.search(each)]
    for (head, _, *lines), source in zip(tables, SOURCES[page]["tables"], strict=True):
        headings, columns = zip(*(item for each in source["columns"] for item in each.items()), strict=True)
        first = source.get("labels", 1)
        assert tuple(cells(head)[first : first + len(headings)]) == headings
        labels = [""] * first
        for row in map(cells, lines):
            labels = [own or above for own, above in zip(row, labels, strict=False)]
            for number, cell in enumerate(row[first:]):
                if figure := FIGURE.search(cell):
                    named = [
                        source["rows"][label] for label in labels if first == 1 or label in source["rows"]
                    ]
                    fields = source.get("all", {}) | columns[number]
                    fields |= {key: value for each in named for key, value in each.items()}
                    assert cell == stored(figure, **fields), (labels, headings[number])

    for figure, fields in zip(
        FIGURE.finditer(re.sub(TABLE, "", text)), SOURCES[page].get("prose", []), strict=True
    ):
        assert figure[0] == stored(figure, **fields)


@pytest.mark.parametrize("page", FIGURES["single"])
def test_every_figure_of_a_single_model_is_its_own_result(page):
    tables = (list(map(cells, each.splitlines())) for each in re.findall(TABLE, (ROOT / page).read_text()))
    tables = {head[0]: (head[1:], {row[0]: row[1:] for row in rows}) for head, _, *rows in tables}
    for name, source in FIGURES["single"][page].items():
        headings, rows = tables[name]
        for label, own in source["rows"].items():
            for heading, column, cell in zip(headings, source["columns"], rows[label], strict=True):
                if cell:
                    fields = {"keys": ["mean"]} | source["all"] | column[heading] | own
                    assert cell == stored(re.match(r"-?\d+(?:\.(\d+))?", cell), **fields), (label, heading)


def test_an_entrant_meets_the_league_table_of_the_manual():
    by_position = results("league")[0] | {"metric": "loss by position", "length": None}  # as a report has
    league = runpy.run_path(str(ROOT / "studies/league.py"))
    _, *lines = league["table"]([*league["stored_rows"](), by_position])
    page = (ROOT / "docs/results/league.md").read_text()
    table = next(each for each in re.findall(TABLE, page) if "Loss at 1x" in each)
    assert [line[1:] for line in lines] == [cells(line)[1:] for line in table.splitlines()[2:]]
    (best,) = loading.experiment("canon_hybrid", {}).runs
    assert loading.experiment("league", {"sweep.model.encoding": [lines[0][0]]}).runs[0].model == best.model


def test_an_entrant_gets_twenty_problems_at_the_longest_length():
    league = runpy.run_path(str(ROOT / "studies/league.py"))
    asked = [league["options"](row) for row in league["stored_rows"]() if row["group"] == league["RIVAL"]]
    assert {options["trials"] for options in asked if options["lengths"] == "8k"} == {"20"}


def test_an_entrant_is_not_given_the_scores_of_its_scalings():
    lines = [row for row in results("league") if row["encoding"] == "rope"]
    kept = runpy.run_path(str(ROOT / "studies/league.py"))["comparable"](lines, results("league"))
    assert kept == [line for line in lines if not line["variant"]] != lines


def test_an_entrant_is_not_trained_on_other_text_than_its_rivals(tmp_path):
    (tmp_path / "books").mkdir()
    for number, page in enumerate(sorted(ROOT.glob("docs/guides/*.md"))):
        (tmp_path / "books" / f"{number}.txt").write_bytes(page.read_bytes())
    with pytest.raises(pe.UserError, match="not the text that the stored rows were trained on"):
        runpy.run_path(str(ROOT / "studies/league.py"))["main"]("rope", str(tmp_path), str(tmp_path / "runs"))
    assert not (tmp_path / "runs").exists()


@pytest.mark.parametrize("name", ["encoders", "openings", "proportions", "sipe_rotary", "windows"])
def test_a_studys_arms_all_differ_and_have_three_seeds(name):
    file = ROOT / f"studies/{name}.yaml"
    runs = loading.load([str(file)]).runs
    different = {(run.task, run.data.tags, run.model, run.train, run.seed) for run in runs}
    assert len(runs) == len(different) == 3 * len(yaml.safe_load(file.read_text())["arms"])


def test_the_indexing_table_counts_the_seeds_that_solve_the_task():
    table = runpy.run_path(str(ROOT / "studies/indexing.py"))["table"]
    curves = {("PoPE", 0): [0.2, 0.91, 0.96], ("RoPE", 0): [0.2, 0.3], ("PoPE", 1): [0.9]}
    points = [
        {"arm": arm, "seed": seed, "step": 500 * n, "validation_accuracy": x, "test_accuracy": x - 0.01}
        for (arm, seed), curve in curves.items()
        for n, x in enumerate(curve, 1)
    ]
    assert list(map(cells, table(points).splitlines()[2:])) == [
        ["PoPE", "1 of 2", "1,000; no", "1,500; 500", "95; 89"],
        ["RoPE", "0 of 1", "no", "1,000", "29"],
    ]


@pytest.mark.parametrize("file", sorted(ROOT.glob("studies/results/indexing_*.csv")), ids=lambda x: x.stem)
def test_the_indexing_tables_of_the_manual_are_those_of_the_stored_curves(file):
    stored_points = csv.DictReader(file.read_text().splitlines())
    numbers = {"seed": int, "step": int, "validation_accuracy": float, "test_accuracy": float}
    points = [row | {key: kind(row[key]) for key, kind in numbers.items()} for row in stored_points]
    table = runpy.run_path(str(ROOT / "studies/indexing.py"))["table"](points)
    _, _, *lines = table.splitlines()
    page = (ROOT / "docs/results/pope.md").read_text()
    assert lines
    assert [line for line in lines if line not in page] == []
    if file.stem in ("indexing_headline", "indexing_rates"):  # the others are rows of a shared table
        assert table in page


def test_every_indexing_experiment_has_just_the_length_that_it_needs():
    for experiment in runpy.run_path(str(ROOT / "studies/indexing.py"))["EXPERIMENTS"].values():
        for settings in experiment.arms.values():
            (run,) = loading.experiment("indirect_indexing", settings).runs
            assert run.make_task().example_tokens() == run.train.length
