"""The `output` hook and frozen parameters, through the two encodings in examples/encodings."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from scipy import special

import pe_jax as pe
from pe_jax.encodings.parse import parse
from pe_jax.evaluation.show import maps
from pe_jax.kernels.checks import contract, parity
from pe_jax.models import frozen
from pe_jax.models.token_info import TokenInfo
from tests import toys
from tests.kernels import cudnn_card
from tests.processes import ROOT

ROTATION = f"{ROOT}/examples/encodings/value_rotation.py:ValueRotation"
FOPE = f"{ROOT}/examples/encodings/fope.py:FoPE"


def rotated(x, steps):
    """In float64, by complex numbers."""
    half = x.shape[-1] // 2
    turned = (x[..., :half] + 1j * x[..., half:]) * np.exp(
        1j * steps[..., None] * 1e4 ** (-np.arange(half) / half)
    )
    return np.concatenate([turned.real, turned.imag], -1)


def test_each_value_arrives_rotated_by_its_distance_in_packed_rows():
    q, k, v = np.random.default_rng(0).standard_normal((3, 1, 9, 2, 6), np.float32)
    segments, positions = np.array([[1, 1, 1, 2, 2, 2, 2, 2, 0]]), np.array([[0, 1, 2, 0, 1, 2, 3, 4, 0]])
    encoding = parse(f"rope+{ROTATION}")

    @jax.jit
    def attend(q, k, v):
        values = encoding.value({}, pe.Layer(q, q, k, v, positions))
        return pe.attention(q, k, values, encoding=encoding, segment_ids=segments, is_causal=True)

    out, lags = np.asarray(attend(q, k, v)), np.arange(5)[:, None] - np.arange(5)
    for head in range(2):
        queries, keys, values = (x[0, 3:8, head] for x in (q, k, v))
        logits = (queries[:, None] * rotated(keys[None], -lags)).sum(-1) / 6**0.5
        weights = special.softmax(np.where(lags >= 0, logits, -np.inf), axis=1)
        expected = (weights[..., None] * rotated(values[None], -lags)).sum(1)
        np.testing.assert_allclose(out[0, 3:8, head], expected, atol=1e-5)
    assert not out[0, 8].any()


def test_the_flax_layer_rotates_values_and_results_by_the_same_positions():
    layer = pe.nnx.Attention(2, 8, encoding=parse(ROTATION), is_causal=True, rngs=nnx.Rngs(0))
    x, segments = (
        np.random.default_rng(0).standard_normal((1, 7, 8), np.float32),
        np.int32([[1, 1, 1, 2, 2, 2, 2]]),
    )
    packed, alone = jax.jit(lambda: (layer(x, segment_ids=segments), layer(x[:, 3:])))()
    np.testing.assert_allclose(packed[:, 3:], alone, atol=1e-5)


def test_rotated_values_keep_cudnn(monkeypatch):
    cudnn_card.install(monkeypatch, "NVIDIA H100 PCIe", "9.0", cuda=12_080)
    case = parity.Case(length=19, heads=4, kv_heads=2, dtype="bfloat16")
    assert parity.refusal(parse(f"rope+{ROTATION}"), "cudnn", case) is None


def test_rotated_values_decode_as_they_train():
    model, prompt = toys.model(encoding=f"rope+{ROTATION}+window(4)"), toys.document("a tide")
    tokens = prompt[None].astype(np.int32)

    @jax.jit
    def in_two_parts(model):
        caches, hidden = model.body.empty_caches(1, 7), None
        for part in (slice(0, 6), slice(6, 7)):
            positions = jnp.arange(7)[None, part]
            info = TokenInfo(positions, jnp.ones_like(positions), consecutive=False)
            hidden, caches = model.body.run(tokens[:, part], info, caches)
        return model.logits(hidden)

    np.testing.assert_allclose(in_two_parts(model), toys.logits(model, tokens)[:, -1:], atol=1e-4)


@dataclasses.dataclass(frozen=True)
class RotatedInAttend(pe.Encoding):
    def value(self, params, layer):
        return pe.rope(layer.v, layer.positions)

    def attend(self, params, call):
        out, lse = call.attention()
        return pe.rope(out, -call.positions), lse


def test_rotating_the_values_leaves_the_first_layers_maps_alone():
    tokens = toys.document("a tide")[None]
    plain = next(maps.by_layer(toys.model(encoding="nope"), tokens))
    for encoding in (ROTATION, f"{__file__}:RotatedInAttend"):
        np.testing.assert_allclose(
            next(maps.by_layer(toys.model(encoding=encoding), tokens)), plain, atol=1e-5
        )


@dataclasses.dataclass(frozen=True)
class Mixed(pe.Encoding):
    def init(self, key, **sizes):
        return dict.fromkeys(["frozen", "learned", "rounded", "unused", "both"], jnp.ones(()))

    def lag_bias(self, params, lag, context):
        fixed = jax.jit(jax.lax.stop_gradient)(params)
        slope = (
            fixed["frozen"]
            + params["learned"]
            + jnp.round(params["rounded"])
            + fixed["both"] * params["both"]
        )
        return -slope * jnp.abs(lag)


def test_only_a_parameter_that_is_read_under_stop_gradient_alone_is_frozen():
    _, of_layer = contract.frozen_parameters(Mixed(), contract.Sizes())
    assert [name for name, is_frozen in of_layer.items() if is_frozen] == ["frozen"]
    model = toys.model(encoding=f"t5+{FOPE}, nope", layers=2)
    names = {f"body.stacks.0.attention.encoding.1.{name}" for name in ("cos", "sin")}
    assert frozen.frozen_weights(model, 16) == names


@pytest.mark.slow
@pytest.mark.parametrize("optimizer", [None, optax.adamw(0.1, weight_decay=1)], ids=["built-in", "optax"])
def test_a_frozen_parameter_passes_the_contract_and_does_not_decay(tiny, tmp_path, optimizer):
    settings = dict(setting.split("=") for setting in tiny if "warmup" not in setting)
    settings |= {"model.encoding": f"t5+{FOPE}(noise=0)", "run_dir": str(tmp_path), "train.steps": 8}
    if optimizer is None:
        settings |= {"train.encoding_decay": 10, "train.warmup_steps": 2}
    pe.train(None, settings, optimizer=optimizer)
    coefficients = pe.runs.load(tmp_path, trust_code=True).params["body.stacks.0.attention.encoding.1.cos"]
    np.testing.assert_array_equal(coefficients[0], np.eye(2))
