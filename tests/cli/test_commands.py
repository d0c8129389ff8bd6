import json
import subprocess
import sys

import pytest

from pe_jax.cli import main
from tests import processes


def test_a_sweep_trains_compares_and_plots(tiny, tmp_path, capsys):
    assert main(["train", "quickstart", *tiny, f"run_dir={tmp_path}", "train.steps=2"]) == 0
    table = capsys.readouterr().out
    assert table.split("\n")[0].split() == ["run", "length", "loss", "difference", "+/-", "perplexity"]
    assert "encoding=rope" in table
    assert "encoding=pope" in table
    assert (tmp_path / "length.png").read_bytes().startswith(b"\x89PNG")


def test_prepare_alone(tiny, capsys):
    assert main(["prepare", *tiny, "--json"]) == 0
    assert {row["split"]: row["documents"] for row in json.loads(capsys.readouterr().out)} == {
        "train": 10,
        "validation": 2,
    }


@pytest.mark.parametrize("script", [["train.py", "train.step=3"], ["eval.py", "length", "no/such/run"]])
def test_a_mistake_is_one_line_and_status_2(script):
    result = subprocess.run([sys.executable, *script], cwd=processes.ROOT, capture_output=True, text=True)
    assert (result.returncode, result.stdout, len(result.stderr.splitlines())) == (2, "", 1), result.stderr
