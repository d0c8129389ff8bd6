"""The guide from an idea to a released model runs as it is written, with a model and sizes that take a moment."""

import random
import re
import shlex

import pytest

import pe_jax as pe
from pe_jax.cli import main
from tests import hugging_face
from tests.processes import ROOT
from tests.tasks.test_chat import conversations, write

SMALLER = {
    "hf:HuggingFaceTB/SmolLM2-135M-Instruct": "base",
    "base=1e5": "base=50",
    "steps: 300, batch_size: 8, length: 2048": "steps: 4, batch_size: 2, length: 128, learning_rate: 0.01",
    "niah_single_2,vt --lengths 2k,4k --trials 20": "niah_single_2 --lengths 1k --trials 1 --new-tokens 8",
}


@pytest.mark.peer
def test_the_guide_runs(tmp_path, monkeypatch, capsys):
    pytest.importorskip("transformers")
    page = (ROOT / "docs/guides/idea-to-release.md").read_text().replace("\\\n", " ")
    for old, new in SMALLER.items():
        assert old in page
        page = page.replace(old, new)
    (encoding,), (config,), (program,) = (
        re.findall(rf"```{kind}\n(.*?)```", page, re.DOTALL) for kind in ("python", "yaml", "py")
    )
    monkeypatch.chdir(tmp_path)
    (tmp_path / "my_pe.py").write_text(encoding)
    (tmp_path / "fade.yaml").write_text(config)
    hugging_face.write_chat_model(tmp_path / "base", "bfloat16", num_hidden_layers=1)
    write(tmp_path / "chats.jsonl", ({"messages": messages} for messages in conversations(20)))
    rng = random.Random(0)
    (tmp_path / "book.txt").write_text(" ".join(rng.choice(hugging_face.WORDS) + "." for _ in range(2000)))

    outputs = {}
    for command in re.findall(r"(?m)^pe-jax (.*)", page):
        assert main(shlex.split(command)) == 0
        outputs[command.split()[0]] = capsys.readouterr().out
    assert list(outputs) == ["check", "train", "eval", "export", "generate"]
    assert "niah_single_2" in outputs["eval"]
    run = pe.runs.load("runs/fade", trust_code=True)
    assert run.metrics[-1]["validation/loss"] < run.metrics[0]["validation/loss"]
    assert run.params["body.stacks.0.attention.encoding.1.rate"].all()

    exec(program, scope := {})
    assert scope["reply"]
    assert scope["reply"] + "\n" == outputs["generate"]
