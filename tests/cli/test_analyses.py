"""Every analysis from the command line, on a hybrid that was really trained."""

import csv

import numpy as np
import pytest

import pe_jax as pe
from pe_jax.cli import main
from pe_jax.evaluation import plots
from pe_jax.models import weights
from pe_jax.runs import sources

pytestmark = pytest.mark.system


@pytest.fixture(scope="module")
def run(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("hybrid")
    settings = (
        "model.layers=2",
        "model.encoding=rope+window(4), nope",
        "train.steps=2",
        "model.attention=reference",
    )
    assert main(["train", *tiny, *settings, f"run_dir={folder}"]) == 0
    return folder


def test_each_gives_a_table_a_plot_a_control_and_a_report(run, capsys, tmp_path, monkeypatch):
    options = {"divergence": [f"--against={run}"], "mass": ["--task=span"]}
    names = "frequencies", "probes", "similarity", "readout", "entropy", "distance", *options
    for name in names:
        assert (
            main(
                [
                    "eval",
                    name,
                    str(run),
                    "--length=32",
                    "--sequences=4",
                    "--untrained",
                    *options.get(name, []),
                ]
            )
            == 0
        )
        assert f"{run} + untrained" in capsys.readouterr().out
        assert (run / f"{name}.png").read_bytes().startswith(b"\x89PNG")
    monkeypatch.setattr(plots, "render", lambda *figure: b"")
    assert main(["report", str(run), f"--out={tmp_path}"]) == 0
    with (tmp_path / "report.csv").open() as file:
        controlled = {
            row["evaluation"] for row in csv.DictReader(file) if row["group"].endswith("+ untrained")
        }
    assert controlled == set(names)


def test_a_logit_scale_acts_only_where_its_formula_says(run, rows):
    scalings = "--scaling=none,llama4(original_length=17, factor=9)"
    plain_short, plain_long, short, long = rows("length", run, "--lengths=16,32", "--tokens=16", scalings)
    assert short["loss"] == pytest.approx(plain_short["loss"], abs=1e-7)
    assert long["loss"] != plain_long["loss"]


def test_fitting_temperatures_moves_nothing_else(run, rows, tmp_path):
    found = rows("temperature", run, "--length=32", "--steps=3", f"--out={tmp_path}")
    assert pe.evaluate("temperature", run, length=32, steps=3, out=tmp_path) == found
    assert [(row["layer"], row["head"]) for row in found] == [(1, 0), (1, 1)]
    assert all(1 <= row["factor"] != pytest.approx(1.2) for row in found)
    before, after = (
        weights.split(sources.one(str(path)).load().model)[1] for path in (run, tmp_path / run.name)
    )
    assert after.keys() - before == {"body.stacks.1.attention.encoding.1.temperature"}
    for name, weight in before.items():
        np.testing.assert_array_equal(after[name], weight)


def test_an_untrained_control_is_held_in_its_models_dtype_however_many_programs_draw_it(run, monkeypatch):
    def control(dtype):
        return weights.split(sources.Untrained(sources.one(str(run)).in_dtype(dtype)).load().model)[1]

    whole = control("float32")
    monkeypatch.setattr(sources, "_DRAWN_AT_ONCE", sum(x.size for x in whole.values()) // 2)
    halved = control("bfloat16")
    assert {x.dtype.name for x in halved.values()} == {"bfloat16"}
    for name, weight in whole.items():
        np.testing.assert_array_equal(halved[name], weight.astype("bfloat16"))
