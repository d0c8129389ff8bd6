"""What a model does with tags, and the three ways to score a decoder."""

import jax
import numpy as np
import pytest
from scipy import special

import pe_jax as pe
from pe_jax.data import per_token
from pe_jax.data.prepared.tagging import Tagger
from pe_jax.data.readers import parsers
from pe_jax.data.tokenizers import Bytes
from pe_jax.encodings import rope
from pe_jax.encodings.parse import parse
from pe_jax.errors import UserError
from pe_jax.evaluation import scoring
from pe_jax.models import capture, generation
from pe_jax.models.heads.tagged import TaggedDecoder
from tests import oracle, toys
from tests.data.test_tagging import treebank

RNG = np.random.default_rng(0)
TOKENS = np.concatenate([[Bytes.separator], RNG.integers(0, 256, 11)]).astype(np.int32)
PARSED = per_token.join(TOKENS, tags=np.array([0, *RNG.permutation(11)]))


@pytest.fixture(scope="module")
def decoder():
    return toys.model(encoding="sipe", layers=2, kind=TaggedDecoder, attention="reference")


@jax.jit
def states(model, tokens):
    return model.body(tokens[None])


@jax.jit
def logits(model, tokens):
    """As an evaluation gets them."""
    return model.logits(model.body(model.inputs(tokens[None])))[0]


def losses(model, tokens):
    return scoring.score(model, [scoring.Request(tokens, 1)])[0].losses


def test_changing_a_sentences_ending_moves_no_earlier_causal_logit(decoder, tmp_path):
    trees = {"old man the boats": [2, 0, 4, 2], "old man the sails": [2, 4, 4, 0]}
    tagger = Tagger(Bytes(), parsers.find(treebank(tmp_path / "a.conllu", trees)))
    first, second = (np.insert(each, 0, Bytes.separator) for each in tagger.encode_batch(list(trees)))
    shared = len("old man the ") + 1
    np.testing.assert_array_equal(logits(decoder, first)[:shared], logits(decoder, second)[:shared])
    leaking = decoder.in_mode("conditional")
    assert np.abs(logits(leaking, first)[:shared] - logits(leaking, second)[:shared]).max() > 0.01


def test_causal_tags_are_those_of_reading_one_token_at_a_time(decoder):
    known, guess = TOKENS.copy(), jax.jit(TaggedDecoder.following)
    for place in range(1, len(known)):
        known[place] = guess(
            decoder, states(decoder, known)[:, place - 1 : place], known[None, place : place + 1]
        )[0, 0]
    assert len(set(per_token.get(known, "tags"))) > 2
    expected = losses(decoder.in_mode("conditional"), known)
    packed = scoring.score(decoder, [scoring.Request(tokens, 1) for tokens in (PARSED[:5], TOKENS, PARSED)])
    for each in packed:
        np.testing.assert_allclose(each.losses, expected[: len(each.losses)], atol=1e-4)


def test_generation_feeds_back_its_own_tags(decoder):
    prompts = [TOKENS[:7], TOKENS[:3]]
    for prompt, made in zip(prompts, generation.generate(decoder, prompts, 5, chunk=4), strict=True):
        whole = np.pad(np.concatenate([prompt, made]).astype(np.int32), (0, 7 - len(prompt)))
        assert logits(decoder, whole).argmax(axis=-1)[len(prompt) - 1 :][:5].tolist() == made


@jax.jit
def objectives(model, hidden, targets):
    """Each target's part in what training lowers, which is that sum's gradient with respect to the weights."""
    return jax.grad(lambda weights: model.objective(hidden, targets, weights))(
        np.ones(targets.shape, np.float32)
    )


def test_the_joint_model_sums_to_one_over_words_and_tags(decoder):
    every = per_token.join(np.repeat(np.arange(toys.VOCAB), 11), tags=np.tile(np.arange(11), toys.VOCAB))[
        None
    ]
    state, joint = np.repeat(states(decoder, PARSED)[:, 5:6], every.size, axis=1), decoder.in_mode("joint")
    found = objectives(joint, state, every)
    assert special.logsumexp(-np.asarray(found, float)) == pytest.approx(0, abs=1e-5)
    trained = objectives(decoder, states(decoder, PARSED)[:, :-1], PARSED[None, 1:])[0]
    np.testing.assert_allclose(losses(joint, PARSED), trained, atol=1e-4)
    assert (trained > losses(decoder.in_mode("conditional"), PARSED)).all()


def test_the_input_site_adds_both_vectors_to_tagged_tokens_alone():
    encoding, x = pe.SiPE(pe.Learned(5)), np.ones((1, 11, 6), np.float32)
    params = encoding.init_input(jax.random.key(0), model_dim=6)
    added = encoding.tag(params, x, np.arange(11)[None])[0] - x
    np.testing.assert_allclose(added[0], oracle.tag_vectors(params, np.arange(11)), atol=1e-6)


def test_layers_before_the_first_do_not_see_tags():
    model = toys.model(encoding="sipe(first_layer=2)", layers=2, attention="reference")
    with_tags, without = (
        [x.after for x in capture.layers(model, tokens[None])] for tokens in (PARSED, TOKENS)
    )
    np.testing.assert_array_equal(with_tags[0], without[0])
    assert np.abs(with_tags[1] - without[1]).max() > 0.01
    np.testing.assert_allclose(model.body.norm(with_tags[1]), states(model, PARSED), atol=1e-4)


@pytest.mark.parametrize(
    ("of", "causal", "in_logits"),
    [
        ("xl", True, True),
        ("t5", True, True),
        ("xl", False, False),
        ("rope", True, False),
        ("learned", True, False),
    ],
)
def test_the_default_site_is_the_papers_finding(of, causal, in_logits):
    body = (toys.model if causal else toys.encoder)(encoding=f"sipe(of={of})").body
    assert ("to_key" in body.stacks[0].attention.encoding.get_value()) == in_logits


def test_a_scaling_reaches_the_rope_within():
    assert rope.with_scaling(parse("sipe(of=rope)"), scaling := pe.scalings.Linear(2)).of.scaling == scaling


@pytest.mark.parametrize(
    ("encoding", "message"),
    [
        ("sipe(of=rope, site=multiplicative)", "no term"),
        ("sipe(site=input, first_layer=2)", "cannot apply at the input"),
        ("sipe(first_layer=3)", "more than 2 layers"),
        ("sipe(of=sipe)", "cannot wrap"),
        ("sipe+sipe(site=input)", "only one"),
        ("xl, sipe", "belongs in the first layer"),
        ("sipe(of=streams)", "must be alone"),
    ],
)
def test_mistakes(encoding, message):
    with pytest.raises(UserError, match=message):
        toys.model(encoding=encoding, layers=2)
