import collections
import json
import re

import jax
import numpy as np
import pytest

from pe_jax.cli import main
from pe_jax.evaluation import scoring
from pe_jax.evaluation.measures import theorem
from pe_jax.models.config import ModelConfig
from tests import toys


def matches(brackets):
    return not brackets or ("()" in brackets and matches(brackets.replace("()", "")))


MEMBERS = {
    "parity": lambda s: re.fullmatch("0*1(0*10*1)*0*", s),
    "parity_odd": lambda s: not (int(s[::-1], 2) & int("01" * 40, 2)).bit_count() & 1,
    "first": lambda s: s.startswith("1"),
    "majority": lambda s: sorted(s)[(len(s) - 1) // 2] == "1",
    "dyck": matches,
}


@pytest.mark.parametrize("name", MEMBERS)
def test_labels_are_right_and_balanced(name):
    task = toys.task(f"task={name}", "task.min_length=8", "task.max_length=12")
    for split in ("train", "test"):
        found = [task.symbols().decode(task.problem(split, n).tokens).split("=") for n in range(400)]
        assert all(bool(MEMBERS[name](string)) == (answer == "y") for string, answer in found)
        assert np.mean([answer == "y" for _, answer in found]) == pytest.approx(0.5, abs=0.08)
    short = toys.task(f"task={name}", "task.held_out=300").asked("test")
    counts = collections.Counter((each.length, each.tokens[-1]) for each in short)
    assert all(
        2 * count == sum(each.length == length for each in short) for (length, _), count in counts.items()
    )


@pytest.mark.parametrize("causal", [True, False])
def test_training_and_evaluation_ask_the_same_thing(causal):
    task = toys.task("task=majority", "train.length=40")
    model = task.model(
        ModelConfig(encoding="rope", causal=causal, layers=1, width=16, init_scale=0.5), jax.random.key(0)
    )
    example = task.example("train", 0, None)
    total, count = jax.jit(task.loss)(model, {name: x[None] for name, x in example.items()}, None)
    problems = [task.problem("train", 0, place) for place in range(example["segment_ids"].max())]
    scored = scoring.score(model, [scoring.Request(each.tokens, each.start) for each in problems])
    assert (total, count) == pytest.approx(
        (-sum(each.log_likelihood for each in scored), len(problems)), rel=1e-4
    )


@pytest.mark.parametrize("longest", [1001, pytest.param(10_000, marks=pytest.mark.slow)])
def test_the_written_down_encoder_recognises_parity_odd_with_the_margin_that_theory_gives(longest):
    rows = theorem.evaluate([*range(1, 15), longest], samples=8)
    assert [(row["strings"], row["accuracy"]) for row in rows] == [(2**n, 1) for n in range(1, 15)] + [(8, 1)]
    for row in rows:
        n = row["length"] + 1
        odd = (n - 1) * np.sinh(2) / (n * (n**2 * np.cosh(1) ** 2 - np.sinh(1) ** 2))
        assert row["margin"] == pytest.approx(
            odd if n % 2 else 2 * np.tanh(1) / n**2, rel=1e-3 if n < 16 else 0.2
        )


def test_the_commands_that_need_no_run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert main(["eval", "theorem", "--lengths=3"]) == 0
    capsys.readouterr()
    assert (
        main(
            [
                "eval",
                "discriminability",
                "--encoding=learned,penorm(form=centred)",
                "--length=9",
                "--width=6",
                "--json",
            ]
        )
        == 0
    )
    assert [row["table"] for row in json.loads(capsys.readouterr().out)] == ["raw", "raw", "normalised"]
    assert {path.name for path in tmp_path.iterdir()} == {"theorem.png", "discriminability.png"}
    assert main(["eval", "discriminability", "--encoding=rope"]) == main(["eval", "discriminability"]) == 2
