"""Layers that take their order from local mixing: delta rules, gated convolutions and Canon."""

import logging

import jax
import numpy as np
import pytest
from flax import nnx
from scipy import special

from pe_jax.encodings.logit_scales import SwanScale
from pe_jax.errors import UserError
from pe_jax.evaluation.analyses import distance, entropy, readout, samples
from pe_jax.evaluation.show import maps
from pe_jax.models import assembly, inheritance, pattern, precision, weights
from pe_jax.models.blocks import NO_CACHE
from pe_jax.models.config import ModelConfig
from pe_jax.models.decoding import beam
from pe_jax.models.generation import Reader
from pe_jax.models.heads.masked import MaskedModel
from pe_jax.models.heads.translator import Translator
from pe_jax.models.token_info import TokenInfo
from tests import toys

slow = pytest.mark.slow
TOKENS = np.random.default_rng(0).integers(0, 256, (2, 45), np.int32)
EVERY_KIND = (
    "delta(key_heads=2, value_dim=5)+canon(sites=AD), kda, gated_conv, lag_profile(extent=4)+hope+canon"
)
LINES = [
    EVERY_KIND,
    *(pytest.param(x, marks=slow) for x in ("delta", "kda", "gated_conv", "canon", "learned+delta")),
]


def hybrid(line, **options):
    return toys.model(encoding=line, layers=len(pattern.entries(line)), spread=0.3, **options)


@jax.jit
def states(model, tokens, segments):
    return model.body(tokens, segment_ids=segments)


@pytest.mark.parametrize("line", LINES)
def test_a_document_gives_the_same_alone_packed_padded_and_from_a_cache(line):
    model, length = hybrid(line, mlp="swiglu"), 36  # which is more than a chunk
    runs = [[(1, length), (0, 9)], [(0, 9), (1, length)], [(0, 2), (3, 4), (1, length), (2, 3)]]
    segments = np.array([np.repeat(*zip(*row, strict=True)) for row in runs], np.int32)
    tokens = np.random.default_rng(1).integers(0, 256, segments.shape, np.int32)
    tokens[segments == 1] = np.tile(TOKENS[0, :length], 3)
    whole = np.asarray(states(model, tokens, segments))
    alone = whole[0, :length]
    np.testing.assert_allclose(whole[segments == 1], np.tile(alone, (3, 1)), atol=1e-4, equal_nan=False)

    reader, edges = Reader(model.body, 2, 45), (7, 14, 15, 22, 29, 36, 37, 44)
    pieces = zip(np.split(tokens[:2], edges, 1), np.split(segments[:2] == 1, edges, 1), strict=True)
    decoded = np.hstack([reader.read(*piece) for piece in pieces])
    np.testing.assert_allclose(decoded[segments[:2] == 1], np.tile(alone, (2, 1)), atol=1e-4)


@slow
def test_bfloat16_follows_float32_and_keeps_its_state_in_float32():
    model = hybrid(EVERY_KIND)
    narrow = precision.held_in(model, "bfloat16")
    reader = Reader(narrow.body, 2, 45)
    decoded = np.hstack([reader.read(piece) for piece in np.split(TOKENS, [44], axis=1)])
    assert (decoded.dtype, reader.caches[0][0].mixer.state.dtype) == ("bfloat16", "float32")
    expected = np.asarray(states(model, TOKENS, None))
    assert np.linalg.norm(np.float32(decoded) - expected) < 0.05 * np.linalg.norm(expected)


def test_only_attention_has_a_cache_that_grows():
    body = hybrid("delta, kda, gated_conv+canon(sites=ACD), nope").body

    def sizes(capacity):
        caches = jax.eval_shape(lambda: body.empty_caches(2, capacity))
        return np.array([sum(x.size for x in jax.tree.leaves(cache)) for cache in caches])

    assert (sizes(1000) > sizes(10)).tolist() == [False, False, False, True]


def convolved(x, taps):
    """Of one sequence, [T, channels], in float64."""
    return np.array([sum(tap * x[t - lag] for lag, tap in enumerate(taps[: t + 1])) for t in range(len(x))])


def one_block(model):
    """Its only layer, and that layer's weights in float64."""
    block = jax.tree.map(lambda x: x[0], model.body.stacks[0])
    return block, {name: np.asarray(x, np.float64) for name, x in weights.split(block)[1].items()}


def normed(x, gain, epsilon=1e-6):
    return gain * x / np.sqrt(np.square(x).mean(axis=-1, keepdims=True) + epsilon)


def silu(x):
    return x * special.expit(x)


def canon_block(w, x):
    def canon(name, u):
        return u + convolved(u, w[f"canon.{name}.taps"])

    h = canon("mixer_input", normed(x, w["attention_norm.scale"]))
    q, k, v = (
        (h @ w[f"attention.{name}.kernel"]).reshape(len(x), -1, 6) for name in ("query", "key", "value")
    )
    q, k = normed(q, w["attention.query_norm.scale"]), normed(k, w["attention.key_norm.scale"])
    q, k, v = (
        canon(name, u.reshape(len(x), -1)).reshape(u.shape) for name, u in zip("qkv", (q, k, v), strict=True)
    )
    logits = np.einsum("thd,shd->hts", q, k.repeat(2, axis=1)) / 6**0.5
    attention = special.softmax(np.where(np.tri(len(x)), logits, -np.inf), axis=-1)
    x = (
        x
        + np.einsum("hts,shd->thd", attention, v.repeat(2, axis=1)).reshape(x.shape)
        @ w["attention.out.kernel"]
    )
    h = canon("mlp_input", normed(x, w["mlp_norm.scale"]))
    gate, up = (canon(name, h @ w[f"mlp.{name}.kernel"]) for name in ("gate", "up"))
    return x + (silu(gate) * up) @ w["mlp.down.kernel"]


def gated_conv_block(w, x):
    h = normed(x, w["attention_norm.scale"])
    b, c, u = (h @ w[f"attention.{name}.kernel"] for name in ("key", "query", "value"))
    x = x + (c * convolved(b * u, w["attention.conv.taps"])) @ w["attention.out.kernel"]
    h = normed(x, w["mlp_norm.scale"])
    return x + (silu(h @ w["mlp.gate.kernel"]) * (h @ w["mlp.up.kernel"])) @ w["mlp.down.kernel"]


@pytest.mark.parametrize(
    ("line", "formula", "options"),
    [("canon", canon_block, {"qk_norm": True}), ("gated_conv", gated_conv_block, {})],
)
def test_a_block_of_convolutions_matches_its_formula_and_its_slope(line, formula, options):
    model, rng = hybrid(line, mlp="swiglu", **options), np.random.default_rng(0)
    (block, w), kind = one_block(model), model.body.pattern[0]
    x, cotangent = rng.standard_normal((2, 1, 9, 24), np.float32)

    @jax.jit
    def both_passes(block):
        info = TokenInfo.from_segments(x)
        out, pull_back = jax.vjp(lambda block: block(x, kind, info, NO_CACHE, None).x, block)
        return out, weights.split(pull_back(cotangent)[0])[1]

    out, gradients = both_passes(block)
    np.testing.assert_allclose(out[0], formula(w, x[0]), atol=1e-5)
    direction = {name: rng.standard_normal(value.shape) for name, value in w.items()}
    ahead, behind = (formula({n: w[n] + step * direction[n] for n in w}, x[0]) for step in (1e-6, -1e-6))
    slope = np.vdot(ahead - behind, cotangent) / 2e-6
    assert sum(np.vdot(gradients[name], direction[name]) for name in w) == pytest.approx(slope, rel=1e-4)


@pytest.mark.peer
def test_kda_matches_kimi_linear():
    torch, kimi = (
        pytest.importorskip("torch"),
        pytest.importorskip("transformers.models.kimi_linear.modeling_kimi_linear"),
    )
    model = hybrid("kda(heads=3, key_dim=5)", norm_epsilon=0.01)
    block, w = one_block(model)
    config = kimi.KimiLinearConfig(hidden_size=24, linear_num_heads=3, linear_head_dim=5, rms_norm_eps=0.01)
    theirs = kimi.KimiLinearDeltaAttention(config, 0)
    linears = {"q_proj": "query", "k_proj": "key", "v_proj": "value", "b_proj": "beta", "o_proj": "out"}
    linears |= {"forget_gate.f_a_proj": "step_input", "forget_gate.f_b_proj": "step"}
    linears |= {"g_a_proj": "gate_input", "g_b_proj": "gate"}
    taps = np.hstack([w[f"attention.{name}_conv.taps"] for name in ("query", "key", "value")])
    tensors = {f"{name}.weight": w[f"attention.{ours}.kernel"].T for name, ours in linears.items()} | {
        "conv1d.weight": taps[::-1].T[:, None],
        "forget_gate.dt_bias": w["attention.step_bias"],
        "forget_gate.A_log": w["attention.log_rate"].reshape(1, 1, 3, 1),
        "o_norm.weight": w["attention.out_norm.scale"],
    }
    theirs.load_state_dict({name: torch.tensor(x.copy()) for name, x in tensors.items()})
    x = np.random.default_rng(0).standard_normal((2, 70, 24), np.float32)
    ours = jax.jit(
        lambda x: block.attention(x, model.body.pattern[0], TokenInfo.from_segments(x), None, None)
    )
    np.testing.assert_allclose(ours(x).output, theirs(torch.tensor(x)).detach(), atol=2e-5)


@slow
def test_beam_search_finds_the_likeliest_translation_of_two_tokens():
    """With a beam for every first token it is exhaustive, so each beam must have kept its own states."""
    line = "learned(length=3)+delta+canon(sites=AC), canon"
    config = ModelConfig(line, layers=2, width=16, heads=2, init_scale=0.5, tie_embeddings=False)
    model = Translator(config, 5, 3, jax.random.key(0))
    pairs = np.array([[first, second] for first in range(1, 5) for second in range(1, 5)], np.int32)
    texts = np.pad(pairs, [(0, 0), (1, 0)])  # every source, and every candidate for its translation

    @jax.jit
    def likelihoods(source):
        sources, is_real = jax.numpy.tile(source, (len(texts), 1)), np.ones_like(texts)
        info = TokenInfo.from_segments(texts)._replace(
            encoder_output=(model.encode(sources, is_real), is_real)
        )
        scores = jax.nn.log_softmax(model.logits(model.body.run(texts, info)[0]))
        return jax.numpy.take_along_axis(scores, np.roll(texts, -1, axis=1)[..., None], axis=2).sum(
            axis=(1, 2)
        )

    search = beam.Search(beams=16, penalty=20.0)  # which favours the longest
    expected = [pairs[np.argmax(likelihoods(source))].tolist() for source in texts]
    assert beam.translate(model, list(texts), 0, search) == expected


def test_analyses_of_attention_skip_the_layers_without_it_and_say_so(caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("pe_jax"), "propagate", True)
    loaded = toys.subject(hybrid("gated_conv, lag_profile(extent=4)"))
    sample = samples.Sample(TOKENS[:, :16], np.arange(2))
    for analysis in (entropy, distance, readout):
        caplog.clear()
        assert {row["layer"] for row in analysis.evaluate(loaded, sample)} == {1}
        assert "toy has no attention in these layers, which are skipped: 0." in caplog.text
    assert maps.of_text(loaded, "tide").layers == [1]
    with pytest.raises(UserError, match="none of these layers has attention"):
        maps.of_text(loaded, "tide", layers=[0])
    with pytest.raises(UserError, match="no layer with attention"):
        entropy.evaluate(toys.subject(hybrid("gated_conv")), sample)


@slow
def test_a_model_that_gains_canon_and_a_lag_profile_starts_as_it_was():
    plain, extended = hybrid("rope"), hybrid("rope+lag_profile+canon")
    structure, fresh = weights.split(extended)
    started = inheritance.overwritten(fresh, extended, weights.split(plain)[1], inheritance.places(plain))
    np.testing.assert_allclose(
        states(structure.merge(started), TOKENS, None), states(plain, TOKENS, None), atol=1e-5
    )


def test_a_factor_on_the_logits_reaches_only_attention():
    body = nnx.clone(hybrid("delta, lag_profile")).body
    assembly.add_to_global_layers(body, SwanScale())
    assert list(map(str, body.pattern)) == ["delta", "LagProfile+SwanScale"]
    assert body.config.with_global("temperature") == "delta, lag_profile+temperature"


def test_an_entry_reads_back_as_it_is_written():
    written = ", ".join(
        map(str, pattern.entries("3 * Delta(key_dim = 1k, conv=4), KDA, Canon(sites=ca)+rope"))
    )
    assert written == "3*delta(key_dim=1024), kda, rope+canon(sites=AC)"
    assert pattern.entries(written) == pattern.entries("3*delta(key_dim=1k), kda, canon(sites=CA)+rope")


@slow
@pytest.mark.parametrize(
    ("name", "options"),
    [
        (
            "delta",
            ["heads=2", "key_heads=2", "key_dim=4", "value_dim=4", "conv=3", "max_beta=2", "pre_norm=true"],
        ),
        ("gated_conv", ["size=2", "pre_norm=true"]),
        ("canon", ["size=2", "sites=A", "sites=B", "sites=C", "sites=D"]),
    ],
)
def test_every_option_changes_the_model(name, options):
    lines = [name, *(f"{name}({option})" for option in options)]
    models = (
        hybrid(line, block="output_norm") for line in [name, *lines]
    )  # the same line gives the same program
    programs = {states.lower(model, TOKENS[:, :1], None).as_text() for model in models}
    assert len(programs) == len(lines)


@pytest.mark.parametrize(
    ("line", "options", "message"),
    [
        ("delta+rope", {}, "acts in attention, which a layer of RoPE.delta does not have"),
        ("delta+window(4)", {}, "no window or chunk"),
        ("delta+kda", {}, "two of mixer"),
        ("kda+canon", {}, r"canon\(sites=ACD\)"),
        ("canon(sites=AE)", {}, "letters ABCD"),
        ("canon(4)", {}, "as name=value"),
        ("gated_conv(size=1)", {}, "from 2 to"),
        ("delta(key_heads=3)", {}, "heads=4 is not a multiple"),
        ("delta(max_beta=3)", {}, "at most 2"),
        ("delta(key_din=3)", {}, "did you mean 'delta.key_dim'"),
        ("delta, nope", {"window": (4, None)}, "that have no attention"),
        ("delta", {"qk_norm": True}, "model.qk_norm cannot apply"),
        ("delta, nope", {"causal": False, "kind": MaskedModel}, "needs model.causal=true"),
        ("canon", {"causal": False, "kind": MaskedModel}, "needs model.causal=true"),
    ],
)
def test_what_cannot_be_built_is_refused_by_name(line, options, message):
    with pytest.raises(UserError, match=message):
        hybrid(line, **options)
