import re

import jax
import numpy as np
import pytest

from pe_jax.config import loading
from pe_jax.data.tokenizers import Bytes, SentencePiece
from pe_jax.errors import UserError
from pe_jax.tasks import needles
from tests import toys

FILLER = toys.document("~~~")


def problem(kind, seed=0, tokenizer=None, length=120, depth=0.5, held_out=True):
    rng = np.random.default_rng(seed)
    return needles.problem(
        kind, tokenizer or Bytes(), FILLER, rng, length=length, depth=depth, held_out=held_out
    )


@pytest.mark.parametrize("kind", needles.KINDS)
def test_every_length_gives_a_problem_of_that_length_or_a_reason(kind):
    shortest = {"passkey": 67, "multikey": 89, "span": 16, "variable": 92}[kind]
    for length in (1, shortest - 1):
        with pytest.raises(UserError, match=f"takes about {shortest}"):
            problem(kind, length=length)
    for length in (shortest, shortest + 1, 1000):
        tokens = problem(kind, length=length).tokens
        assert (len(tokens), np.flatnonzero(tokens == Bytes.separator).tolist()) == (length + 1, [0])


@pytest.mark.parametrize("kind", needles.KINDS)
def test_the_needle_holds_the_answers_own_tokens(kind):
    tokenizer = SentencePiece.train(
        [f"The pass key is {n}. Key abc is {n}" for n in range(10_000, 99_999, 97)], 400
    )
    for seed in range(20):
        tokens, start, needle, *_ = problem(kind, seed, tokenizer)
        assert tokens[start:].tobytes() in tokens[needle].tobytes()


def test_several_problems_share_an_example_and_keep_apart(tiny):
    task, counts = (
        toys.task(
            *tiny,
            "task=retrieval",
            "task.kinds=span",
            "task.share=1",
            "task.most_problems=3",
            "train.length=50",
        ),
        set(),
    )
    for seed in range(20):
        example = task.example("train", 0, np.random.default_rng(seed))
        counts.add(count := example["segment_ids"].max())
        for own in example["segment_ids"] == np.arange(1, count + 1)[:, None]:
            tokens, answer = example["tokens"][own], example["targets"][own & (example["weights"] == 8)]
            assert (tokens[0], len(answer)) == (Bytes.separator, 4)
            assert answer.tobytes() in tokens[:-7].tobytes()
    assert counts == {1, 2, 3}


def test_depth_places_the_needle():
    places = [problem("span", depth=depth).needle for depth in (0, 0.25, 1)]
    assert places == [slice(1, 9), slice(27, 35), slice(105, 113)]


def test_only_the_key_tells_which_number_is_wanted():
    ranks = []
    for seed in range(200):
        *listed, asked = re.findall(r"Key (\w+) is (\d+)", Bytes().decode(problem("multikey", seed).tokens))
        assert len(dict(listed)) == len(set(dict(listed).values())) == 4
        ranks.append(listed.index(asked))
    assert set(ranks) == {0, 1, 2, 3}


def test_a_variable_is_found_only_by_following_its_link():
    ranks = set()
    for seed in range(50):
        text = Bytes().decode(problem("variable", seed).tokens)
        facts = dict(re.findall(r"Var (\w+) is (\w+)\.", text))
        name, link, answer = re.search(r"Var (\w+) is (\w+) is (\d+)$", text).groups()
        numbers = [value for value in facts.values() if value.isdigit()]
        assert (len(facts), len(set(numbers)), facts[name], facts[link]) == (4, 2, link, answer)
        ranks.add((numbers.index(answer), [key for key in facts if facts[key] in facts].index(name)))
    assert len(ranks) == 4  # so the order of the facts gives nothing away


def test_training_never_sees_a_held_out_number():
    def numbers(held_out):
        texts = (Bytes().decode(problem("multikey", seed, held_out=held_out).tokens) for seed in range(400))
        return set(re.findall(r"\d+", " ".join(texts)))

    assert not numbers(True) & numbers(False)


def task(tiny, *settings):
    return (
        loading.load([*tiny, "task=retrieval", "task.kinds=span", "train.length=24", *settings])
        .runs[0]
        .make_task()
    )


@pytest.mark.parametrize("isolated", [True, False])
def test_problems_are_mixed_into_text_with_their_answers_weighted(tiny, isolated):
    mixed = task(tiny, "task.share=0.25", "task.answer_weight=3", f"task.isolate_documents={isolated}")
    examples = [mixed.example("train", 0, np.random.default_rng(seed)) for seed in range(400)]
    problems = [example for example in examples if example["weights"].max() > 1]
    assert 70 < len(problems) < 130
    assert problems[0]["weights"].tolist() == [1] * 20 + [3] * 4
    for example in examples[:20]:
        assert {
            n: jax.ShapeDtypeStruct(x.shape, x.dtype) for n, x in example.items()
        } == mixed.example_shapes()

    model, example = toys.model(), problems[0]
    total, weight = jax.jit(mixed.loss)(model, {name: x[None] for name, x in example.items()}, None)
    expected = toys.losses(model, [*example["tokens"], example["targets"][-1]]) @ example["weights"]
    assert (total, weight) == pytest.approx((expected, 32), rel=1e-5)


def test_a_longer_kind_has_as_many_problems_as_fit(tiny):
    settings = "task.kinds=span,passkey", "task.share=1", "train.length=140"
    mixed, counts = task(tiny, *settings, "task.most_problems=4"), {True: set(), False: set()}
    for seed in range(60):
        example = mixed.example("train", 0, np.random.default_rng(seed))
        counts["pass key" in Bytes().decode(example["tokens"])].add(example["segment_ids"].max())
    assert counts == {True: {1, 2}, False: {1, 2, 3, 4}}
    with pytest.raises(UserError, match="a span problem takes about 16"):
        task(tiny, *settings, "task.most_problems=9").size("train")


@pytest.mark.parametrize(
    ("kind", "length", "count"),
    [
        ("multikey", 200, 4),
        ("multikey", 124, 2),
        ("multikey", 125, 3),
        ("variable", 200, 4),
    ],
)
def test_a_problem_has_the_questions_that_fit_and_only_their_answers_are_weighted(tiny, kind, length, count):
    own = task(tiny, f"task.kinds={kind}", "task.share=1", "task.most_questions=4", f"train.length={length}")
    for seed in range(20):
        example = own.example("train", 0, np.random.default_rng(seed))
        text, facts, wanted = Bytes().decode(example["targets"]), {}, []
        for name, value in re.findall(r" (?:Key|Var) (\w+) is (\w+)", text):
            if name in facts:  # it is asked for
                link = facts[name]
                wanted.append(f" {link} is {facts[link]}" if link in facts else f" {link}")
            facts.setdefault(name, value)
        assert len(wanted) == count
        assert Bytes().decode(example["targets"][example["weights"] == 8]) == "".join(wanted)


def test_only_a_kind_with_several_facts_has_several_questions(tiny):
    with pytest.raises(UserError, match="neither multikey nor variable"):
        task(tiny, "task.kinds=span,passkey", "task.most_questions=2")
    rng = np.random.default_rng(0)
    asked = needles.problem("passkey", Bytes(), FILLER, rng, length=300, depth=0, held_out=False, questions=4)
    assert Bytes().decode(asked.tokens).count("?") == 1


def test_the_last_answer_is_not_the_one_that_is_left(tiny):
    own = task(tiny, "task.kinds=multikey", "task.share=1", "task.most_questions=4", "train.length=200")
    texts = (Bytes().decode(own.example("train", 0, np.random.default_rng(n))["targets"]) for n in range(200))
    asked = [re.findall(r"Key (\w+) is", text)[4:] for text in texts]
    assert np.mean([last in earlier for *earlier, last in asked]) == pytest.approx(1 - 0.75**3, abs=0.1)


def test_a_problem_that_cannot_fit_is_found_before_training(tiny):
    with pytest.raises(UserError, match="a passkey problem takes about 67"):
        task(tiny, "task.kinds=span,passkey").size("train")
