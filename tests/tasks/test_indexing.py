import collections
import re

import jax
import numpy as np
import pytest

from pe_jax.errors import UserError
from pe_jax.evaluation.loaded import LoadedModel
from pe_jax.evaluation.measures import accuracy
from pe_jax.models.config import ModelConfig
from tests import toys


def texts(task, split, count):
    return [task.symbols().decode(task.problem(split, n).tokens) for n in range(count)]


def test_the_papers_format():
    task, shifts, lengths = toys.task("indirect_indexing_paper"), collections.Counter(), set()
    for text in texts(task, "train", 3000):
        letters, source, shift, answer = re.fullmatch(r"([A-Za-z]+),(.),([+-]\d+),(.)", text).groups()
        place = letters.index(source) + int(shift)
        assert place >= 0
        assert letters[place] == answer
        assert len(set(letters)) == len(letters)
        shifts[int(shift)] += 1
        lengths.add(len(letters))
    assert (sorted(shifts), lengths) == (list(range(-15, 16)), set(range(20, 41)))
    assert max(shifts.values()) < 2 * min(shifts.values())
    assert task.vocab_size == 65 + 1


def test_the_two_halves():
    for text in texts(toys.task("position_indexing"), "test", 100):
        letters, shift, answer = text.split(",")
        assert letters[::-1][-int(shift)] == answer
    for text in texts(toys.task("content_indexing"), "test", 100):
        pairs, asked = text.split(",")
        assert re.findall(f"{asked[0]}.", pairs) == [asked]


def test_training_never_sees_a_held_out_question_even_when_there_are_few():
    task = toys.task("task=content_indexing", "task.min_length=1", "task.max_length=1")
    train, validation, test = (set(texts(task, split, 1500)) for split in ("train", "validation", "test"))
    assert len(test) < 260 / 6  # so chance alone would have made them meet
    assert not (train & validation or train & test or validation & test)


SHARED = "task=indirect_indexing", "task.min_length=3", "task.max_length=12", "task.max_shift=10"
SPELLINGS = {"compact": r"([A-Za-z]+)([A-Za-z])([+-]\d+)", "paper": r"([A-Za-z]+),(.),([+-]\d+),"}


def shared(spelling, questions=5):
    return toys.task(*SHARED, f"task.spelling={spelling}", f"task.questions={questions}", "train.length=44")


def asked_alone(example):
    """Each question of an example after its string, with its answer."""
    tokens, segments = example["tokens"], example["segment_ids"]
    for place in np.flatnonzero(example["weights"]):
        assert place == np.flatnonzero(segments == segments[place])[-1]
        yield [*tokens[(segments == 1) | (segments == segments[place])], example["targets"][place]]


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_each_of_many_questions_is_an_ordinary_problem(spelling):
    task, shifts = shared(spelling), collections.Counter()
    for index in range(600):
        problems = list(asked_alone(task.example("train", index, None)))
        assert len(problems) == 5
        for *question, answer in problems:
            text = task.symbols().decode(question)
            letters, source, shift = re.fullmatch(SPELLINGS[spelling], text).groups()
            place = letters.index(source) + int(shift)
            assert (place >= 0, letters[place]) == (True, task.symbols().decode([answer]))
            shifts[int(shift)] += len(letters) > 10
    assert sorted(shifts) == list(range(-10, 11))
    assert max(shifts.values()) < 3 * min(shifts.values())
    for text in texts(task, "test", 50):
        assert re.fullmatch(SPELLINGS[spelling] + ".", text)


@pytest.mark.parametrize(
    ("spelling", "encoding"),
    [
        ("compact", "pope(phase_init=uniform)"),
        ("paper", "learned"),
        *(pytest.param("paper", name, marks=pytest.mark.slow) for name in ("rope", "alibi", "t5", "fire")),
    ],
)
def test_many_questions_have_the_loss_that_each_has_alone(spelling, encoding):
    task = shared(spelling)
    config = ModelConfig(
        encoding=encoding, layers=2, width=16, heads=2, init_scale=0.5, attention="reference"
    )
    model, batch = task.model(config, jax.random.key(0)), task.examples("train", range(3), [])
    problems = [x for index in range(3) for x in asked_alone(task.example("train", index, None))]
    padded = np.array([np.pad(tokens, (0, 20 - len(tokens))) for tokens in problems])
    losses = jax.jit(lambda model: model.sequence_losses(padded))(model)
    alone = sum(row[len(tokens) - 2] for row, tokens in zip(np.asarray(losses), problems, strict=True))
    assert jax.jit(task.loss)(model, batch, None) == pytest.approx((alone, 15), rel=1e-5)


def test_a_string_that_many_questions_share_is_never_held_out():
    task = toys.task(
        "indirect_indexing", "task.min_length=2", "task.max_length=2", "seed=0", "model.encoding=rope"
    )
    train, test = ({text[:2] for text in texts(task, split, 1000)} for split in ("train", "test"))
    assert len(train) * len(test) > 50 * 52 * 51  # so chance alone would have made 50 meet
    assert not train & test


@pytest.mark.parametrize("encoding", ["fox", "rope+window(4)", "nope+conv(3)", "rope, cope", "self_extend"])
def test_many_questions_refuse_a_layer_that_would_join_them(encoding):
    with pytest.raises(UserError, match=r"set task\.questions=1"):
        shared("compact").check_inputs(ModelConfig(encoding=encoding))
    shared("compact", questions=1).check_inputs(ModelConfig(encoding=encoding))


def test_many_questions_need_room():
    assert shared("paper").size("train")
    with pytest.raises(UserError, match=r"needs train\.length=50"):
        shared("paper", questions=6).size("train")


@pytest.mark.parametrize("name", ["indirect_indexing_paper", "position_indexing", "content_indexing"])
def test_the_loss_is_on_the_answer_alone_and_the_longest_just_fits(name):
    task = toys.task(name)
    examples = [task.example("train", n, None) for n in range(300)]
    for example, text in zip(examples, texts(task, "train", 300), strict=True):
        (place,) = np.flatnonzero(example["weights"])
        assert task.symbols().decode(example["tokens"][: place + 1]) == text[:-1]
        assert task.symbols().decode([example["targets"][place]]) == text[-1]
    assert any(example["weights"][-1] for example in examples)
    with pytest.raises(UserError, match=f"needs train.length={task.length}"):
        toys.task(name, f"train.length={task.length - 1}").size("train")


def test_accuracy_agrees_with_greedy_decoding_and_with_the_loss():
    task = toys.task("position_indexing", "task.held_out=200", "task.max_length=9", "task.test_length=10")
    model = task.model(ModelConfig(encoding="nope", layers=1, width=16, heads=2), jax.random.key(0))
    guess = task.symbols().encode("k")[0]
    model.body.embed.embedding.set_value(model.body.embed.embedding[...].at[:, 0].set(1).at[guess, 0].set(2))
    problems = accuracy.problems(task, "test", model)
    rows = accuracy.evaluate(LoadedModel("toy", model, task.symbols(), 20), task, "test", problems)
    assert [(row["length"], row["lengths"]) for row in rows] == [
        (8, "as trained"),
        (9, "as trained"),
        (10, "longer"),
    ]
    for row in rows:
        own = [each.tokens for each in problems if each.length == row["length"]]
        assert row["accuracy"] == pytest.approx(
            np.mean([toys.greedy(model, t[:-1], 1)[0] == t[-1] for t in own])
        )
        assert row["loss"] == pytest.approx(np.mean([toys.losses(model, t)[-1] for t in own]), rel=1e-4)
    assert any(row["accuracy"] for row in rows)
    assert [row["items"] for row in accuracy.overall(rows)] == [200 - rows[2]["items"], rows[2]["items"]]


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("data.path=books", "data.path cannot apply"),
        ("data.tokenizer=bytes", "has symbols of its own"),
        ("data.vocab_size=99", "the tokenizer has 298"),
        ("task.max_length=27", "26 is the longest"),
        ("task.min_length=17", "cannot be over"),
        ("task.test_length=9", "cannot be under"),
        ("task.max_shift=3", "unknown key"),
    ],
)
def test_settings_that_cannot_apply(setting, message):
    with pytest.raises(UserError, match=message):
        _ = toys.task("content_indexing", setting).dataset
