import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pe_jax as pe
from pe_jax import values
from pe_jax.errors import UserError
from pe_jax.models import assembly, capture, weights
from pe_jax.models.config import ModelConfig
from pe_jax.models.language import LanguageModel
from pe_jax.models.token_info import TokenInfo
from tests import toys

TOKENS = np.random.default_rng(0).integers(0, 256, (1, 12), np.int32)


def config(line, **options):
    return values.build(ModelConfig, {"encoding": line, "layers": 8} | options, "model.")


@pytest.mark.parametrize(
    ("line", "layers"),
    [
        ("3*rope+window(32), nope", ["RoPE+window(32)"] * 3 + ["NoPE"]),
        ("NoPE+swan, 3 * Window(1k) + rope(base=1e6)", ["NoPE+SwanScale"] + ["RoPE+window(1024)"] * 3),
        ("rope+chunk(8), llama4", ["RoPE+chunk(8)", "Llama4Scale"]),
        ("2*conv(4)", ["NoPE+conv(4)"]),
    ],
)
def test_a_line_gives_its_layers(line, layers):
    assert list(map(str, config(line).pattern(16))) == layers
    assert config(config(line).encoding) == config(line)


@pytest.mark.parametrize(
    ("line", "options", "message"),
    [
        ("2*rope, nope", {}, "repeats every 3 layers"),
        ("999999999*rope", {}, "repeats every 999999999 layers"),
        ("0*rope, nope", {}, "has no layers"),
        ("rope+window", {}, "must be a whole number"),
        ("conv(1)", {}, "must be 2 or more"),
        ("window(2)+window(3)", {}, "two of window"),
        ("rope+window(2)", {"window": 4}, "has a window of its own"),
    ],
)
def test_bad_lines(line, options, message):
    with pytest.raises(UserError, match=message):
        config(line, **options)


@pytest.mark.parametrize(
    ("line", "sees"),
    [
        ("window(3)", lambda t, s: t - s < 3),
        ("chunk(5)", lambda t, s: t // 5 == s // 5),
        ("chunk(5)+window(2)", lambda t, s: (t // 5 == s // 5) & (t - s < 2)),
        ("conv(4)+window(1)", lambda t, s: t - s < 4),
    ],
)
def test_which_tokens_can_move_which(line, sees):
    changed = np.where(np.eye(12, dtype=bool), 256, TOKENS)
    logits = np.asarray(toys.logits(toys.model(encoding=line), np.vstack([TOKENS, changed])))
    moved, (t, s) = np.abs(logits[1:] - logits[0]).max(axis=-1).T > 1e-5, np.indices((12, 12))
    np.testing.assert_array_equal(moved, (s <= t) & sees(t, s))


def test_a_convolution_is_a_weighted_sum_by_lag():
    (layer,) = capture.layers(toys.model(encoding="conv(3)"), TOKENS)
    conv, x = layer.block.convolution, np.asarray(layer.before[0], float)
    normed = x / np.sqrt((x**2).mean(-1, keepdims=True)) * np.asarray(conv.norm.scale)
    expected = [
        np.convolve(column, taps)[:12] for column, taps in zip(normed.T, np.asarray(conv.taps).T, strict=True)
    ]
    found = conv(layer.before, layer.kind, TokenInfo(layer.inputs.positions, None, True), None, None).output
    np.testing.assert_allclose(found[0].T, expected, atol=1e-5)


@pytest.mark.parametrize(
    ("line", "causal", "is_equivariant"),
    [("nope", False, True), ("nope", True, False), ("rope", False, False)],
)
def test_without_a_causal_mask_nope_is_permutation_equivariant(
    line, causal, is_equivariant, caplog, monkeypatch
):
    monkeypatch.setattr("logging.Logger.callHandlers", lambda self, record: caplog.records.append(record))
    shape = config(line, causal=causal, layers=2, width=16, init_scale=0.5)
    order = np.random.default_rng(0).permutation(12)
    plain, shuffled = jax.jit(lambda x: assembly.transformer(shape, 256, 12, jax.random.key(0))(x))(
        np.vstack([TOKENS, TOKENS[:, order]])
    )
    assert np.allclose(plain[order], shuffled, atol=1e-4) == is_equivariant
    assert any("cannot see the order" in record.getMessage() for record in caplog.records) == is_equivariant


def test_a_language_model_must_be_causal():
    with pytest.raises(UserError, match="must not see it"):
        LanguageModel(config("rope", causal=False), 256, 12, jax.random.key(0))


@pytest.mark.parametrize("line", ["learned+pope, t5+window(3)", "rope+chunk(4), fox"])
def test_a_factor_added_after_training_acts_as_if_it_were_in_the_config(line):
    model = toys.model(encoding=line, layers=2)
    plain = toys.logits(model, TOKENS)
    baked = toys.model(encoding=model.body.config.with_global("scale(factor=3)"), layers=2)
    baked = jax.tree.unflatten(
        jax.tree.structure(baked), list(map(jnp.asarray, weights.split(model)[1].values()))
    )
    assembly.add_to_global_layers(model.body, pe.logit_scales.ConstantScale(3))
    assert [kind.window is None for kind in model.body.pattern] == [
        "Scale" in str(k) for k in model.body.pattern
    ]
    np.testing.assert_allclose(toys.logits(model, TOKENS), toys.logits(baked, TOKENS), atol=1e-5)
    assert np.abs(toys.logits(model, TOKENS) - plain).max() > 0.01
