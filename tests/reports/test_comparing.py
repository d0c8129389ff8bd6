"""Baselines, the best of a grid, and what a paper needs of tables and figures. The results are made up."""

import csv
import dataclasses
import math
import re
import shutil
import subprocess

import numpy as np
import pytest
from etils import epath
from scipy import stats

from pe_jax.errors import UserError
from pe_jax.evaluation import EVALUATIONS, named, plots
from pe_jax.evaluation.results import IN_TRAINING, Result
from pe_jax.reports import figures, files, formats, latex, layout, naming
from pe_jax.reports.groups import Member, Training
from pe_jax.reports.tables import Grid

SUMMARIES = {name: named(name).view.summary for name in EVALUATIONS}
RATE = "train.learning_rate"
ODD = [
    "$x^2$ & 5%",
    "_a_b #1 {c}",
    "RoPE \u03b8=1e4 \u00d72",
    "\u4f4d\u7f6e \u041f\u043e\u0437",
    "[x] a\\b ~ <|> -- !`",
]


def member(arm, seed, *losses, rate=0.1, targets="same", variant=None, parent=None, history=(), **settings):
    """It was trained at 128, and has a loss at that and at each doubling."""
    rows = [{"length": 128 << n, "loss": loss, "targets": targets} for n, loss in enumerate(losses)]
    settings = {"model.encoding": "rope", RATE: rate} | settings
    training = Training(settings, seed, "t", "d", 1, parent=parent, history=history, arm=arm, length=128)
    return Member(arm, [Result(arm, "length", IN_TRAINING, variant, 1, targets, rows)] * bool(rows), training)


def measured(own, evaluation, *rows, settings=IN_TRAINING):
    result = Result(own.name, evaluation, settings, None, 1, "same", list(rows))
    return dataclasses.replace(own, results=[*own.results, result])


def report(members, **choices):
    return layout.report(members, SUMMARIES, [], layout.Layout(**choices))


def section(made, name):
    (found,) = (each for each in made.sections if each.name == name)
    return found


def bold(grid):
    return sorted((grid.rows[y][0], grid.header[x]) for y, x in grid.bold)


def lines(made, metric="loss"):
    return [line for line in formats.records(made.tables) if line["metric"] == metric]


def test_a_difference_is_over_the_seeds_that_both_have():
    ours, theirs = {0: 4.11, 1: 4.02, 2: 4.07, 5: 9.0}, {2: 4.05, 7: 1.0, 0: 4.10, 1: 3.99}
    members = [member(arm, *each) for arm, own in {"A": ours, "B": theirs}.items() for each in own.items()]
    own, base = lines(made := report(members, baseline="B"))
    low, high = stats.ttest_rel(*([x[n] for n in range(3)] for x in (ours, theirs))).confidence_interval()
    assert (own["difference"], own["difference_margin"]) == pytest.approx(
        ((low + high) / 2, (high - low) / 2)
    )
    assert (own["baseline"], own["pairs"], own["seeds"], base["difference"]) == ("B", 3, 4, None)
    assert section(made, "length-loss-difference").grid.rows == [["A", "3", "+0.020 \u00b1 0.025"]]


@pytest.mark.parametrize("seeds", [2, 3, 5])
def test_with_no_true_difference_the_interval_covers_zero_95_times_in_100(seeds):
    """Each of 4,000 cells is an experiment, in which a seed's luck is seven times the rest of the noise."""
    rng, count = np.random.default_rng(seeds), 4000
    losses = 4 + rng.normal(0, 0.035, (seeds, count)) + rng.normal(0, 0.005, (2, seeds, count))
    members = [
        measured(
            member(arm, seed),
            "blimp",
            *({"paradigm": str(n), "accuracy": x} for n, x in enumerate(own[seed])),
        )
        for arm, own in zip("AB", losses.tolist(), strict=True)
        for seed in rng.permutation(seeds).tolist()
    ]
    found = report(members, baseline="A").tables[-1].estimates["B"].values()
    covered, margin = np.mean([(abs(x.mean) <= x.spread, x.spread) for x in found], axis=0)
    print(f"{seeds} seeds: {covered:.2%} covered, with a mean margin of {margin:.4f}")
    assert covered == pytest.approx(0.95, abs=3 * math.sqrt(0.95 * 0.05 / count))
    assert margin < 0.0071 * stats.t.ppf(0.975, seeds - 1) / math.sqrt(
        seeds
    )  # unpaired, it is seven times that


def test_unlike_targets_have_no_difference_and_no_best():
    members = [member("A", 0, 2), member("B", 0, 3), member("C", 0, 1, targets="other"), member("D", 1, 5)]
    made = report(members, baseline="A")
    assert [line["difference"] for line in lines(made)] == [None, 1, None, None]
    assert "C and D cannot be paired" in made.warnings[-1]
    assert bold(section(made, "length-loss").grid) == []
    assert bold(section(report(members, rows=["A", "B"]), "length-loss").grid) == [("A", "128")]
    with pytest.raises(UserError, match="no other row shares"):
        report(members, baseline="C")


def test_fine_tunes_of_one_seed_pair_by_their_parents_and_a_public_model_with_each():
    members = [member(arm, 0, n + gap, parent=str(n)) for arm, gap in [("A", 0), ("B", 1)] for n in (3, 7)]
    members.append(Member("public", member("", 0, 4).results))
    found = [(x["difference"], x["difference_margin"]) for x in lines(report(members, baseline="A"))]
    assert found[1:] == [(1, 0), (-1, pytest.approx(2 * stats.t.ppf(0.975, 1)))]


def grid_of_rates():
    """At 256 the order is reversed, and so it is in a later evaluation."""
    losses = {"A": {0.01: 3, 0.1: 2, 1.0: 4}, "B": {0.01: 5, 0.1: 4, 1.0: 3}}
    return [
        measured(
            member(arm, seed, x + seed, -x, rate=rate),
            "length",
            {"length": 128, "loss": -x},
            settings="--data t",
        )
        for arm, own in losses.items()
        for rate, x in own.items()
        for seed in (0, 1)
    ]


def test_the_best_rate_is_chosen_at_the_training_length_and_an_edge_is_named():
    made = report([*grid_of_rates(), member("A", 2, 100, 0)], best=[RATE], baseline="A")
    assert bold(section(made, "tuning-validation-loss").grid) == [("A", "0.1"), ("B", "1.0")]
    assert [(x["group"], x["mean"], x["seeds"]) for x in lines(made)[:4:2]] == [("A", 35, 3), ("B", 3.5, 2)]
    assert made.warnings == [f"The best {RATE} of B, 1.0, is at the edge of the grid. Try a higher one."]
    assert report(grid_of_rates(), best=[RATE], baseline="B", rows=["A"]).warnings == made.warnings
    assert section(made, "settings").grid.rows == [
        ["A", "rope, learning_rate=0.1"],
        ["B", "rope, learning_rate=1.0"],
    ]


def test_a_rate_at_which_a_seed_diverged_is_not_the_best():
    members = [member("A", 0, 1, rate=1), member("A", 1, rate=1, history=("unfinished at step 3",))]
    members += [member("A", seed, 2 - rate, rate=rate) for seed in (0, 1) for rate in (0.1, 0.5)]
    made = report([*members, member("B", 0, 1)], best=[RATE])
    assert section(made, "tuning-validation-loss").plotted.chosen["A"] == (0.5,)
    assert made.warnings == [f"B was trained with only one {RATE}, 0.1."]


@pytest.mark.parametrize(
    ("evaluation", "metric", "chosen"), [("classification", "matthews", 2), ("loss", "loss", 1)]
)
def test_only_the_validation_split_chooses(evaluation, metric, chosen):
    members = [
        measured(
            member("A", 0, rate=rate),
            evaluation,
            {"split": "test", "metric": metric, "score": -9 * rate},
            {"split": "validation", "metric": metric, "score": rate},
        )
        for rate in (1, 2)
    ]
    assert report(members, best=[RATE]).tables[0].chosen == {"A": (chosen,)}


@pytest.mark.parametrize(
    ("more", "choices", "message"),
    [
        ([], {"best": ["learning_rate"]}, f"did you mean '{RATE}'"),
        ([], {"best": ["model.encoding"]}, "nothing to choose from"),
        ([member("A", 5, 1, rate=7)], {"best": [RATE]}, "no seed was trained with every value"),
        ([member("A", 0, 1, rate=7, targets="x")], {"best": [RATE]}, "validated on different data"),
        ([member("A", 0, rate=7)], {"best": [RATE]}, "needs a figure on validation data"),
        ([], {"baseline": "A"}, "no baseline is named 'A'; choose from: 'A, learning_rate=0.01', "),
        ([], {"baseline": "A*"}, "matches 3 rows"),
        ([], {"tables": ["loss"]}, "no table is named 'loss'"),
        ([], {"rename": {"a": "b"}}, "unknown row or table to rename"),
        ([], {"best": [RATE], "rename": {"A": "B"}}, "two rows would be named B"),
    ],
)
def test_mistakes(more, choices, message):
    with pytest.raises(UserError, match=re.escape(message)):
        report(grid_of_rates() + more, **choices)


def test_rows_and_tables_are_picked_ordered_and_renamed():
    members = [member(arm, 0, n) for n, arm in enumerate("ABC")] + [member("A", 0, 5, variant="yarn")]
    rename = {"A": "RoPE", "length-loss": "Ours wins"}
    made = report(
        members, baseline="B", rows=["C", "RoPE*"], tables=["*-difference", "length-loss"], rename=rename
    )
    assert [(x.name, [row[::2] for row in x.grid.rows]) for x in made.sections] == [
        ("length-loss-difference", [["C", "+1.000"], ["RoPE", "-1.000"], ["RoPE + yarn", "+4.000"]]),
        ("length-loss", [["C", "2.000"], ["RoPE", "0.000"], ["RoPE + yarn", "5.000"]]),
    ]
    assert made.sections[1].grid.title == "Ours wins"


def test_the_best_is_bold_in_the_metrics_own_direction():
    members = [
        member("A", 0, 1, 2.0001, 7, None),
        member("B", 0, 2, 2.0002, 7, 9),
        member("C", 0, 3, 3, 7, 10),
    ]
    rows = [[{"paradigm": str(n), "accuracy": (n + k) % 3} for n in range(9)] for k in range(3)]
    made = report([measured(own, "blimp", *more) for own, more in zip(members, rows, strict=True)])
    assert bold(section(made, "length-loss").grid) == [("A", "128"), ("A", "256"), ("B", "1k"), ("B", "256")]
    assert bold(section(made, "blimp-accuracy").grid) == [(str(n), "CBA"[n % 3]) for n in range(9)]
    shown = [formats.Section(section(made, "length-loss").grid, "x")]
    assert "| **1.000** |" in formats.markdown(shown, [])
    assert "<td><b>1.000</b></td>" in formats.page(shown, [])


@pytest.mark.parametrize(
    ("evaluation", "key", "row", "best"),
    [("ruler", "score", {"task": "vt", "length": 8}, "B"), ("flip_flop", "error", {"test": "sparse"}, "A")],
)
def test_a_higher_score_and_a_lower_error_are_bold(evaluation, key, row, best):
    made = report([measured(member(arm, 0), evaluation, row | {key: n}) for n, arm in enumerate("AB")])
    (found,) = bold(section(made, f"{evaluation}-{key}").grid)
    assert best in found


def test_loss_by_position_is_of_the_longest_context_and_averaged_over_seeds():
    def rows(loss):
        bins = [{"start": 0, "stop": 4, "loss": loss}, {"start": 4, "stop": 256, "loss": 2 * loss}]
        short = {"length": 8, "loss": 0, "by_position": [{"start": 0, "stop": 4, "loss": 99}]}
        return short, {"length": 256, "loss": 0, "by_position": bins}, short | {"corpus": "web", "loss": loss}

    made = report([measured(member("A", seed), "length", *rows(seed)) for seed in (1, 3)])
    assert [(x["position"], x["mean"], x["seeds"]) for x in lines(made, "loss by position")] == [
        (4, 2, 2),
        (256, 4, 2),
    ]
    assert [(x["corpus"], x["mean"]) for x in lines(made, "loss by corpus")] == [("web", 2)]
    assert [x["mean"] for x in lines(made)] == [0, 0]
    (axes,) = figures.figure(section(made, "length-loss-by-position").plotted, ["A"]).axes
    assert [line.get_xydata().tolist() for line in axes.lines] == [[[4, 2], [256, 4]], [[128, 0], [128, 1]]]


def test_a_long_name_keeps_only_what_tells_it_apart():
    tuned = {
        "init_from": "base",
        "train.length": 512,
        "train.warmup_steps": 2,
        "train.batch_size": 4,
        "rate": 0.5,
    }
    base = dict.fromkeys(tuned, 1) | {"init_from": None}
    made = report([member("", 0, 1, **own) for own in (base, tuned, tuned | {"train.length": 1024})])
    assert made.rows == ["rope", "rope, from base, length=512", "rope, from base, length=1024"]
    assert "warmup_steps=2" in section(made, "settings").grid.rows[1][1]
    assert report([member("", 0, 1), member("rope", 0, 2, rate=5)]).rows == ["rope", "rope (2)"]


def test_short_paths_stay_distinct():
    paths = [
        "/a/b/c",
        "/b/c",
        "/a/b/c d/e",
        "/a/x/c",
        "gs://bucket/c",
        "/c",
        "/a/b",
        "/home/me/my pe.py:Mine",
    ]
    found = list(map(naming.shortener(paths), paths))
    assert found == ["a/b/c", "b/c", "e", "x/c", "bucket/c", "c", "b", "my pe.py:Mine"]


def crowd():
    names = [*ODD, "a long name, " * 15, "W" * 90, *(f"arm {n}" for n in range(17))]
    return [
        member(x, seed, 3 + n / 9 + seed / 7, 4 - n / 50, 5) for n, x in enumerate(names) for seed in (0, 1)
    ]


@pytest.mark.filterwarnings("ignore:Glyph")
@pytest.mark.parametrize("rows", [[], ["arm 1"]])
def test_the_legend_is_whole_and_off_the_data(rows):
    made = report(crowd(), rows=rows)
    figure = figures.figure(section(made, "length-loss").plotted, made.rows)
    figure.draw_without_rendering()
    ((axes,), (legend,)) = figure.axes, figure.legends
    box = legend.get_window_extent()
    assert figure.bbox.contains(*box.min) and figure.bbox.contains(*box.max)
    assert not box.overlaps(axes.get_tightbbox())
    assert axes.bbox.height > 2 * figure.dpi
    assert [text.get_text() for text in legend.get_texts()][len(made.rows) :] == ["training length"]
    pdf = plots.render(figure, "pdf")
    assert b"/FontFile2" in pdf and b"/Type3" not in pdf


def compiled(folder, body, packages="booktabs,graphicx"):
    """The log of pdfLaTeX, which has run twice over the text if that has a reference."""
    found = (
        shutil.which("pdflatex") and subprocess.run(["kpsewhich", "booktabs.sty"], capture_output=True).stdout
    )
    if not found:
        pytest.skip("this needs pdflatex with booktabs, as in Debian's texlive-latex-recommended")
    start = rf"\documentclass{{article}}\usepackage{{{packages}}}\begin{{document}}" * (
        r"\documentclass" not in body
    )
    (folder / "paper.tex").write_text(start + body + r"\end{document}" * bool(start))
    for _ in range(1 + (r"\ref" in body)):
        command = ["pdflatex", "-interaction=nonstopmode", "-halt-on-error", "-no-shell-escape", "paper.tex"]
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True, errors="replace")
        assert done.returncode == 0, done.stdout[-2000:]
    log = (folder / "paper.log").read_text("latin-1")
    assert not re.search(r"undefined|multiply|Missing character", log)
    return log


def test_the_tables_compile_whatever_the_names(tmp_path, monkeypatch):
    monkeypatch.setattr(figures, "figure", lambda table, groups: None)
    monkeypatch.setattr(plots, "render", lambda *figure: b"")
    members = [
        measured(x, "lambada", {"accuracy": 0.5}, settings="--data a_b%.txt --limit 9") for x in crowd()
    ]
    files.write(report(members, baseline=ODD[0]), epath.Path(tmp_path))
    log = compiled(
        tmp_path, r"\input{report} See \ref{tab:length-loss} and \ref{tab:lambada-accuracy-difference}."
    )
    assert r"Overfull \hbox" not in log
    compiled(tmp_path, r"\input{length-loss}", "booktabs")
    text = (tmp_path / "lambada-accuracy.tex").read_text()
    assert r"\caption{LAMBADA: accuracy (data a\_b\%.txt; limit 9). The mean over seeds" in text
    assert r"& \textbf{3.071 $\pm$ 0.101} &" in (tmp_path / "length-loss.tex").read_text()
    with (tmp_path / "report.csv").open() as file:
        assert {line["group"] for line in csv.DictReader(file)} > set(ODD)


def test_every_character_compiles_and_so_do_many_tables(tmp_path):
    characters = "".join(map(chr, [*range(0x500), *range(0x2000, 0x2300), 0x1F600]))
    parts = [characters[start : start + 32] for start in range(0, len(characters), 32)]
    sections = [formats.Section(Grid(x, [x, "b"], [[x, "-1"]] * 20, 1), f"t{n}") for n, x in enumerate(parts)]
    compiled(tmp_path, latex.tables(sections, parts))
