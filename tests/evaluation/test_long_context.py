"""RULER, against a solver that reads the prompt, and LongPPL, against a loop over tokens."""

import collections
import random
import re

import numpy as np
import pytest

import pe_jax as pe
from pe_jax.data.benchmarks import ruler
from pe_jax.data.tokenizers import Bytes
from pe_jax.evaluation import completion, plots
from pe_jax.evaluation.benchmarks.ruler import TASKS, Ruler, evaluate, plot
from pe_jax.evaluation.measures import longppl
from tests import toys
from tests.evaluation.test_rows import toy_models

WORDS = random.Random(0).choices(["tide", "rock,", "gull.", "salt", "wind", "boat?"], k=300)
LENGTHS = 1024, 6000


@pytest.fixture(scope="module")
def cells():
    return Ruler(trials=4).cells(Bytes(), WORDS, LENGTHS)


def solve(prompt):
    body, question = prompt.rsplit("\n", 1)
    if "code" in question:
        asked = re.search(r"for (.*)\?", question)[1].split(" and ")
        return [code for key, code in re.findall(r"A code for (\S+) is: (\S+)\.", body) if key in asked]
    if "variables" in question:
        known = [re.search(r"\d{5}", question)[0]]
        for name, source in re.findall(r"VAR (\w+) = (?:VAR )?(\w+)\.", body):
            known += [name] * (source in known)
        return known[1:]
    counts = collections.Counter(re.findall("[a-z]+", body.split("\n")[1]))
    return [word for word, _ in counts.most_common(int(re.search(r"\d+", question)[0]))]


def test_each_item_fills_its_length_and_has_one_solution(cells):
    for (task, length), (items, steps) in cells.items():
        for item, short in zip(items, cells[task, LENGTHS[0]][0], strict=True):
            assert 0.98 * length < 1 + len(item.prompt) + steps <= length
            assert sorted(solve(item.prompt)) == sorted(item.answers)
            assert item.answers == short.answers
    counts = [len(cells[task, 1024][0][0].answers) for task in TASKS]
    assert counts == [1, 1, 1, 1, 1, 1, 4, 4, 5, 10, 3]


@pytest.mark.parametrize("task", TASKS)
def test_no_length_falls_between_two_sizes_of_a_task(task):
    """One word of the text is longer than the shorter lengths. cwe changes its counts at about 4,600 bytes."""
    lengths = [1000, 2100, 3000, 4096, 4700, 4800, 9000]
    words = [*WORDS[:150], "x" * 3000, *WORDS[150:]]
    for (_, length), (items, steps) in Ruler(tasks=(task,), trials=2).cells(Bytes(), words, lengths).items():
        for item in items:
            assert 0.98 * length < 1 + len(item.prompt) + steps <= length
            assert sorted(solve(item.prompt)) == sorted(item.answers)


def test_a_length_that_cannot_be_filled_is_refused(monkeypatch):
    stepped = ruler.Task(
        lambda rng, amount, words: ruler.Item("a" * 1000 * amount, ["a"]), 8, counts_words=True
    )
    monkeypatch.setitem(ruler.TASKS, "cwe", stepped)
    with pytest.raises(pe.UserError, match="cwe fills only 1009 of 1900 tokens"):
        Ruler(tasks=("cwe",), trials=1).cells(Bytes(), (), [1900])


@pytest.mark.parametrize(("sight", "scores"), [(10_000, [100, 100]), (2000, [100, 0]), (0, [0, 0])])
def test_a_solver_scores_all_that_it_can_see_and_a_blind_one_nothing(cells, sight, scores, monkeypatch):
    """A blind one gives the answer to another item."""

    def complete(loaded, prompts, steps):
        texts = [Bytes().decode(prompt) for prompt in prompts]
        seen = [text if len(text) < sight else texts[n - 1] for n, text in enumerate(texts)]
        return [completion.Completion(", ".join(solve(text)).swapcase()[:steps], []) for text in seen]

    monkeypatch.setattr(completion, "complete", complete)
    rows = evaluate(toys.subject(), cells, threshold=85.6)
    assert [row["score"] for row in rows] == scores * 12
    assert rows[-1]["effective_length"] == {10_000: 6000, 2000: 1024, 0: 0}[sight]
    assert sight != 2000 or plots.render(plot(rows), "svg")


def test_an_item_scores_the_share_that_is_found():
    assert ruler.Item("", ["12", "AB", "cd", "ef"]).score("ab 9129 and more") == 0.5


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("ruler", {"lengths": [64], "tasks": ["fwe"]}, r"fwe takes \d+ tokens, over 64"),
        ("ruler", {"lengths": [512], "tasks": ["vt"], "new_tokens": 4}, "over --new-tokens 4"),
        ("ruler", {"lengths": [512]}, "give --data"),
        ("ruler", {"lengths": [512], "tasks": ["vt"], "data": "arc.jsonl"}, "--data cannot apply"),
        ("longppl", {"evaluator": "solver", "length": 500}, "no document has 500 tokens"),
        ("longppl", {"evaluator": "solver", "gain": 99}, "finds no key token"),
    ],
)
def test_refusals(name, options, message, tmp_path):
    with toy_models(tmp_path), pytest.raises(pe.UserError, match=message):
        pe.evaluate(name, "solver", **options)


def test_longppl_is_the_perplexity_of_the_tokens_that_context_helps():
    subject, text, short = toys.subject(), "the tide \u00e9bbs, the tide flows", 4
    tokens = toys.document(text)
    whole = toys.losses(subject.model, tokens)
    near = [toys.losses(subject.model, tokens[n - short : n + 1])[-1] for n in range(short + 1, len(tokens))]
    is_key = np.append([False] * short, (near - whole[short:] > 0.1) & (whole[short:] < 7))
    assert 2 < is_key.sum() < len(near) - 2
    keys = longppl.LongPPL(evaluator="", block=1, gain=0.1, loss=7).keys(subject, short, text)
    assert keys.tolist() == is_key.tolist()
    (row,) = longppl.evaluate(subject, [text], [keys])
    assert row["longppl"] == pytest.approx(np.exp(whole[is_key].mean()), rel=1e-4)
    assert row["perplexity"] == pytest.approx(np.exp(whole.mean()), rel=1e-4)
