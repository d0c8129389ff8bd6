import itertools

import jax
import numpy as np
import pytest
from scipy import special

from pe_jax.encodings import ENCODINGS
from pe_jax.evaluation import scoring
from pe_jax.evaluation.scoring import token_losses
from tests import toys

MASK, FIRST, LAST = 257, 258, 259


def examples(tiny, *settings):
    task = toys.task(*tiny, "task=masked", *settings)
    return [task.example("train", n % task.size("train"), np.random.default_rng(n)) for n in range(600)]


def test_targets_are_corrupted_as_in_bert_and_nothing_else_is_touched(tiny):
    found = examples(tiny)
    tokens, targets, weights, segments = (
        np.concatenate([e[k] for e in found]) for k in ("tokens", "targets", "weights", "segment_ids")
    )
    is_target, is_text = weights > 0, (segments > 0) & (tokens < FIRST)
    assert is_target.sum() / is_text.sum() == pytest.approx(0.15, abs=0.015)
    shares = [np.mean(tokens[is_target] == each) for each in (MASK, targets[is_target])]
    assert shares == pytest.approx([0.8, 0.1], abs=0.04)
    assert set(tokens[is_text & ~is_target]) | set(targets[is_target]) <= set(b"abcdefghijklmnopqrstuvwxyz ")
    assert all((e["tokens"][e["weights"] > 0] == MASK).all() for e in examples(tiny, "task.mask_all=true"))


@pytest.mark.parametrize("shift", [True, False])
def test_each_sequence_is_framed_and_shifted_within_the_table(tiny, shift):
    starts = set()
    for example in examples(tiny, f"task.shift={shift}"):
        for segment in set(example["segment_ids"]) - {0}:
            tokens, positions = (
                example[key][example["segment_ids"] == segment] for key in ("tokens", "positions")
            )
            assert (tokens[0], tokens[-1], set(np.diff(positions))) == (FIRST, LAST, {1})
            assert positions[-1] < 16
            starts.add(positions[0])
    assert starts == set(range(14 if shift else 1))


def loss(model, inputs, place, target):
    return -special.log_softmax(np.asarray(toys.logits(model, np.array([inputs])), float)[0, place])[target]


def test_pseudo_likelihood_masks_each_token_alone():
    model, documents = toys.encoder(encoding="learned"), [toys.document(text) for text in ("salt", "wind")]
    for document, scored in zip(
        documents, scoring.score(model, [scoring.Request(d, 2) for d in documents]), strict=True
    ):
        whole = [FIRST, *document[1:], LAST]
        expected = [loss(model, [*whole[:n], MASK, *whole[n + 1 :]], n, whole[n]) for n in (2, 3, 4)]
        np.testing.assert_allclose(scored.losses, expected, atol=1e-4)


def test_from_start_every_sequence_opens_a_document_at_position_0(tiny):
    settings = "task.from_start=true", "task.cut=0", "task.shift=false"
    split = toys.task(*tiny, "task=masked", *settings).dataset.splits["train"]
    documents = [bytes(split.tokens[a + 1 : b].tolist()) for a, b in itertools.pairwise(split.offsets)]
    openings = set()
    for example in examples(tiny, *settings):
        text = np.where(example["weights"] > 0, example["targets"], example["tokens"])
        for segment in set(example["segment_ids"]) - {0}:
            is_inside = example["segment_ids"] == segment
            opening = bytes(text[is_inside][1:-1].tolist())
            assert any(document.startswith(opening) for document in documents)
            assert example["positions"][is_inside][0] == 0
            openings.add(opening)
    assert len(openings) > len(documents) / 2


def test_the_length_evaluation_masks_every_eighth_token_from_the_end():
    model, sequence = toys.encoder(encoding="rope"), np.arange(20, 33)
    (found,), whole = token_losses(model, sequence[None]), np.array([FIRST, *sequence[3:], LAST])
    assert np.isnan(found[:2]).all()
    for place in (1, 4, 10):
        masked = np.where((np.arange(12) % 8 == place % 8) & (whole < MASK), MASK, whole)
        assert found[place + 1] == pytest.approx(loss(model, masked, place, whole[place]), abs=1e-4)


def test_every_encoding_that_is_defined_both_ways_makes_an_encoder():
    names = [name for name, kind in ENCODINGS.items() if not kind().causal_only]
    for name in itertools.chain(names, ["rope+window(3)", "chunk(4)"]):
        assert jax.eval_shape(lambda m: m.body(np.zeros((1, 5), int)), toys.encoder(encoding=name)).shape == (
            1,
            5,
            24,
        )
