import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pe_jax.encodings import ENCODINGS
from pe_jax.errors import UserError
from pe_jax.models import capture, language, weights
from pe_jax.models.config import ModelConfig
from pe_jax.models.language import LanguageModel
from pe_jax.models.token_info import TokenInfo
from tests import oracle, toys
from tests.kernels import mixes

VOCAB = 50
TOKENS = np.random.default_rng(0).integers(0, VOCAB, (2, 11), np.int32)


def build(**options):
    config = ModelConfig(**{"layers": 2, "width": 24, "heads": 4, "kv_heads": 2} | options)
    return lambda: LanguageModel(config, VOCAB, 11, jax.random.key(0))


def noisy(**options):
    """A model with weights large enough for every term to matter."""
    (structure, shapes), rng = weights.split(jax.eval_shape(build(**options))), np.random.default_rng(0)
    return structure.merge(
        {n: jnp.asarray(0.4 * rng.standard_normal(x.shape, np.float32)) for n, x in shapes.items()}
    )


@jax.jit
def logits(model, tokens, **options):
    return model.logits(model.body(tokens, **options))


@pytest.mark.parametrize("options", [{"mlp": "gelu"}, {"mlp": "swiglu", "tie_embeddings": False}])
def test_matches_a_transcription_with_an_encoding_and_a_window_for_each_layer(options):
    model = noisy(layers=4, encoding="rope, alibi", window=(3, None), **options)
    w = {name.removeprefix("body."): np.asarray(x, np.float64) for name, x in weights.split(model)[1].items()}

    def norm(x, scale):
        return x / np.sqrt((x**2).mean(-1, keepdims=True) + 1e-6) * scale

    x = w["embed.embedding"][TOKENS[0]]
    for repeat, place in np.ndindex(2, 2):
        own = {n.split(".", 2)[2]: a[repeat] for n, a in w.items() if n.startswith(f"stacks.{place}")}
        h, encoding = norm(x, own["attention_norm.scale"]), ENCODINGS[["rope", "alibi"][place]]()
        q, k, v = ((h @ own[f"attention.{n}.kernel"]).reshape(11, -1, 6) for n in ("query", "key", "value"))
        heads = oracle.attention(encoding, {}, h, q, k, v, range(11), causal=True, window=[3, None][place])
        x = x + heads.reshape(11, -1) @ own["attention.out.kernel"]
        h = norm(x, own["mlp_norm.scale"])
        up = h @ own["mlp.up.kernel"]
        if options["mlp"] == "gelu":
            up = up * (1 + np.tanh(np.sqrt(2 / np.pi) * (up + 0.044715 * up**3))) / 2
        else:
            up = up * (gate := h @ own["mlp.gate.kernel"]) / (1 + np.exp(-gate))
        x = x + up @ own["mlp.down.kernel"]
    expected = norm(x, w["norm.scale"]) @ w.get("unembed.embedding", w["embed.embedding"])[:VOCAB].T
    np.testing.assert_allclose(logits(model, TOKENS)[0], expected, atol=1e-4)


def test_at_one_seed_all_encodings_share_their_other_weights():
    plain = weights.split(jax.jit(build(encoding="nope"))())[1]
    mixed = weights.split(jax.jit(build(encoding="learned+pope(phase_init=uniform), fox"))())[1]
    for name, x in plain.items():
        layers = [mixed[name.replace("stacks.0", f"stacks.{n}")] for n in range(2)]
        np.testing.assert_array_equal(x, np.concatenate(layers) if "stacks" in name else mixed[name])


@pytest.mark.parametrize("encoding", ["learned+fox", "fire", "t5+pope", "conv(3), rope+chunk(3)"])
def test_packed_documents_neither_see_each_other_nor_know_their_place(encoding):
    model, segments = noisy(encoding=encoding), np.array([[1] * 4 + [2] * 7] * 2)
    alone = logits(model, np.roll(TOKENS, -4, axis=1), segment_ids=np.ones_like(segments))
    np.testing.assert_allclose(logits(model, TOKENS, segment_ids=segments)[:, 4:], alone[:, :7], atol=1e-4)


def test_dropout_needs_a_key():
    model, key = noisy(dropout=0.5, layers=1), jax.random.key(0)
    np.testing.assert_array_equal(logits(model, TOKENS), logits(noisy(layers=1), TOKENS))
    assert np.abs(logits(model, TOKENS, key=key) - logits(model, TOKENS)).max() > 0.1


def test_attention_dropout_needs_a_key():
    model = noisy(attention_dropout=0.5, layers=1)
    np.testing.assert_array_equal(logits(model, TOKENS), logits(noisy(layers=1), TOKENS))
    assert np.abs(logits(model, TOKENS, key=jax.random.key(0)) - logits(model, TOKENS)).max() > 0.1


@pytest.mark.parametrize("qk_norm", [True, "whole"])
def test_norms_a_cap_and_sinks_match_a_transcription(qk_norm):
    model = noisy(layers=1, encoding="nope", qk_norm=qk_norm, attention_soft_cap=0.3, sinks=True)
    layer = jax.tree.map(lambda x: x[0], model.body.stacks[0].attention)
    w = {name: np.asarray(x, np.float64) for name, x in weights.split(layer)[1].items()}
    x = np.random.default_rng(0).standard_normal((2, 11, 24), np.float32)
    inputs = {"sink_logits": w["sinks"], "v": (x @ w["value.kernel"]).reshape(2, 11, 2, 6)}
    for name, heads in (("query", 4), ("key", 2)):
        y = (x @ w[f"{name}.kernel"]).reshape(2, 11, 1 if qk_norm == "whole" else heads, -1)
        y = y / np.sqrt((y**2).mean(-1, keepdims=True) + 1e-6) * w[f"{name}_norm.scale"]
        inputs[name[0]] = y.reshape(2, 11, heads, 6)
    heads = mixes.expected(inputs, {"is_causal": True, "soft_cap": 0.3}, inputs["q"], inputs["q"][..., 0])[
        "out"
    ]

    info, kind = TokenInfo.from_segments(x), model.body.pattern[0]
    found, _, projected = jax.jit(lambda x: layer(x, kind, info, None, None))(x)
    np.testing.assert_allclose(found, heads.reshape(2, 11, -1) @ w["out.kernel"], atol=1e-5)

    captured = capture.Captured(0, kind, types.SimpleNamespace(attention=layer), x, x, projected, False)
    ((_, shares),) = captured.attention(np.arange(11), with_sinks=True)
    np.testing.assert_allclose(
        np.einsum("bhts,bshd->bthd", shares, inputs["v"].repeat(2, axis=2)), heads, atol=1e-5
    )


def test_remat_chunking_and_the_cpus_products_change_no_gradient(monkeypatch):
    def gradients(**options):
        loss = jax.value_and_grad(lambda model: jnp.sin(model.losses(model.body(TOKENS), TOKENS[::-1])).sum())
        return jax.tree.leaves(jax.jit(loss)(noisy(**options)))

    tuned = gradients()
    monkeypatch.setattr(language, "_LOGITS_AT_ONCE", 1000)
    monkeypatch.setattr("pe_jax.models.cpu.is_target", lambda: False)
    for got, want in zip(gradients(remat=True), tuned, strict=True):
        np.testing.assert_allclose(got, want, atol=1e-4 * np.abs(want).max())


def test_a_uniform_model_scores_the_vocabulary_size():
    model = noisy()
    np.testing.assert_allclose(np.exp(model.losses(jnp.zeros((2, 11, 24)), TOKENS)), VOCAB, rtol=1e-5)


def test_the_loss_never_holds_length_times_vocabulary():
    length, vocab = 16_384, 50_000
    model = jax.eval_shape(lambda: LanguageModel(ModelConfig(width=32), vocab, length, jax.random.key(0)))
    inputs = jax.ShapeDtypeStruct((1, length, 32), jnp.float32), jax.ShapeDtypeStruct((1, length), jnp.int32)
    compiled = jax.jit(jax.grad(lambda model, *x: model.losses(*x).sum())).lower(model, *inputs).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 4 * length * vocab / 8


def test_the_program_does_not_grow_with_depth():
    def size(layers):
        model = jax.eval_shape(
            build(layers=layers, encoding="rope, rope, pope, nope", window=(4, 4, 4, None))
        )
        return logits.lower(model, TOKENS).as_text().count("\n")

    assert size(12) == size(48)


def test_bfloat16_computes_in_bfloat16_on_float32_weights():
    model = noisy(dtype="bfloat16")
    assert {x.dtype.name for x in jax.tree.leaves(jax.eval_shape(build(dtype="bfloat16")))} == {"float32"}
    assert jax.eval_shape(lambda model: model.body(TOKENS), model).dtype == jnp.bfloat16
    np.testing.assert_allclose(logits(model, TOKENS), logits(noisy(), TOKENS), atol=0.15)


def test_flops_agree_with_the_compiler():
    model = jax.eval_shape(build(layers=1, width=256, mlp="swiglu", encoding="nope"))
    counted = logits.lower(model, TOKENS).compile().cost_analysis()["flops"]
    assert model.flops_per_token(11) * TOKENS.size == pytest.approx(counted, rel=0.07)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"width": 25}, "not a multiple of model.heads"),
        ({"kv_heads": 3}, "not a multiple of model.kv_heads"),
        ({"encoding": "rope, rope, nope"}, "repeats every 3 layers"),
        ({"encoding": "rope, learned"}, "first layer"),
        ({"encoding": "learned(length=10)"}, "position 10 is past the end"),
        ({"window": (0,)}, "must be positive"),
    ],
)
def test_bad_shapes_are_explained(options, message):
    with pytest.raises(UserError, match=message):
        jax.eval_shape(lambda: build(**options)().body(TOKENS))


@pytest.mark.parametrize(
    "change",
    [
        *({name: 2**20} for name in ("layers", "width", "heads", "head_dim", "mlp_width")),
        {"window": (10**10,)},
        *({"encoding": f"rope+{name}(1e10)"} for name in ("window", "chunk", "conv")),
    ],
    ids=str,
)
def test_absurd_sizes_are_refused_with_the_limit(change):
    with pytest.raises(UserError, match=r"at most [\d,]+, not"):
        ModelConfig(**change)


def test_what_padding_holds_reaches_no_token():
    model, segments = toys.model(encoding="learned+fox+swan", layers=2), np.array([[0, 0, 1, 1, 1, 0]])

    @jax.jit
    def states(model, junk):
        tokens = positions = jnp.where(segments, np.arange(6), junk)
        return model.body(tokens, segment_ids=segments, positions=positions)

    np.testing.assert_array_equal(states(model, -(10**6)), states(model, 3))
    assert np.isfinite(states(model, -(10**6))).all()
