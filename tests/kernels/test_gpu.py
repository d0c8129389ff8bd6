"""Both kinds of GPU kernel under Mosaic GPU's interpreter, which raises on a data race in every one of these."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pe_jax as pe
from pe_jax.encodings import ENCODINGS
from pe_jax.encodings.parse import parse
from pe_jax.kernels import arguments, gpu
from pe_jax.kernels.checks import parity
from pe_jax.kernels.checks.parity import Case
from tests.encodings import axial
from tests.kernels import mixes, transforms

pytestmark = pytest.mark.skipif(jax.__version_info__ < gpu.MIN_JAX, reason="Mosaic GPU needs a later jax")

SMALL = Case(batch=1, heads=2, kv_heads=1, dtype="float16")


@dataclasses.dataclass(frozen=True)
class Gated(pe.Encoding):
    """A user's encoding: a learned cap on the logits, and float and boolean terms on both sides."""

    def init(self, key, *, num_heads, head_dim, model_dim=None):
        return {"cap": jnp.full(num_heads, 3.0)}

    def prepare(self, params, layer, carry=None):
        return pe.Prepared({"gate": layer.x[..., :1]}, {"gate": layer.k[..., 0].astype(jnp.float32)})

    def score(self, params, logits, rows, cols, context):
        cap = params["cap"][context.head]
        logits += jnp.where(
            rows.positions % 3 == 0, jax.nn.sigmoid(rows.side["gate"] * cols.side["gate"]), 0.0
        )
        return cap * jnp.tanh(logits / cap)


# The interpreter takes seconds for each thread block, so each case carries several encodings and options.
CASES = {
    "plain, every stage of the ring twice": (
        pe.NoPE(),
        {"length": 1, "kv_length": 9 * 128, "heads": 1, "head_dim": 64, "is_causal": False},
    ),
    "rotary, more queries than keys": (
        pe.Compose(
            *map(
                parse, ["rope", "hope", "xpos", "scale", "swan", "llama4(original_length=99)", "temperature"]
            ),
            parse("drope(original_length=99)").at_length(2 * 128 + 3),
        ),
        # With one head, the temperature's gradient is one sum that may cancel, and its relative error says little.
        {"length": 2 * 128 + 3, "kv_length": 127, "heads": 2, "head_dim": 128, "dtype": "bfloat16"},
    ),
    "doubled width, scattered positions": (
        pe.Compose(pe.PoPE(), pe.ALiBi(), pe.KERPLE()),
        {"length": 127, "head_dim": 128, "scattered": True, "dtype": "bfloat16"},
    ),
    "lag tiles in both directions": (
        pe.T5Bias(max_distance=40),
        {"length": 70, "kv_length": 3 * 128, "batch": 2, "heads": 1, "head_dim": 48}
        | {"offsets": True, "is_causal": False, "return_lse": True},
    ),
    "packed documents in a window": (
        pe.Compose(pe.FoX(), pe.T5Bias(max_distance=20)),
        {"length": 2 * 128 + 3, "heads": 1, "head_dim": 80, "value_dim": 24, "packed": True, "window": 130},
    ),
    "a slope, with a cache and a window": (
        pe.ALiBi(),
        {"length": 70, "kv_length": 3 * 128, "heads": 2, "offsets": True, "window": 200, "return_lse": True},
    ),
    "a user's hook, a window on both sides": (
        Gated(),
        {"length": 129, "heads": 1, "head_dim": 96, "is_causal": False, "window": 33},
    ),
}


@pytest.fixture(scope="module", params=["h100", "a100"])
def card(request):
    jax.clear_caches()
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PE_JAX_CARD", request.param)
        patch.setattr("jax._src.callback.io_callback_impl", quick_callback)
        patch.setattr(parity, "_results", functools.cache(parity._results.__wrapped__))
        yield request.param


def quick_callback(*values, callback, result_avals, **_):
    """Most of the interpreter's time goes on making a device array of each integer that it passes itself."""
    results = callback(*(int(x) if x.shape == () and x.dtype == np.int32 else x for x in values))
    return [np.asarray(x, aval.dtype) for x, aval in zip(results, result_avals, strict=True)]


def resolved(encoding, case, **changes):
    inputs, options = parity.example(encoding, case)
    return arguments.resolve(**inputs, **options | changes, interpret=True)


@pytest.mark.parametrize(("encoding", "changes"), CASES.values(), ids=CASES)
def test_values_and_gradients_match_the_reference(card, encoding, changes):
    assert parity.mismatches(encoding, "gpu", dataclasses.replace(SMALL, **changes), interpret=True) == {}


@pytest.mark.parametrize(
    "names",
    [
        pytest.param((*mixes.FUSED, "offset", "segment_ids"), id="all"),
        *(pytest.param((name,), marks=pytest.mark.slow, id=name) for name in mixes.FUSED),
        pytest.param((*mixes.FUSED, "is_causal", "encoding"), marks=pytest.mark.slow, id="all and a slope"),
        *(
            pytest.param(mixes.some(seed, mixes.FUSED), marks=pytest.mark.slow, id=f"mix {seed}")
            for seed in (1, 2)
        ),
    ],
)
def test_masks_and_logits_match_the_oracle(card, names):
    call = mixes.draw(names, lengths=(120, 250), batch=1, heads=(1, 1), dtype="float16")
    mixes.check(*call, tolerance=5e-3, implementation="gpu", interpret=True)


@pytest.mark.slow
def test_a_cap_and_dropout_beside_hooks(card):
    changes = {"length": 127, "head_dim": 128, "key_stop": True, "soft_cap": 2.0, "dropout_rate": 0.2}
    encoding, case = pe.Compose(pe.T5Bias(max_distance=40), pe.FoX()), dataclasses.replace(SMALL, **changes)
    assert parity.mismatches(encoding, "gpu", case, interpret=True) == {}


def test_the_cases_cover_every_encoding_that_the_kernels_accept():
    covered = {
        type(part) for encoding, _ in CASES.values() for part in getattr(encoding, "parts", [encoding])
    }
    active = {
        kind for kind in ENCODINGS.values() if any(map(kind().has, ("query", "key", "lag_bias", "score")))
    }
    case = dataclasses.replace(SMALL, dtype="bfloat16")
    accepted = {kind for kind in active if parity.refusal(kind(), "gpu", case, interpret=True) is None}
    assert accepted <= covered
    assert active - accepted == {pe.FIRE, pe.LagProfile, pe.Shaw, pe.SiPE, pe.TransformerXL}


def test_a_shard_of_the_heads_under_vmap_checkpoint_and_shard_map(card):
    encoding = pe.Compose(pe.PoPE(), pe.ALiBi(), pe.T5Bias())
    options, operands = resolved(
        encoding, dataclasses.replace(SMALL, length=9, heads=3, kv_heads=3), scale=-0.3
    )
    operands = operands._replace(k=operands.k[:, :, 2:], v=operands.v[:, :, 2:], first_head=jnp.int32(2))
    transforms.check(gpu, options, operands, jnp.stack([operands.q[:, :, 2:], operands.q[:, :, :1]]), 5e-3)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(5))
def test_coordinates_match_the_oracle(card, seed):
    axial.mix(seed, "gpu", 16, "float16", 1e-2, interpret=True)
