"""What is asked of cuDNN. jax's XLA attention takes the same arguments, so here it stands in for it."""

import dataclasses

import jax
import pytest

import pe_jax as pe
from pe_jax.encodings import ENCODINGS
from pe_jax.kernels import parity
from pe_jax.kernels.gpu import cards
from pe_jax.kernels.parity import Case

SMALL = Case(length=19, heads=4, kv_heads=2, batch=3, dtype="bfloat16")
MAPS_ONLY = [name for name, kind in ENCODINGS.items() if not any(map(kind().has, ("lag_bias", "score")))]


@pytest.fixture(autouse=True)
def a100(monkeypatch):
    monkeypatch.setattr(cards, "current", lambda: cards.Card("NVIDIA A100-SXM4-80GB", cards.AMPERE, True))


@pytest.fixture
def calls(monkeypatch):
    """The shapes and options of each call to cuDNN."""
    seen, real = [], jax.nn.dot_product_attention

    def stand_in(*vectors, implementation, **options):
        seen.append({"widths": [x.shape[-1] for x in vectors], "implementation": implementation, **options})
        return real(*vectors, implementation="xla", **options)

    monkeypatch.setattr(jax.nn, "dot_product_attention", stand_in)
    return seen


def test_every_encoding_that_only_maps_queries_and_keys_is_accepted():
    reasons = {name: parity.refusal(ENCODINGS[name](), "cudnn", SMALL) for name in MAPS_ONLY}
    assert {"nope", "rope", "pope", "xpos"} <= reasons.keys()
    assert set(reasons.values()) == {None}


def test_pope_keeps_the_scale_of_the_unwidened_head_and_pads_its_values(calls):
    assert parity.mismatches(pe.PoPE(), "cudnn", dataclasses.replace(SMALL, window=5, scattered=True)) == {}
    options = {"scale": 16**-0.5, "is_causal": True, "local_window_size": (4, 0)}
    assert calls == [{"widths": [32] * 3, "implementation": "cudnn", **options}]


def test_cross_attention_with_odd_widths_is_padded_to_a_multiple_of_eight(calls):
    case = dataclasses.replace(SMALL, kv_length=29, head_dim=10, value_dim=20, is_causal=False, offsets=True)
    assert parity.mismatches(pe.RoPE(), "cudnn", case) == {}
    options = {"scale": 10**-0.5, "is_causal": False, "local_window_size": None}
    assert calls == [{"widths": [24] * 3, "implementation": "cudnn", **options}]


@pytest.mark.parametrize(
    ("encoding", "changes", "reason"),
    [
        (pe.ALiBi(), {}, "dense bias"),
        (pe.T5Bias(), {}, "dense bias"),
        (pe.RoPE(), {"dtype": "float32"}, "bfloat16 or float16"),
        (pe.RoPE(), {"packed": True}, "dense mask"),
        (pe.RoPE(), {"window": 4, "is_causal": False}, "causal only"),
        (pe.RoPE(), {"kv_length": 29}, "as many queries as keys"),
        (pe.RoPE(), {"kv_length": 11}, "as many queries as keys"),
        (pe.RoPE(), {"offsets": True}, "known to be equal"),
        (pe.RoPE(), {"return_lse": True}, "no gradient"),
        (pe.RoPE(), {"value_dim": 136}, "at most 128 wide"),
        (pe.PoPE(), {"head_dim": 128}, "256 once encoded"),
    ],
)
def test_what_cudnn_cannot_do_is_refused(encoding, changes, reason):
    assert reason in parity.refusal(encoding, "cudnn", dataclasses.replace(SMALL, **changes))
