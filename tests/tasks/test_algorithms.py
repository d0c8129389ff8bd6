import re

import numpy as np
import pytest

from pe_jax.errors import UserError
from pe_jax.evaluation.measures import ranks
from tests import toys


def lego(question):
    *links, asked = question.split(",")
    known = {"1": 1}
    for name, sign, source in links:
        known[name] = int(f"{sign}1") * known[source]
    return f"{known[asked]:+}"[0]


def polynomial(question):
    terms, x = question.split("@")
    return sum(int(factor) * int(x) ** int(power) for factor, power in re.findall(r"(..)x(.)", terms)) % 10


SOLVERS = {
    "copy": lambda question: question,
    "reverse": lambda question: "".join(reversed(question)),
    "sorting": lambda question: np.sort(np.frombuffer(question.encode(), np.uint8)).tobytes().decode(),
    "addition": lambda question: sum(map(int, question.split("+"))),
    "summation": lambda question: str(sum(map(int, question.split("+"))))[-1],
    "polynomial": polynomial,
    "lego": lego,
}


@pytest.mark.parametrize("name", SOLVERS)
def test_answers_are_right_and_only_the_test_is_longer(name):
    task = toys.task(f"task={name}")
    for split, longest in [("train", task.config.max_length), ("test", 2 * task.config.max_length)]:
        problems = [task.problem(split, n) for n in range(300)]
        for tokens, start, length in problems:
            question, answer = (task.symbols().decode(part) for part in np.split(tokens, [start]))
            assert (question[-1], answer) == ("=", f"{SOLVERS[name](question[:-1])}.")
            assert len(question + answer) <= task.most_tokens(length)
        assert max(problem.length for problem in problems) == longest
    assert any(len(each.tokens) - 1 == task.most_tokens(each.length) for each in problems)


def test_an_example_packs_whole_problems_apart():
    task = toys.task("task=addition", "train.length=64")
    for index in range(20):
        example = task.example("train", index, None)
        assert example["segment_ids"].max() >= 2
        assert not example["weights"][example["segment_ids"] == 0].any()
        for place in range(example["segment_ids"].max()):
            own, (tokens, start, _) = example["segment_ids"] == place + 1, task.problem("train", index, place)
            np.testing.assert_array_equal(
                [example["tokens"][own], example["targets"][own]], [tokens[:-1], tokens[1:]]
            )
            np.testing.assert_array_equal(example["targets"][own & (example["weights"] > 0)], tokens[start:])


def test_ranks_share_ties_and_need_every_entrant():
    contests = {"one": {"a": 0.1, "b": 0.5, "c": 0.3}, "two": {"a": 0.0, "b": 0.0, "c": 0.2}}
    found = {row["run"]: row["reciprocal_rank"] for row in ranks.ranks(contests)}
    assert found == pytest.approx({"c": 3 / 4, "b": (1 + 5 / 12) / 2, "a": (1 / 3 + 5 / 12) / 2})
    with pytest.raises(UserError, match="three lacks b, c"):
        ranks.ranks(contests | {"three": {"a": 1.0}})
