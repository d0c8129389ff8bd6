"""The attention benchmark's own code, run on the CPU."""

import runpy
import sys
from pathlib import Path

import jax
import pytest

SCRIPT = Path(__file__).parents[2] / "benchmarks" / "attention.py"


@pytest.fixture
def run(monkeypatch):
    def run(*arguments):
        monkeypatch.syspath_prepend(SCRIPT.parent)
        monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
        monkeypatch.setattr(sys, "argv", [SCRIPT.name, *arguments])
        runpy.run_path(str(SCRIPT), run_name="__main__")

    return run


@pytest.mark.parametrize(
    ("chip", "peer"), [("gpu", "XLA + cuDNN"), pytest.param("tpu", "XLA + splash", marks=pytest.mark.slow)]
)
def test_the_peer_computes_the_same_attention(run, capsys, chip, peer):
    run("--smoke", chip, "--encodings", "pope", "--head-dim", "64")
    printed = capsys.readouterr().out
    (row,) = (line for line in printed.splitlines() if peer in line)
    assert "FAILED" not in printed
    assert float(row.split()[-1]) < 0.03


def test_without_an_accelerator_it_says_so_and_times_nothing(run, capsys):
    if jax.default_backend() != "cpu":
        pytest.skip("there is an accelerator")
    with pytest.raises(SystemExit, match="2"):
        run()
    printed = capsys.readouterr()
    assert "no GPU or TPU" in printed.err and not printed.out
