import collections
import csv
import dataclasses
import html.parser
import io
import itertools
import math
import random

import pytest

from pe_jax.evaluation import plots
from pe_jax.evaluation.results import Result
from pe_jax.reports import figures, formats, groups, latex
from pe_jax.reports.groups import Member, Training
from pe_jax.reports.tables import Estimate, Table
from pe_jax.rows import Metric, Summary

SUMMARIES = {"length": Summary(("length",), (Metric("loss"), Metric("loss", "worst", max)))}
HOSTILE = '=1+1 | <script>a()</script> [x](y) \\input{z} $^$ 5% a&b #_ "\u4e2d"\n*b*'


def member(
    encoding, seed, *losses, settings="", scaling=None, length=128, tokenizer="t", data="d", tokens=9, **keys
):
    training = Training(
        {"model.encoding": encoding, "model.width": 8} | keys, seed, tokenizer, data, 1, tokens, []
    )
    rows = [{"length": length, "loss": loss} for loss in losses]
    return Member(
        f"run{seed}", [Result(f"run{seed}", "length", settings, scaling, 1, "same", rows)], training
    )


def test_seeds_are_grouped_with_their_mean_and_sample_deviation():
    grouped = groups.group(
        [
            member("rope", 0, 1, 3),
            member("pope", 0, 5),
            member("rope", 1, 4),
            member("pope", 1, 6, scaling="yarn"),
        ]
    )
    mean, worst = groups.tables(grouped, SUMMARIES)
    assert mean.grid().rows == [
        ["rope", "2", "3.000 \u00b1 1.414"],
        ["pope", "1", "5.000"],
        ["pope + yarn", "1", "6.000"],
    ]
    assert worst.estimates["rope"][128,].mean == 3.5
    assert not list(groups.warnings(grouped))


def test_groups_are_named_by_what_differs_and_unlike_measurements_stay_apart():
    members = [
        member("rope", 0, 1),
        member("rope", 0, 2, **{"model.width": 16}),
        member("rope", 1, 9, settings="--data x"),
    ]
    grouped = groups.group(members)
    assert list(grouped) == ["rope, width=8", "rope, width=16"]
    assert [table.estimates["rope, width=8"][128,].mean for table in groups.tables(grouped, SUMMARIES)] == [
        1,
        1,
        9,
        9,
    ]


def test_a_seed_that_is_given_twice_counts_once():
    table, _ = groups.tables(groups.group([member("rope", n, n) for n in (0, 2, 2)]), SUMMARIES)
    assert table.estimates["rope"][128,] == pytest.approx((1, math.sqrt(2), 2))


@pytest.mark.parametrize("seed", range(20))
def test_only_alike_results_are_averaged_and_none_is_lost(seed):
    """Each kind of result has a loss of its own, so that a mean over two kinds would have a spread."""
    rng = random.Random(seed)
    kinds = list(itertools.product(["", "--data x"], [None, "yarn"], [1, 2], [None, "a", "b"]))
    members, drawn = [], rng.choices(rng.sample(range(len(kinds)), 6), k=12)
    for number, kind in enumerate(drawn):
        result = Result("run", "length", *kinds[kind], [{"length": 8, "loss": kind}])
        members.append(dataclasses.replace(member("rope", number), results=[result]))
    tables = groups.tables(groups.group(members), SUMMARIES)
    found = [own[8,] for table in tables if table.metric == "loss" for own in table.estimates.values()]
    assert not any(each.spread for each in found)
    assert {each.mean: each.seeds for each in found} == collections.Counter(drawn)


def test_a_seed_that_diverged_is_not_hidden():
    table, _ = groups.tables(groups.group([member("rope", 0, 1), member("rope", 1, None)]), SUMMARIES)
    assert math.isnan(table.estimates["rope"][128,].mean)


def test_a_wide_table_turns_on_its_side():
    members = [member("rope", n, n, length=2**n) for n in reversed(range(9))]
    grid = groups.tables(groups.group(members), SUMMARIES)[0].grid()
    assert (grid.header, grid.rows[3], grid.rows[-1]) == (["length", "rope"], ["8", "3.000"], ["seeds", "1"])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"tokenizer": "u"}, "differ in tokenizer"),
        ({"data": "e"}, "differ in data"),
        ({"tokens": 8}, "differ in budget"),
        ({"seed": 0}, "the same settings and seed"),
    ],
)
def test_an_unfair_comparison_gets_a_warning(change, message):
    (warning,) = groups.warnings(groups.group([member("rope", 0), member("rope", **{"seed": 1} | change)]))
    assert message in warning


@pytest.fixture(scope="module")
def hostile():
    table, _ = groups.tables(groups.group([member(HOSTILE, 0, 1.5, settings=HOSTILE)]), SUMMARIES)
    png = plots.render(figures.figure(table, [HOSTILE]), "png")
    return table, [formats.Section(table.grid(), "figure", png)]


def test_a_name_stays_text_in_html(hostile):
    tags, texts, parser = [], [], html.parser.HTMLParser()
    parser.handle_starttag, parser.handle_data = (
        lambda tag, attributes: tags.append((tag, dict(attributes))),
        texts.append,
    )
    parser.feed(formats.page(hostile[1], [HOSTILE]))
    assert texts.count(HOSTILE) == 2
    assert not {"script", "link", "a"} & {tag for tag, _ in tags}
    assert [attributes["src"][:22] for _, attributes in tags if "src" in attributes] == [
        "data:image/png;base64,"
    ]


def test_a_name_stays_text_in_markdown(hostile):
    from markdown_it import MarkdownIt

    blocks = MarkdownIt().enable("table").parse(formats.markdown(hostile[1], []))
    inline = [[(part.type, part.content) for part in block.children] for block in blocks if block.children]
    assert [("text", HOSTILE.replace("\n", " "))] in inline
    assert [block.type for block in blocks].count("td_open") == 3


def test_no_two_columns_of_the_csv_share_a_name():
    table = Table("translation", "", "score", ("metric",), {"rope": {("BLEU",): Estimate.of([25.0])}})
    (record,) = csv.DictReader(io.StringIO(formats.spreadsheet([table])))
    assert (record["metric"], record["by_metric"], record["mean"]) == ("score", "BLEU", "25.0")


def test_a_name_stays_text_in_latex_and_csv(hostile):
    (row,) = (line for line in latex.tables(hostile[1], ["a\nb"]).splitlines() if line.startswith("="))
    assert row == (
        r"=1+1 \textbar{} \textless{}script\textgreater{}a()\textless{}/script\textgreater{} {[}x{]}(y) "
        r"\textbackslash{}input\{z\} $\mathdollar$\textasciicircum{}$\mathdollar$ 5\% a\&b \#\_ "
        r'"{\ifdefined\Umathchar{'
        "\u4e2d"
        r'}\else[U+4E2D]\fi}"'
        r" {*}b{*} & 1 & 1.500 \\"
    )
    (record,) = csv.DictReader(io.StringIO(formats.spreadsheet([hostile[0]])))
    assert (record["group"], record["length"], record["mean"], record["spread"]) == (
        f"'{HOSTILE}",
        "128",
        "1.5",
        "",
    )
