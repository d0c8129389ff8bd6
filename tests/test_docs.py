"""The manual's code runs, its links lead somewhere, and it describes every config key."""

import csv
import random
import re
import runpy
import shlex

import pytest

import pe_jax as pe
from pe_jax import values
from pe_jax.cli import main
from pe_jax.config.sections import Config
from pe_jax.tasks import TASKS
from tests.processes import ROOT
from tests.public import PAGES
from tests.reports.test_comparing import compiled


def code(name):
    return "\n".join(re.findall(r"```python\n(.*?)```", (ROOT / name).read_text(), re.DOTALL))


@pytest.mark.parametrize(
    "name",
    [
        "README.md",
        "docs/guides/long-context.md",
        "docs/guides/attention.md",
        "docs/guides/axes.md",
        "docs/reference/encodings.md",
    ],
)
def test_the_examples_run(name):
    scope = {}
    exec(code(name), scope)
    assert scope["out"].shape == scope["v"].shape


@pytest.mark.slow
def test_the_examples_of_flax_run():
    exec(code("docs/guides/flax.md"), scope := {})
    assert abs(scope["last"] - scope["whole"][:, 11:]).max() < 1e-5


def test_the_examples_of_syntax_and_of_a_trained_model_run():
    stored = str(ROOT / "tests/stored/format-1/run")
    scope = {}
    exec(
        (code("docs/guides/sipe.md") + code("docs/guides/python.md")).replace(
            "runs/quickstart/encoding=pope", stored
        ),
        scope,
    )
    assert scope["codes"] == [2, 6, 4, 10]
    assert scope["logits"].shape[:2] == scope["tokens"].shape
    assert len(scope["texts"]) == 2


@pytest.mark.parametrize(
    "path",
    sorted(set(ROOT.glob("examples/*.py")) - {ROOT / "examples/compare.py"}),
    ids=lambda path: path.name,
)
def test_each_example_learns(path, capsys):
    runpy.run_path(str(path))
    first, last = map(float, re.findall(r"loss (\S+)", capsys.readouterr().out))
    assert last < first / 2


@pytest.mark.slow
def test_the_tutorial_and_the_readmes_comparison_run(tiny, tmp_path, monkeypatch):
    """As they are written, but with a preset that takes a moment, and lengths to suit it."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "my_pe.py").write_text(code("docs/tutorial.md"))
    (tmp_path / "small.yaml").write_text("\n".join(each.replace("=", ": ") for each in tiny))

    def small(text):
        return (
            text.replace("quickstart", "small.yaml").replace("128,512,2k", "16,32").replace("128, 1024", "16")
        )

    commands = re.findall(r"(?m)^pe-jax (.*)", small((ROOT / "docs/tutorial.md").read_text()))
    assert [main(shlex.split(command)) for command in commands] == [0] * 6
    assert "Forgetful" in (tmp_path / "paper/report.html").read_text()
    (comparison,) = re.findall(r"```py\n(.*?)```", small((ROOT / "README.md").read_text()), re.DOTALL)
    exec(comparison, scope := {"pe": pe})
    assert (len(scope["rows"]), (tmp_path / "length.png").exists()) == (2, True)


@pytest.mark.slow
def test_the_guide_goes_from_two_corpora_to_a_compiled_paper(tmp_path, monkeypatch):
    """As it is written, but with a model, a budget and lengths that take a moment."""
    page = (ROOT / "docs/guides/comparing.md").read_text().replace("\\\n", " ")
    smaller = {
        "0.4M": "768",
        "length: 128": "length: 16",
        "{300: 256}": "{4: 32}",
        "[256], tokens: 16k": "[32], tokens: 64",
    }
    smaller |= {"width: 64": "width: 16", "(64)": "(8)", "256,512,1k,2k --tokens 4k": "32,64 --tokens 64"}
    smaller |= {
        "3e-3, 1e-2, 3e-2": "1e-5, 1e-2",
        "0,1,2": "0,1",
        "  weights:": "  tokenizer: bytes\n  weights:",
    }
    for old, new in smaller.items():
        assert old in page
        page = page.replace(old, new)
    monkeypatch.chdir(tmp_path)
    rng = random.Random(0)
    for corpus, letters in {"web": "abcdefg ", "books": "tuvwxyz "}.items():
        (tmp_path / corpus).mkdir()
        for number in range(12):
            (tmp_path / f"{corpus}/{number}.txt").write_text("".join(rng.choices(letters, k=200)))
    (config,), (paper,) = (re.findall(rf"```{kind}\n(.*?)```", page, re.DOTALL) for kind in ("yaml", "latex"))
    (tmp_path / "compare.yaml").write_text(config)
    commands = re.findall(r"(?m)^pe-jax (.*)", page)
    assert [main(shlex.split(command)) for command in commands] == [0] * 5
    assert len(list(tmp_path.glob("runs/compare/*/run.json"))) == 3 * 2 + 3

    with (tmp_path / "paper/report.csv").open() as file:
        lines = list(csv.DictReader(file))
    assert {line["corpus"] for line in lines} == {"", "web", "books"}
    found = {x["group"]: x for x in lines if (x["metric"], x["length"]) == ("loss", "64")}
    rope, _, hybrid = (found[name] for name in ("RoPE", "PoPE", "Windowed PoPE & NoPE"))
    assert float(hybrid["difference"]) == pytest.approx(float(hybrid["mean"]) - float(rope["mean"]))
    assert (hybrid["pairs"], float(hybrid["difference_margin"]) > 0) == ("2", True)
    for path in (tmp_path / "paper").iterdir():
        assert tmp_path.name.encode() not in path.read_bytes()
    assert "length-loss-by-position-2.pdf" in compiled(tmp_path / "paper", paper).replace("\n", "")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        linked = page.parent / (target or page.name)
        assert linked.exists(), target
        headings = re.findall(r"(?m)^#+ (.*)", linked.read_text()) if anchor else [""]
        assert anchor in [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings], anchor


@pytest.mark.parametrize("name", ["reference/config.md", "reference/presets.md"])
def test_the_generated_pages_are_current(name):
    make_page = runpy.run_path(str(ROOT / "docs/generate.py"))["PAGES"][name]
    assert (ROOT / "docs" / name).read_text() == make_page(), "run `python docs/generate.py`"


def test_every_key_has_a_row():
    page = (ROOT / "docs/reference/config.md").read_text()
    task_keys = {key for task in TASKS.values() for key in values.keys(task.Config, "task.")}
    assert set(re.findall(r"(?m)^\| `([\w.]+)` \|", page)) == set(values.keys(Config)) | task_keys
