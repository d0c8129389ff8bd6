"""The GPU implementations on a real card: `pytest -m gpu`."""

import dataclasses

import jax
import numpy as np
import pytest

import pe_jax as pe
from pe_jax.encodings import ENCODINGS
from pe_jax.kernels import parity
from pe_jax.kernels.gpu import cards
from pe_jax.kernels.parity import Case

pytestmark = pytest.mark.gpu

LONG = Case(length=1280, heads=6, kv_heads=3, head_dim=128, dtype="bfloat16")
ACTIVE = [name for name, kind in ENCODINGS.items() if any(map(kind().has, ("query", "lag_bias", "score")))]
EVERY_MASK = {"length": 1027, "packed": True, "window": 300, "offsets": True, "return_lse": True}

CASES = {
    **{f"gpu, {name}": ("gpu", ENCODINGS[name](), {}) for name in ACTIVE},
    "gpu, pope, every mask": ("gpu", pe.PoPE(), {"head_dim": 64, "dtype": "float16", **EVERY_MASK}),
    "gpu, t5, every mask": ("gpu", pe.T5Bias(), {"head_dim": 64, "is_causal": False, **EVERY_MASK}),
    "gpu, one query": ("gpu", pe.RoPE(), {"length": 1, "kv_length": 1000, "head_dim": 48}),
    "cudnn, rope": ("cudnn", pe.RoPE(), {"length": 1027}),
    "cudnn, wide pope": ("cudnn", pe.PoPE(), {}),
    "cudnn, pope in a window": ("cudnn", pe.PoPE(), {"head_dim": 64, "window": 3, "dtype": "float16"}),
    "cudnn, cross": (
        "cudnn",
        pe.RoPE(),
        {"length": 131, "kv_length": 300, "head_dim": 20, "is_causal": False},
    ),
    "xla, alibi, every mask": ("xla", pe.ALiBi(), EVERY_MASK),
}


@pytest.fixture(autouse=True)
def card():
    if cards.current() is None:
        pytest.skip("there is no NVIDIA GPU")


@pytest.mark.parametrize(("implementation", "encoding", "changes"), CASES.values(), ids=CASES)
def test_values_and_gradients_match_the_reference(implementation, encoding, changes):
    case = dataclasses.replace(LONG, **changes)
    if reason := parity.refusal(encoding, implementation, case):
        pytest.skip(reason)
    assert parity.mismatches(encoding, implementation, case) == {}


def test_the_kernels_give_the_same_bits_every_time():
    """A race between warpgroups shows when every core is busy, as a result that changes."""
    case = dataclasses.replace(LONG, length=8192, packed=True)
    if reason := parity.refusal(pe.ALiBi(), "gpu", case):
        pytest.skip(reason)
    inputs, options = parity.example(pe.ALiBi(), case)

    @jax.jit
    def step(inputs):
        out, pull_back = jax.vjp(
            lambda inputs: pe.attention(**inputs, **options, implementation="gpu"), inputs
        )
        return out, pull_back(out)

    first = step(inputs)
    for _ in range(10):
        jax.tree.map(np.testing.assert_array_equal, step(inputs), first)
