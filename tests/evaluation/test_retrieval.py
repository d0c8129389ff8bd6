import math
import re

import numpy as np
import pytest

from pe_jax.data.tokenizers import Bytes
from pe_jax.evaluation.measures import retrieval
from pe_jax.tasks.needles import KINDS
from tests import toys

CELLS = retrieval.Grid(KINDS, [100, 128], depths=[0, 0.5, 1], trials=2).problems(Bytes())


def test_a_perfect_copier_scores_everything_but_a_chain():
    rows = retrieval.evaluate(toys.subject(toys.copier()), CELLS)
    assert [row["exact_match"] for row in rows] == [1] * 18 + [0] * 6  # it stops after the chain's first link
    assert min(row["log_likelihood"] for row in rows[:18]) > -1e-3


def test_a_short_sighted_model_finds_only_what_is_near():
    cells = {cell: problems for cell, problems in CELLS.items() if cell[0] == "span"}
    rows = retrieval.evaluate(toys.subject(toys.copier(window=20)), cells)
    assert [row["exact_match"] for row in rows] == [0, 0, 1] * 2


def test_a_blind_model_scores_chance():
    for row in retrieval.evaluate(toys.subject(toys.model(spread=0)), CELLS):
        assert row["exact_match"] == 0
        if row["task"] == "span":  # four tokens, of which none is the separator
            assert row["log_likelihood"] + 4 * math.log(257 / 256) == pytest.approx(
                row["chance_log_likelihood"]
            )
        else:
            assert row["chance"] == 1 / (90_000 * (26 * 25 * 24 if row["task"] == "variable" else 1))


def test_the_floor_is_what_copying_any_fact_scores():
    facts = {"multikey": r"Key \w+ is (\d+)", "variable": r"Var (\w+ is \d+)"}
    rows = retrieval.evaluate(toys.subject(toys.model(spread=0)), CELLS)
    for row, problems in zip(rows, CELLS.values(), strict=True):
        if row["task"] not in facts:  # to copy the only fact is to solve the task
            assert row["floor"] == row["chance"]
            continue
        for problem in problems:
            text, answer = (Bytes().decode(part) for part in np.split(problem.tokens, [problem.start]))
            copies = re.findall(facts[row["task"]], text)
            assert row["floor"] == copies.count(answer.strip()) / len(copies)


def test_a_trial_has_the_same_answer_in_every_cell_and_another_with_another_seed():
    def answers(cells):
        return {tuple(each.tokens[each.start :]) for problems in cells.values() for each in problems}

    assert len(answers(CELLS)) == len(KINDS) * 2
    assert not answers(CELLS) & answers(
        retrieval.Grid(KINDS, [100], trials=2, seed=1).problems(Bytes(), np.arange(9))
    )
