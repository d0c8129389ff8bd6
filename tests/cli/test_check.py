import json
import re

import pytest

from pe_jax.cli import main
from pe_jax.kernels.checks import contract, parity
from tests import processes


@pytest.fixture
def damped(tmp_path, monkeypatch):
    """The example of docs/guides/adding-an-encoding.md, as a file of the user's."""
    page = (processes.ROOT / "docs/guides/adding-an-encoding.md").read_text()
    example = re.search(r"```python\n(.*?)```", page, re.DOTALL)[1]
    assert len(example.splitlines()) < 25
    (tmp_path / "my_pe.py").write_text(example)
    monkeypatch.chdir(tmp_path)
    return "my_pe.py:Damped"


@pytest.mark.slow
@pytest.mark.parametrize("name", ["Rotary", "Logarithmic", "Salient"])
def test_the_guides_other_encodings_keep_the_contract(name, tmp_path, monkeypatch):
    page = (processes.ROOT / "docs/guides/adding-an-encoding.md").read_text()
    (tmp_path / "guide.py").write_text("\n".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL)))
    monkeypatch.chdir(tmp_path)
    assert main(["check", "--encoding", f"guide.py:{name}"]) == 0


def test_a_users_encoding_is_checked(damped, capsys):
    assert main(["check", "--encoding", damped, "--json"]) == 0
    rows = {row["check"]: row for row in json.loads(capsys.readouterr().out)}
    assert [rows[check]["result"] for check in ("contract", "xla", "tpu")] == ["ok", "ok", "skipped"]
    assert "TPU" in rows["tpu"]["reason"]
    assert rows["xla"]["chip"] == "cpu"


def test_a_users_encoding_trains_and_is_imported_again_only_on_request(
    damped, tiny, tmp_path, monkeypatch, capsys
):
    assert main(["train", *tiny, f"model.encoding={damped}", "run_dir=run"]) == 0
    rates = processes.final_weights("run")["body.stacks.0.attention.encoding.rate"]
    assert (rates != -3).all()
    monkeypatch.chdir(tmp_path / "run")
    evaluation = ["eval", "length", ".", "--lengths=16", "--tokens=32"]
    assert main(evaluation) == 2
    assert "--trust-code" in capsys.readouterr().err
    assert main([*evaluation, "--trust-code"]) == 0


def test_a_mismatch_fails_the_command(monkeypatch, capsys):
    monkeypatch.setattr(parity, "errors", lambda *_, **__: {"out": 0.0, "grad/k": 0.5})
    assert main(["check", "--encoding", "nope"]) == 1
    assert re.search(
        r"On cpu.*FAILED \[1\].*\[1\] grad/k is off by 5.0e-01", capsys.readouterr().out, re.DOTALL
    )


def test_training_refuses_an_encoding_that_breaks_the_contract(damped, tiny, tmp_path, capsys):
    file = tmp_path / "my_pe.py"
    file.write_text(
        file.read_text().replace("rows.positions - cols.positions", "rows.positions - 2 * cols.positions")
    )
    assert main(["train", *tiny, f"model.encoding={damped}", "run_dir=run"]) == 2
    assert "breaks the contract" in capsys.readouterr().err
    assert not (tmp_path / "run").exists()


def test_lost_precision_has_a_verdict_of_its_own(monkeypatch, capsys):
    monkeypatch.setattr(contract, "violations", lambda _: [contract.Imprecision("far out")])
    monkeypatch.setattr(parity, "refusal", lambda *_, **__: "not now")
    assert main(["check", "--encoding", "nope", "--json"]) == 1
    assert json.loads(capsys.readouterr().out)[0]["result"] == "IMPRECISE"
