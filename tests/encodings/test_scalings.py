import contextlib
import copy
import dataclasses
import math

import jax
import numpy as np
import pytest

import pe_jax as pe
from pe_jax.encodings import hf_types, parse
from pe_jax.errors import UserError
from pe_jax.kernels.checks import parity

S = pe.scalings
BASE, PAIRS, ORIGINAL = 500.0, 6, 200
SHORT, LONG = (1.0, 1.1, 1.2, 1.3, 1.4, 1.5), (1.0, 2.0, 3.0, 4.0, 5.0, 6.0)

SCALINGS = {
    "linear": S.Linear(4),
    "ntk": S.NTK(4),
    "dynamic": S.DynamicNTK(4, ORIGINAL),
    "yarn": S.YaRN(4, ORIGINAL),
    "llama3": S.Llama3(4, ORIGINAL),
    "longrope": S.LongRoPE(4, ORIGINAL, SHORT, LONG),
    "proportional": S.Proportional(0.6),
}


def formula(name, i, n):
    """Pair i's frequency and the amplitude for a sequence of n tokens, as the papers write them."""
    r, s = 2 * PAIRS, 4
    w = BASE ** (-2 * i / r)
    if name in ("ntk", "dynamic"):
        stretch = s if name == "ntk" else s * max(n, ORIGINAL) / ORIGINAL - (s - 1)
        return (BASE * stretch ** (r / (r - 2))) ** (-2 * i / r), 1
    if name == "yarn":
        fast, slow = (r * math.log(ORIGINAL / (2 * math.pi * b)) / (2 * math.log(BASE)) for b in (32, 1))
        low, high = max(math.floor(fast), 0), min(math.ceil(slow), r - 1)
        g = min(max((i - low) / (high - low), 0), 1)
        return (1 - g) * w + g * w / s, 1 + 0.1 * math.log(s)
    if name == "llama3":
        wavelength = 2 * math.pi / w
        u = (ORIGINAL / wavelength - 1) / (4 - 1)
        return w if wavelength < ORIGINAL / 4 else w / s if wavelength > ORIGINAL else (
            1 - u
        ) * w / s + u * w, 1
    if name == "longrope":
        return w / (LONG if n > ORIGINAL else SHORT)[i], math.sqrt(1 + math.log(s) / math.log(ORIGINAL))
    return w / s if name == "linear" else w * (i < 3), 1


def test_every_scaling_is_tested():
    assert {name: type(scaling) for name, scaling in SCALINGS.items()} == S.SCALINGS


@pytest.mark.parametrize("length", [ORIGINAL, ORIGINAL + 1, 2**20])
@pytest.mark.parametrize("name", SCALINGS)
def test_rotation_follows_the_formula_and_leaves_the_other_channels_alone(name, length, strict):
    x, positions = (
        np.random.default_rng(0).standard_normal((3, 2, 16), np.float32),
        np.array([0, 7, length - 1]),
    )
    expected = x.astype(np.float64)
    for (t, position), i in ((place, i) for place in enumerate(positions) for i in range(PAIRS)):
        frequency, amplitude = formula(name, i, length)
        turned = amplitude * (x[t, :, i] + 1j * x[t, :, i + PAIRS]) * np.exp(1j * position * frequency)
        expected[t, :, i], expected[t, :, i + PAIRS] = turned.real, turned.imag
    actual = pe.rope(x, positions, base=BASE, fraction=0.75, scaling=SCALINGS[name].at_length(length))
    np.testing.assert_allclose(actual, expected, atol=5e-6)


def test_yarns_factor_reaches_the_logits_squared():
    q = np.random.default_rng(0).standard_normal((1, 1, 1, 12), np.float32)
    _, lse = pe.attention(q, q, q, encoding=pe.RoPE(scaling=SCALINGS["yarn"]), return_lse=True)
    assert lse.item() == pytest.approx((1 + 0.1 * math.log(4)) ** 2 * (q**2).sum() / math.sqrt(12), rel=1e-5)


@pytest.mark.parametrize("implementation", ["xla", "tpu", "gpu"])
def test_every_implementation_runs_a_scaling(implementation):
    encoding = pe.RoPE(fraction=0.5, scaling=S.YaRN(4, 32))
    case = parity.Case(length=128, batch=1, heads=2, kv_heads=1, head_dim=64)
    case = dataclasses.replace(case, dtype="float16" if implementation == "gpu" else "float32")
    if reason := parity.refusal(pe.RoPE(), implementation, case, interpret=implementation != "xla"):
        pytest.skip(reason)
    assert not parity.mismatches(encoding, implementation, case, interpret=implementation != "xla")


@pytest.mark.parametrize(
    "scaling", [SCALINGS["dynamic"], SCALINGS["longrope"], S.YaRN(original_length=ORIGINAL)]
)
def test_a_scaling_that_follows_the_length_remembers_none_and_is_not_outrun(scaling):
    encoding, x = pe.RoPE(scaling=scaling), np.ones((1, ORIGINAL + 1, 1, 12), np.float32)
    assert encoding.at_length(900).at_length(300) == encoding.at_length(300) != encoding.at_length(5)
    with pytest.raises(UserError, match="position 200 is past the end"):
        pe.attention(x, x, x, encoding=encoding)
    with pytest.raises(UserError, match="position 200 is past the end"):
        pe.rope(x, np.arange(ORIGINAL + 1), scaling=scaling)
    jax.eval_shape(lambda: pe.attention(x, x, x, encoding=encoding.at_length(ORIGINAL + 1)))


@pytest.mark.parametrize("kind", [S.Linear, S.NTK, S.YaRN, S.Llama3])
def test_without_a_factor_the_length_sets_it(kind):
    free, fixed = kind(original_length=ORIGINAL), kind(3, ORIGINAL)
    np.testing.assert_array_equal(free.at_length(600).frequencies(BASE, 6), fixed.frequencies(BASE, 6))
    assert (free.at_length(600).amplitude, free.at_length(50).amplitude) == (fixed.amplitude, 1)
    np.testing.assert_array_equal(free.at_length(50).frequencies(BASE, 6), BASE ** (-np.arange(6) / 6))


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("yarn", {"beta_fast": 4.0}),
        ("yarn", {"beta_slow": 4.0}),
        ("yarn", {"truncate": False}),
        ("yarn", {"attention_factor": 2.0}),
        ("llama3", {"low_freq_factor": 2.0}),
        ("llama3", {"high_freq_factor": 9.0}),
        ("longrope", {"attention_factor": 2.0}),
        ("proportional", {"factor": 2.0}),
    ],
)
def test_no_option_is_ignored(name, change):
    both = SCALINGS[name], dataclasses.replace(SCALINGS[name], **change)
    assert len({(*scaling.frequencies(BASE, PAIRS), scaling.amplitude) for scaling in both}) == 2


@pytest.mark.parametrize("scaling", SCALINGS.values())
def test_text_gives_the_scaling_back(scaling):
    encoding = pe.Compose(pe.ALiBi(), pe.RoPE(BASE, scaling=scaling))
    assert parse.parse(parse.canonical(parse.unparse(encoding))) == encoding


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("yarm(factor=2)", "did you mean 'yarn'"),
        ("yarn(factor=2)", "needs original_length"),
        ("linear", "or a factor"),
        ("linear(factor=0)", "must be positive"),
        ("linear(factr=2)", "did you mean 'linear.factor'"),
        ("linear(factor=2, length=9)", "cannot be set"),
        ("longrope(original_length=8k)", "needs short_factor"),
        ("llama3(factor=8, original_length=8k, low_freq_factor=4)", "low_freq_factor < high_freq_factor"),
        ("evil.py:Scaling", "cannot read the"),
    ],
)
def test_bad_text_is_explained(text, message):
    with pytest.raises(UserError, match=message):
        parse.parse(f"rope(scaling={text})")


MODEL = {"hidden_size": 48, "num_attention_heads": 4, "max_position_embeddings": 800}
FIRST = {"original_max_position_embeddings": ORIGINAL}
YARN = {"rope_type": "yarn", "factor": 4.0} | FIRST
HF_SCALINGS = [
    ({"rope_type": "default"}, None),
    ({"rope_type": "linear", "factor": 4.0}, S.Linear(4)),
    ({"type": "dynamic", "factor": 4.0}, S.DynamicNTK(4, 800)),
    (YARN, S.YaRN(4, ORIGINAL)),
    ({"rope_type": "yarn", "factor": 4.0}, S.YaRN(4, 800)),
    (YARN | {"beta_fast": 8.0, "beta_slow": 2.0, "truncate": False}, S.YaRN(4, ORIGINAL, 8, 2, False)),
    (YARN | {"attention_factor": 1.5}, S.YaRN(4, ORIGINAL, attention_factor=1.5)),
    (YARN | {"mscale": 0.7, "mscale_all_dim": 0.7}, S.YaRN(4, ORIGINAL, attention_factor=1)),
    (YARN | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}, S.Llama3(4, ORIGINAL)),
    ({"type": "longrope", "short_factor": [*SHORT], "long_factor": [*LONG]} | FIRST, SCALINGS["longrope"]),
    ({"rope_type": "proportional", "partial_rotary_factor": 0.6}, S.Proportional(0.6)),
]


def schemas(settings):
    return [
        MODEL | {"rope_theta": BASE, "rope_scaling": settings},
        MODEL | {"rope_parameters": settings | {"rope_theta": BASE}},
    ]


@pytest.mark.parametrize(("settings", "scaling"), HF_SCALINGS)
def test_both_schemas_are_read(settings, scaling):
    for config in schemas(settings):
        untouched = copy.deepcopy(config)
        assert pe.RoPE.from_hf(config) == pe.RoPE(BASE, scaling=scaling)
        assert config == untouched


def test_settings_outside_the_scaling():
    assert pe.RoPE.from_hf({"rotary_emb_base": 5, "rotary_pct": 0.25}) == pe.RoPE(5, fraction=0.25)
    assert pe.RoPE.from_hf({"model_type": "cohere", "rope_theta": 5}).layout == "interleaved"
    assert (
        pe.RoPE.from_hf(
            MODEL | {"rope_scaling": YARN, "original_max_position_embeddings": 99}
        ).scaling.original_length
        == 99
    )
    by_layer = {
        "rope_parameters": {"full_attention": {"rope_theta": 7}, "sliding_attention": {"rope_theta": 5}}
    }
    for config in (by_layer, {"text_config": {"rope_theta": 7, "rope_local_base_freq": 5}}):
        assert [
            pe.RoPE.from_hf(config, layer_type=f"{kind}_attention").base for kind in ("full", "sliding")
        ] == [7, 5]
        with pytest.raises(UserError, match="pass layer_type"):
            pe.RoPE.from_hf(config)


@pytest.mark.parametrize(
    ("model_type", "layout", "fraction"),
    [
        ("ernie4_5_moe", "interleaved", 1),
        ("cohere2_moe", "interleaved", 1),
        ("moonshine", "interleaved", 0.9),
        ("nanochat", "half_swapped", 1),
        ("glm4", "interleaved", 0.5),
        ("phi", "half", 0.5),
        ("nemotron", "half", 0.5),
        ("stablelm", "half", 0.25),
    ],
)
def test_the_model_type_gives_what_the_config_leaves_out(model_type, layout, fraction):
    assert pe.RoPE.from_hf({"model_type": model_type, "rope_theta": 5}) == pe.RoPE(5, layout, fraction)


def test_an_unknown_model_type_takes_the_layout_that_it_is_given():
    config = {"model_type": "next_years", "rope_theta": 5, "partial_rotary_factor": 0.5}
    assert pe.RoPE.from_hf(config, layout="interleaved") == pe.RoPE(5, "interleaved", 0.5)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"rope_scaling": {"rope_type": "axial"}}, "axial"),
        ({"rope_scaling": {"rope_type": "default", "mrope_section": [2, 2]}}, "mrope_section"),
        ({"rope_scaling": {"rope_type": "linear"}}, "needs a factor"),
        ({"rope_scaling": "yarn"}, "must be an object"),
        ({"rope_theta": "large"}, "rope_theta must be a number"),
        ({"model_type": "gpt2"}, "'gpt2' has no rope_theta"),
        ({"model_type": "deepseek_v3", "rope_theta": 5}, "deepseek_v3"),
        ({"alibi": True}, "alibi"),
        ({"model_type": "next_years", "rope_theta": 5}, "pass layout="),
        ({"model_type": "next_years", "text_config": {"rope_theta": 5}}, "pass layout="),
        ({"model_type": "llama", "partial_rotary_factor": 0.5}, "whose code always uses 1.0"),
        ({"model_type": "olmo3", "rope_theta": 5, "rope_scaling": YARN}, "leaves part of its RoPE"),
    ],
)
def test_what_cannot_be_expressed_is_refused_by_name(config, message):
    with pytest.raises(UserError, match=message):
        pe.RoPE.from_hf(config)


@pytest.mark.peer
@pytest.mark.parametrize(
    "settings", [*(pair[0] for pair in HF_SCALINGS), YARN | {"mscale": 1.0, "mscale_all_dim": 0.5}]
)
def test_agrees_with_transformers(settings):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    llama = transformers.models.llama.modeling_llama
    for config, length in ((config, n) for config in schemas(settings) for n in (ORIGINAL, 1000)):
        x = np.random.default_rng(0).standard_normal((1, 3, 2, 12), np.float32)
        positions, theirs = np.array([[0, 7, length - 1]]), torch.tensor(x)
        rotary = llama.LlamaRotaryEmbedding(transformers.LlamaConfig(**copy.deepcopy(config)))
        expected, _ = llama.apply_rotary_pos_emb(
            theirs, theirs, *rotary(theirs, torch.tensor(positions)), unsqueeze_dim=2
        )
        ours = pe.RoPE.from_hf(config).at_length(length)
        np.testing.assert_allclose(
            pe.rope(x, positions, base=ours.base, scaling=ours.scaling), expected, atol=2e-4
        )


@pytest.mark.peer
@pytest.mark.filterwarnings("ignore")  # of the hundreds of files of transformers that this imports
def test_every_rotary_model_type_in_transformers_is_matched_or_refused():
    pytest.importorskip("torch"), pytest.importorskip("transformers")
    from tests import rotary

    def ours(config, layer_type):
        with contextlib.suppress(UserError):
            return pe.RoPE.from_hf(config, layer_type=layer_type)

    matched, wrong = set(), []
    for name in rotary.types():
        for number, config in enumerate(rotary.forms(name)):
            if name not in hf_types.LAYOUTS:  # one that wraps a text model is tested under that one's type
                assert "text_config" in config or not (
                    ours(config, None) or ours(config, "full_attention")
                ), name
                break
            try:
                theirs = rotary.queries(config)
            except Exception:  # of many kinds, for a config that its own model cannot run
                assert number > 0, name
                continue
            for layer_type, q in theirs.items():
                if (rope := ours(config, layer_type)) is None:
                    assert number > 0 or (q == q[0]).all(), name
                    continue
                if int(q.shape[1] * rope.fraction) % 2:  # which `pe.rope` refuses
                    continue
                turned = pe.rope(q[[0] * len(q), None], rotary.POSITIONS, **vars(rope))[:, 0]
                gain = rope.scaling.amplitude if rope.scaling else 1  # which position 0 has already had once
                is_right = np.allclose(turned / gain, q, atol=1e-4)
                matched.add(name) if is_right else wrong.append((name, number, layer_type))
    assert not wrong
    assert matched == hf_types.LAYOUTS.keys()
