"""The lag profile's two regions, and HoPE's slow pairs. `test_contract.py` checks both formulas."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pe_jax as pe
from pe_jax.config import loading
from pe_jax.encodings.parse import parse
from pe_jax.kernels import dispatch
from pe_jax.models import pattern
from pe_jax.models.hf.families import rotary


def example(encoding, length):
    rng = np.random.default_rng(0)
    x, (q, k, v) = (
        rng.standard_normal((1, length, 6), np.float32),
        rng.standard_normal((3, 1, length, 2, 8), np.float32),
    )
    shapes = jax.eval_shape(lambda: encoding.init(jax.random.key(0), num_heads=2, head_dim=8, model_dim=6))
    return jax.tree.map(lambda p: 0.5 * rng.standard_normal(p.shape, np.float32), shapes), x, q, k, v


def attend(encoding, params, x, q, k, v, **options):
    side, kv_side, _ = encoding.prepare(params, pe.Layer(x, q, k, v, jnp.arange(x.shape[1])[None]))
    return pe.attention(
        q, k, v, encoding=encoding, params=params, side=side, kv_side=kv_side, is_causal=True, **options
    )


@pytest.mark.parametrize(
    ("extent", "options"),
    [
        (40, {}),
        pytest.param(150, {"window": 60}, marks=pytest.mark.slow),
        pytest.param(9, {"key_start": 5}, marks=pytest.mark.slow),
    ],
)
def test_the_two_regions_are_one_softmax_with_a_dense_bias(extent, options):
    """Over several tiles, in values and gradients, and joined to an encoding that must act in both."""
    joined, length = pe.Compose(pe.LagProfile(extent, rank=3), pe.RoPE()), 300
    lag = np.arange(length)[:, None] - np.arange(length)

    def dense(params, x, q, k, v):
        curves = jnp.where(lag < extent, params["0"]["profiles"][:, lag.clip(0, extent - 1)], 0)
        bias = jnp.einsum("btm,mhr,rts->bhts", x, params["0"]["weight"], curves)
        return pe.attention(
            q, k, v, encoding=pe.RoPE(), bias=bias, is_causal=True, implementation="reference", **options
        )

    def both_passes(function):
        out, pull_back = jax.vjp(function, *example(joined, length))
        return jax.tree.leaves((out, pull_back(jnp.cos(out))))

    ours = jax.jit(lambda: both_passes(lambda *arrays: attend(joined, *arrays, **options)))()
    for actual, expected in zip(ours, jax.jit(lambda: both_passes(dense))(), strict=True):
        np.testing.assert_allclose(actual, expected, atol=2e-5 * np.abs(expected).max())


def test_all_but_the_band_is_a_plain_call_of_nope():
    encoding = pe.LagProfile(extent=5)
    with dispatch.recording() as choices:
        jax.eval_shape(lambda *arrays: attend(encoding, *arrays), *example(encoding, 20))
    band, rest = choices
    assert (band.options.window, rest.options.encoding) == (5, pe.NoPE())
    assert not jax.tree.leaves((rest.operands.params, rest.operands.rows.side))


def test_a_walk_cannot_be_split_into_regions():
    encoding = parse("lag_profile+cope")
    with pytest.raises(pe.UserError, match="splits attention"):
        jax.eval_shape(lambda *arrays: attend(encoding, *arrays), *example(encoding, 20))


@pytest.mark.peer
def test_the_bias_is_inklings():
    torch, inkling = (
        pytest.importorskip("torch"),
        pytest.importorskip("transformers.models.inkling.modeling_inkling"),
    )
    encoding, places = pe.LagProfile(extent=7, rank=3), torch.arange(20)
    params, x, q, k, v = example(encoding, 20)
    theirs = inkling.InklingRelativeLogits(3, 7)
    theirs.load_state_dict({"proj": torch.tensor(params["profiles"])})
    bias = theirs(torch.tensor(np.tensordot(x, params["weight"], 1)), places, places).detach().numpy()
    expected = pe.attention(q, k, v, bias=bias, is_causal=True, implementation="reference")
    np.testing.assert_allclose(
        attend(encoding, params, x, q, k, v, implementation="reference"), expected, atol=1e-5
    )


@pytest.mark.parametrize(
    ("width", "length", "slow"), [(64, 4096, 9), (64, 1024, 14), (32, 128, 10), (16, 128, 5)]
)
def test_hope_is_p_rope_at_its_training_length_whatever_it_reads_later(width, length, slow):
    hope, pairs = pe.HoPE().at_length(length).at_length(64 * length), width // 2
    p_rope = pe.RoPE(scaling=pe.scalings.Proportional(keep=1 - slow / pairs))
    np.testing.assert_array_equal(hope.frequencies(pairs), p_rope.frequencies(pairs))
    exported = rotary.standard(hope, width)
    assert type(exported) is pe.RoPE
    np.testing.assert_array_equal(exported.frequencies(pairs), p_rope.frequencies(pairs))


@pytest.mark.slow
def test_a_run_that_goes_on_at_another_length_keeps_hopes(tiny, tmp_path):
    assert pattern.trained_at("self_extend(of=hope)+swan, hope(length=8)", 64) == (
        "self_extend(of=hope(length=64))+swan, hope(length=8)"
    )
    settings = dict(setting.split("=") for setting in tiny) | {"model.encoding": "hope", "train.steps": 2}
    pe.train(None, settings | {"train.warmup_steps": 1, "run_dir": str(tmp_path / "run")})
    (config,) = loading.load([f"init_from={tmp_path / 'run'}", "train.length=64"]).runs
    assert config.model.pattern(64)[0].encoding == pe.HoPE(length=16)
