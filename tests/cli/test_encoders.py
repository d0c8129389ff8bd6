"""A three-stream encoder, from masked modelling to fine-tuning, analyses and a report."""

import csv
import json

import numpy as np
import pytest

from pe_jax.cli import main
from pe_jax.evaluation import plots
from pe_jax.models import weights
from pe_jax.runs import sources
from tests.data import test_benchmarks as samples

pytestmark = pytest.mark.system


@pytest.fixture(scope="module")
def run(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("encoder")
    settings = "model.encoding=streams(width=4, length=40)", "model.attention=reference", "train.steps=2"
    assert main(["train", *tiny, "task=masked", "model.causal=false", *settings, f"run_dir={folder}"]) == 0
    return folder


def test_each_evaluation_gives_a_table_a_plot_and_a_report(run, tmp_path, capsys, monkeypatch):
    labelled = [{"text": f"salt {n}", "label": n % 2} for n in range(40)] + [
        {"text": "salt" * 20, "label": 0}
    ]
    options = {
        name: ["--sequences=4", "--length=32"] for name in ("spectrum", "roles", "structure", "probes")
    }
    options["linguistics"] = ["--sets", samples.write(tmp_path / "odd.jsonl", *labelled), "--untrained"]
    options["blimp"] = ["--data", samples.write(tmp_path / "pairs.jsonl", samples.PAIR)]
    for name, own in options.items():
        assert main(["eval", name, str(run), *own]) == 0
        assert str(run) in capsys.readouterr().out
        assert (run / f"{name}.png").read_bytes().startswith(b"\x89PNG")
    monkeypatch.setattr(plots, "render", lambda *figure: b"")
    assert main(["report", str(run), f"--out={tmp_path}"]) == 0
    with (tmp_path / "report.csv").open() as file:
        assert {row["evaluation"] for row in csv.DictReader(file)} == {"length", *options}


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("eval subspaces", "keeps position apart"),
        ("eval readout", "one residual stream"),
        ("eval classification", "is a language model, and this needs a classifier"),
        ("eval perplexity", "is an encoder"),
        ("eval length --scaling=swan", "cannot be joined"),
        ("generate", "only a causal model"),
    ],
)
def test_what_cannot_apply_is_refused(run, capsys, command, message):
    assert main([*command.split(), str(run)]) == 2
    assert message in capsys.readouterr().err


def test_fine_tuning_starts_from_the_encoder_and_learns(run, tmp_path, capsys):
    for name, numbers in {"train.tsv": range(0, 40, 2), "dev.tsv": range(1, 40, 2)}.items():
        words = [("salt ", 0), ("wind ", 1), ("wind-", 1)]
        rows = [f"{word}{n}\t{label}" for n in numbers for word, label in words]
        (tmp_path / name).write_text("\n".join(["sentence\tlabel", *rows]))
    tuned = tmp_path / "tuned"
    settings = (
        "train.steps=60",
        "train.learning_rate=1e-2",
        "train.warmup_steps=1",
        "model.attention=reference",
    )
    assert (
        main(["train", "glue", f"init_from={run}", f"data.path={tmp_path}", *settings, f"run_dir={tuned}"])
        == 0
    )
    capsys.readouterr()
    assert main(["eval", "classification", str(tuned), "--json"]) == 0
    (dev,) = (row for row in json.loads(capsys.readouterr().out) if row["split"] == "dev")
    assert (dev["score"], dev["constant"], dev["items"]) == (1, 2 / 3, 60)
    before, after = (weights.split(sources.one(str(path)).load().model)[1] for path in (run, tuned))
    np.testing.assert_array_equal(after["body.encoding.table"][16:], before["body.encoding.table"][16:])
    assert main(["eval", "length", str(tuned)]) == 2
