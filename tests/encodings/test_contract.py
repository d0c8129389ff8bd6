"""One suite for every encoding: its formula against the oracle, and the contract."""

import dataclasses
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pe_jax as pe
from pe_jax.encodings import ENCODINGS
from pe_jax.encodings.nope import in_attention
from pe_jax.encodings.parse import parse
from pe_jax.kernels.checks import contract
from tests import oracle, toys
from tests.encodings import walks

VARIANTS = [
    "rope(layout=interleaved, base=500)",
    "rope(fraction=0.5)",
    "rope(layout=interleaved, fraction=0.5)",
    "pope(phase_init=uniform, base=500)",
    "pope(magnitude=relu)",
    "pope(magnitude=identity, phase=false)",
    "t5(num_buckets=8, max_distance=20)",
    "kerple(form=power)",
    "xpos(scale_base=16, base=500)",
    "fire(threshold=40, hidden=5)",
    "shaw(left=9, right=4)",
    "hope(length=40, base=500)",
    "lag_profile(extent=70, rank=3)",
    "swan(base=7.5)",
    "llama4(original_length=20, factor=0.5)",
    "xl(width=6, base=50)",
    "sipe(of=xl(width=10), site=additive)",
    "sipe(of=rope, site=key_value)",
    "sipe(of=t5)",
    "sipe(of=alibi)",
]


@pytest.mark.parametrize("name", [*ENCODINGS, *VARIANTS])
def test_matches_its_formula(name, strict):
    encoding, rng = parse(name), np.random.default_rng(0)
    causal = encoding.causal_only or name in ("pope", "t5")
    shapes = (1, 13, 8), (1, 13, 6, 12), (1, 13, 2, 12), (1, 13, 2, 12 if "key_value" in name else 5)
    x, q, k, v = (rng.standard_normal(shape, np.float32) for shape in shapes)
    positions = np.cumsum(rng.integers(1, 25, (1, 13), np.int32), axis=1, dtype=np.int32)
    params = encoding.init(jax.random.key(0), num_heads=6, head_dim=12, model_dim=8)
    params = jax.tree.map(lambda p: np.asarray(p) + 0.5 * rng.standard_normal(p.shape, np.float32), params)
    tables = {
        "terminal": rng.standard_normal((2, 8), np.float32),
        "non_terminal": rng.standard_normal((5, 8), np.float32),
    }
    codes = rng.permutation(13).astype(np.int32)[None] % 11

    @jax.jit
    def attend(params, x, q, k, v):
        layer = pe.Layer(x, q, k, v, positions, encoding.tag(tables, x, codes)[1])
        (side, kv_side, _), v = encoding.prepare(params, layer), encoding.value(params, layer)
        options = {"positions": positions, "side": side, "kv_side": kv_side, "is_causal": causal}
        return pe.attention(
            q, k, v, encoding=in_attention(encoding), params=params, **options, implementation="reference"
        )

    tags = oracle.tag_vectors(tables, codes[0])
    if type(encoding).__name__ in walks.WEIGHTS:
        expected = walks.attention(encoding, oracle.in_float64(params), x[0], q[0], k[0], v[0])
    else:
        options = {"causal": causal, "tags": tags}
        expected = oracle.attention(encoding, params, x[0], q[0], k[0], v[0], positions[0], **options)
    np.testing.assert_allclose(attend(params, x, q, k, v)[0], expected, atol=2e-5)


@pytest.mark.parametrize(
    "name", [*ENCODINGS, "learned+t5+fox+pope", "sipe(of=learned+fox, site=key_value, first_layer=2)"]
)
def test_keeps_the_contract(name):
    assert contract.violations(parse(name)) == []


@dataclasses.dataclass(frozen=True)
class Broken(pe.Encoding):
    """Has a parameter that it ignores, looks ahead, forgets its carry and depends on absolute position."""

    def init(self, key, **sizes):
        return {"unused": jnp.ones(3)}

    def prepare(self, params, layer, carry=None):
        return pe.Prepared({}, {"later": jnp.cumsum(layer.x[:, ::-1, :1], axis=1)[:, ::-1]})

    def score(self, params, logits, rows, cols, context):
        return logits + jnp.sin(5 * cols.side["later"]) + (cols.positions % 3 == 0)


def test_the_contract_names_each_fault():
    found = " | ".join(map(str, contract.violations(Broken())))
    for fault in ("unused", "later tokens", "shift_invariant", "two chunks"):
        assert fault in found


@dataclasses.dataclass(frozen=True)
class Turned(pe.Encoding):
    """RoPE as it is usually written, with float32 angles."""

    direction: int = 1  # of the keys

    def query(self, params, q, positions, context):
        angles = positions[:, None].astype(jnp.float32) * 1e4 ** -jnp.linspace(0, 1, q.shape[1] // 2)
        (x, y), cos, sin = jnp.split(q, 2, axis=1), jnp.cos(angles), jnp.sin(angles)
        return jnp.hstack([x * cos - y * sin, x * sin + y * cos])

    def key(self, params, k, positions, context):
        return self.query(params, k, self.direction * positions, context)


@dataclasses.dataclass(frozen=True)
class Even(pe.Encoding):
    """Favours the keys at even positions, though it claims to be shift-invariant."""

    def score(self, params, logits, rows, cols, context):
        return logits + (cols.positions % 2 == 0)


@pytest.mark.parametrize(
    ("encoding", "kind", "message"),
    [
        (Turned(), contract.Imprecision, "loses precision.*pe.rope"),
        (Turned(-1), contract.Violation, "adding 1 to every position"),
        (Even(), contract.Violation, "adding 1 to every position"),
    ],
    ids=["float32", "wrong sign", "period of 2"],
)
def test_lost_precision_is_told_from_a_bug(encoding, kind, message):
    (found,) = contract.violations(encoding)
    assert type(found) is kind
    assert re.search(message, str(found))


@dataclasses.dataclass(frozen=True)
class Fitted(pe.Encoding):
    """Right, but only for a short encoder with heads of 4, and with a parameter that only later keys use."""

    max_length = 8

    def init(self, key, **sizes):
        return {"gain": jnp.ones(4), "ahead": jnp.zeros(())}

    def key(self, params, k, positions, context):
        return k * params["gain"]

    def lag_bias(self, params, lag, context):
        return params["ahead"] * (lag < 0)


def test_training_refuses_only_what_is_wrong_at_its_own_sizes(monkeypatch):
    sizes, warnings = contract.Sizes(), []
    monkeypatch.setattr(contract.log, "warning", lambda *parts: warnings.append(parts))
    contract.enforce([pe.Compose(pe.Learned(8), Fitted())], contract.Sizes(2, 1, 4, 8, 8, is_causal=False))
    assert not warnings
    contract.enforce([Turned(), Turned()], sizes)
    assert len(warnings) == 1
    with pytest.raises(pe.UserError, match=r"Even\(\) breaks the contract"):
        contract.enforce([pe.RoPE(), pe.Compose(pe.Sinusoidal(), Even())], sizes)


def test_a_packed_document_gets_its_real_positions_whatever_a_users_encoding_claims():
    model = toys.model(encoding=f"{__file__}:Even")
    tokens, segments = np.arange(1, 9)[None], np.array([[1] * 3 + [2] * 5])
    body = jax.jit(lambda model, tokens, segments: model.body(tokens, segment_ids=segments))
    first = body(model, np.roll(tokens, -3), np.roll(segments, -3))
    np.testing.assert_allclose(body(model, tokens, segments)[:, 3:], first[:, :5], atol=1e-5)
