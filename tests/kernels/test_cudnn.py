"""cuDNN's route, through jax's real checks and rules. Only the card is made up: see `cudnn_card`."""

import dataclasses
import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pe_jax as pe
from pe_jax.encodings import ENCODINGS
from pe_jax.encodings.parse import parse
from pe_jax.kernels import arguments, compat, cudnn, dispatch, gpu
from pe_jax.kernels.checks import parity
from pe_jax.kernels.checks.parity import Case
from tests import oracle_axes
from tests.encodings import axial
from tests.kernels import cudnn_card

SMALL = Case(length=19, heads=4, kv_heads=2, batch=3, dtype="bfloat16")
MAPS_ONLY = [
    name
    for name, kind in ENCODINGS.items()
    if not any(map(kind().has, ("lag_bias", "score"))) and (name == "nope" or kind().has("query"))
]
LENGTH = 12


@pytest.fixture(autouse=True)
def h100(monkeypatch):
    """With a CUDA that `gpu` refuses, since a CPU could not run that."""
    cudnn_card.install(monkeypatch, "NVIDIA H100 PCIe", "9.0", cuda=12_080)


def vectors(*shape):
    return list(np.random.default_rng(0).standard_normal((3, *shape), np.float32).astype(np.float16))


def test_every_encoding_that_only_maps_queries_and_keys_is_accepted():
    reasons = {name: parity.refusal(ENCODINGS[name](), "cudnn", SMALL) for name in MAPS_ONLY}
    assert {"nope", "rope", "pope", "xpos"} <= reasons.keys()
    assert set(reasons.values()) == {None}


@pytest.mark.parametrize(
    ("encoding", "changes"),
    [
        (pe.PoPE(), {"window": 5, "scattered": True}),
        (pe.RoPE(), {"kv_length": 29, "head_dim": 10, "value_dim": 20, "is_causal": False, "offsets": True}),
        (pe.PoPE(), {"packed": True, "window": 3}),
    ],
    ids=["causal", "cross", "packed"],
)
def test_values_and_gradients_match_the_reference_at_odd_lengths(encoding, changes):
    assert parity.mismatches(encoding, "cudnn", dataclasses.replace(SMALL, **changes)) == {}


def test_documents_that_cudnn_cannot_describe_go_another_way_and_are_still_right():
    most = cudnn.most_documents(LENGTH)
    at_the_bound = np.minimum(np.arange(1, LENGTH + 1), most)
    rows = {
        "at the bound": (at_the_bound, at_the_bound, True),
        "falling, with padding between": ([9, 9, 0, 4, 4, 4, 0, 0, -2, -2, 0, 0],) * 2 + (True,),
        "past the bound": (np.minimum(np.arange(1, LENGTH + 1), most + 1),) * 2 + (False,),
        "a document that comes back": ([1, 1, 2, 2, 0, 1, 1, 1, 3, 3, 3, 3],) * 2 + (False,),
        "other keys": ([1] * LENGTH, [1] * 7 + [2] * 5, False),
    }

    @jax.jit(static_argnums=0)
    def results(implementation, segments, kv_segments):
        options = {"segment_ids": segments, "kv_segment_ids": kv_segments, "implementation": implementation}
        out, pull_back = jax.vjp(lambda *xs: pe.attention(*xs, **options), *vectors(2, LENGTH, 1, 8))
        return out, pull_back(out)

    for name, (*segments, by_cudnn) in rows.items():
        cudnn_card.calls.clear()
        batches = [np.stack([np.ones(LENGTH), row]).astype(np.int32) for row in segments]
        actual, expected = (jax.tree.leaves(results(way, *batches)) for way in ("cudnn", "reference"))
        np.testing.assert_allclose(actual, expected, atol=0.02, err_msg=name)
        assert (name, cudnn_card.calls) == (name, ["forward", "backward"] * by_cudnn)


def test_the_automatic_choice_takes_any_vmap():
    q, k, v = vectors(1, 4, 1, 8)
    queries, segments = np.stack([q, 2 * q], axis=1), np.array([[1, 1, 2, 2], [1, 2, 1, 0]], np.int32)

    def results(implementation):
        def attend(q, segments):
            return pe.attention(q, k, v, segment_ids=segments, is_causal=True, implementation=implementation)

        mapped = jax.vmap(attend, (1, 0))
        return jax.jit(lambda: (mapped(queries, segments), jax.jacrev(mapped)(queries, segments)))()

    with dispatch.recording() as choices:
        actual = results(None)
    assert {choice.implementation for choice in choices} == {"cudnn"}
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=0.01), actual, results("reference"))


def test_a_packed_window_lowers_to_cudnns_own_calls(monkeypatch):
    cudnn_card.install(monkeypatch, "NVIDIA H100 PCIe", "9.0")
    inputs, options = parity.example(pe.PoPE(), dataclasses.replace(SMALL, length=127, packed=True, window=5))
    options |= {"implementation": "cudnn"}  # by default, packed rows go to `gpu` where there is one
    step = jax.jit(jax.grad(lambda inputs: pe.attention(**inputs, **options).astype(jnp.float32).sum()))
    text = step.trace(inputs).lower(lowering_platforms=("cuda",)).as_text().replace("\\22", "")
    assert set(re.findall(r"__cudnn\$(\w+)", text)) == {"fmhaSoftmax", "fmhaSoftmaxBackward"}
    assert ("mosaic_gpu" in text) == (jax.__version_info__ >= gpu.MIN_JAX)  # for rows with too many documents
    for setting in (
        "mask_type: CAUSAL",
        "sliding_window_length: 5",
        "max_seg_per_batch: 8",
        "fmha_scale: 0.25",
    ):
        assert text.count(setting) == 2


def test_without_cudnn_the_automatic_choice_moves_on(monkeypatch):
    def missing():
        raise RuntimeError("cuDNN is not detected.")

    monkeypatch.setattr(compat.cudnn(), "check_cudnn_version", missing)
    choice = dispatch.choose(None, *arguments.resolve(*vectors(1, 6, 1, 8), encoding=pe.RoPE()))
    assert choice.implementation != "cudnn"
    assert "cuDNN is not detected" in choice.refusals["cudnn"]


@pytest.mark.parametrize(
    ("encoding", "changes", "reason"),
    [
        (pe.ALiBi(), {}, "dense bias"),
        (pe.T5Bias(), {}, "dense bias"),
        (pe.RoPE(), {"dtype": "float32"}, "bfloat16 or float16"),
        (pe.RoPE(), {"packed": True}, "from compute capability 9.0"),
        (pe.RoPE(), {"window": 4, "is_causal": False}, "causal only"),
        (pe.RoPE(), {"kv_length": 29}, "as many queries as keys"),
        (pe.RoPE(), {"kv_length": 11}, "as many queries as keys"),
        (pe.RoPE(), {"offsets": True}, "known to be equal"),
        (pe.RoPE(), {"return_lse": True}, "no gradient"),
        (pe.RoPE(), {"value_dim": 136}, "at most 128 wide"),
        (pe.PoPE(), {"head_dim": 128}, "256 once encoded"),
    ],
)
def test_what_cudnn_cannot_do_on_an_a100_is_refused(monkeypatch, encoding, changes, reason):
    cudnn_card.install(monkeypatch, "NVIDIA A100-SXM4-80GB", "8.0")
    assert reason in parity.refusal(encoding, "cudnn", dataclasses.replace(SMALL, **changes))


def test_offsets_that_would_wrap_are_refused():
    def refusal(x, segments):
        found.append(cudnn.refusal(*arguments.resolve(x, x, x, encoding=pe.NoPE(), segment_ids=segments)))

    found = []
    for batch in (15, 16):
        x = jax.ShapeDtypeStruct((batch, 65_536, 16, 128), jnp.bfloat16)
        jax.eval_shape(refusal, x, jax.ShapeDtypeStruct(x.shape[:2], jnp.int32))
    assert found[0] is None and "32-bit" in found[1]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["axial_rope", "mixed_rope", "axial_pope", "mrope(sections=(3, 5))"])
def test_coordinates_match_the_oracle(name):
    encoding, places = parse(name), 1.7e9 + pe.grid(3, 5)[None] / 3
    expected = functools.partial(oracle_axes.attention, encoding, coordinates=places)
    options = {"coordinates": places, "implementation": "cudnn"}
    axial.compare(encoding, axial.inputs(encoding, width=16), options, expected, 1e-2, "float16")
    assert "bias" in parity.refusal(pe.AxialALiBi(), "cudnn", SMALL)
