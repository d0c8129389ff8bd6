"""The TPU kernels, interpreted. Their tiles are then 128 wide, and 256 keys make a chunk."""

import dataclasses
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pe_jax as pe
from pe_jax import FIRE, KERPLE, FoX, Shaw
from pe_jax.encodings import ENCODINGS
from pe_jax.encodings.base import Encoding, Prepared
from pe_jax.encodings.compose import Compose
from pe_jax.errors import UserError
from pe_jax.kernels import arguments, tpu
from pe_jax.kernels.checks import parity
from pe_jax.kernels.checks.parity import Case
from pe_jax.kernels.tpu import plan
from tests.kernels import mixes, transforms

pytestmark = pytest.mark.system

B = plan.LIMITS["cpu"].block
HOOKS = ("query", "key", "lag_bias", "score")
REFUSED = {"fire", "shaw", "lag_profile"}
SMALL = Case(heads=4, kv_heads=2)

# Each encoding that acts in the kernels takes the next of these, and all span several chunks.
LONG_CASES = [
    dataclasses.replace(SMALL, length=2 * B + 3, **changes)
    for changes in [
        {"head_dim": 80, "packed": True, "scattered": True},
        {"head_dim": 48, "value_dim": 24, "return_lse": True},
        {"window": B + 2, "offsets": True},
        {"packed": True, "dtype": "bfloat16"},
        {"kv_length": 3 * B + 5, "offsets": True},
    ]
]
ACTIVE = [name for name, kind in ENCODINGS.items() if any(map(kind().has, HOOKS)) and name not in REFUSED]


@dataclasses.dataclass(frozen=True)
class Everything(Encoding):
    """A user's encoding, with what no built-in one has: key parameters, vector sides, a nonlinear score."""

    def init(self, key, *, num_heads, head_dim, model_dim=None):
        return {"gain": jnp.ones((num_heads, head_dim)), "cap": jnp.full(num_heads, 3.0)}

    def prepare(self, params, layer, carry=None):
        shared = layer.x[:, :, None, :5]
        return Prepared({"vector": layer.q[..., :5]}, {"vector": shared, "gate": layer.k[..., 0]})

    def key(self, params, k, positions, context):
        return k * params["gain"][context.head][None]

    def score(self, params, logits, rows, cols, context):
        cap = params["cap"][context.head]
        logits += jnp.where(cols.side["gate"] > 0, cols.side["gate"], 0.1) * (rows.positions & 1)
        return cap * jnp.tanh((logits + rows.side["vector"] @ cols.side["vector"].T) / cap)


def mismatches(encoding, **changes):
    return parity.mismatches(encoding, "tpu", dataclasses.replace(SMALL, **changes), interpret=True)


def resolved(encoding, case, **changes):
    inputs, options = parity.example(encoding, case)
    return arguments.resolve(**inputs, **options | changes, interpret=True)


@pytest.mark.parametrize(("name", "case"), list(zip(ACTIVE, itertools.cycle(LONG_CASES))), ids=ACTIVE)
def test_each_encoding_matches_the_reference(name, case):
    assert parity.mismatches(ENCODINGS[name](), "tpu", case, interpret=True) == {}


@pytest.mark.parametrize(
    "changes",
    [
        {"length": 1, "kv_length": B - 1, "head_dim": 96},
        {"length": B + 1, "kv_length": 1, "is_causal": False, "window": 7, "return_lse": True},
    ],
    ids=["one query", "one key and empty rows"],
)
def test_lengths_at_the_edges_of_a_block(changes):
    assert mismatches(pe.NoPE(), **changes) == {}


@pytest.mark.parametrize(
    "names",
    [
        pytest.param(mixes.FUSED + mixes.OLD[1:], id="all"),
        *(pytest.param((name,), marks=pytest.mark.slow, id=name) for name in mixes.FUSED),
        *(
            pytest.param(mixes.some(seed, mixes.FUSED), marks=pytest.mark.slow, id=f"mix {seed}")
            for seed in (1, 2, 3)
        ),
    ],
)
def test_masks_and_logits_match_the_oracle(names):
    mixes.check(*mixes.draw(names), implementation="tpu", interpret=True)


@pytest.mark.slow
def test_a_cap_comes_before_a_learned_bias_and_the_hooks():
    encoding = Compose(pe.PoPE(), pe.T5Bias(), FoX())
    assert mismatches(encoding, length=2 * B + 3, soft_cap=2.0, dropout_rate=0.2) == {}


def test_a_users_hooks_get_every_gradient():
    assert mismatches(Everything(), length=2 * B + 3) == {}


def test_explicit_positions_take_the_general_form_of_a_lag_bias():
    encoding = Compose(pe.RoPE(layout="interleaved", fraction=0.5), KERPLE("power"))
    assert mismatches(encoding, length=B - 1, scattered=True) == {}


def test_wide_tiles_past_the_horizon_in_both_directions(monkeypatch):
    monkeypatch.setitem(plan.LIMITS, "cpu", plan.Limits(2**27, block=2 * B, run=1, skews=True))
    assert mismatches(pe.T5Bias(), length=8 * B, heads=1, kv_heads=1, is_causal=False, offsets=True) == {}


def test_a_query_hook_that_no_kernel_can_hold_runs_before_it():
    class Reversed(Encoding):
        def query(self, params, q, positions, context):
            return q[:, ::-1]

    assert plan.lay_out(*resolved(Reversed(), SMALL))[0].query is None
    assert mismatches(Reversed(), length=B, is_causal=False) == {}


def test_rope_and_pope_run_in_the_kernels():
    for encoding in (pe.RoPE(), pe.RoPE(layout="interleaved", fraction=0.5), pe.PoPE()):
        options, operands = resolved(encoding, SMALL)
        chosen = plan.lay_out(options, operands)[0]
        assert chosen.query is not None
        assert chosen.key is not None


def test_a_shard_of_the_heads_under_vmap_checkpoint_and_shard_map():
    options, operands = resolved(Compose(pe.PoPE(), pe.ALiBi(), KERPLE()), Case(length=9, batch=1))
    operands = operands._replace(k=operands.k[:, :, 1:], v=operands.v[:, :, 1:], first_head=jnp.int32(2))
    transforms.check(tpu, options, operands, jnp.stack([operands.q[:, :, 2:], operands.q[:, :, :4]]), 1e-4)


@pytest.mark.parametrize(
    "masking",
    [{"is_causal": True, "offset": 0}, {"window": B, "offset": 0}, {"key_stop": 2 * B}, {}],
    ids=["causal", "window", "range", "documents"],
)
def test_masked_tiles_are_not_visited(masking):
    """A visited tile multiplies its values by zero weights, which turns the infinite ones into NaN."""
    q, k = jnp.ones((1, B, 1, 8)), jnp.ones((1, 4 * B, 1, 8))
    v = k.at[:, 2 * B :].set(jnp.inf)
    documents = 1 + np.arange(4 * B)[None] // B
    masking = masking or {"segment_ids": documents[:, :B], "kv_segment_ids": documents}
    out = pe.attention(q, k, v, **masking, implementation="tpu", interpret=True)
    np.testing.assert_allclose(out, 1.0, rtol=1e-6)


@pytest.mark.parametrize(
    ("encoding", "changes", "reason"),
    [
        (FIRE(), {}, "3 dimensions"),
        (Shaw(), {}, "a TPU kernel cannot"),
        (pe.T5Bias(), {"scattered": True}, "explicit positions"),
        (FoX(), {"dtype": "float16"}, "float16"),
    ],
    ids=["fire", "shaw", "t5 at explicit positions", "float16"],
)
def test_what_cannot_compile_is_refused_with_a_reason(encoding, changes, reason):
    assert reason in parity.refusal(encoding, "tpu", Case(length=4, **changes), interpret=True)


def test_it_refuses_to_run_off_a_tpu():
    x = jnp.ones((1, 4, 1, 8))
    with jax.default_device(jax.devices("cpu")[0]), pytest.raises(UserError, match="interpret=True"):
        pe.attention(x, x, x, implementation="tpu")
