"""Which implementation serves a call on each kind of card."""

import dataclasses
import functools

import jax
import pytest

import pe_jax as pe
from pe_jax.errors import UserError
from pe_jax.kernels import arguments, chips, dispatch, gpu
from pe_jax.kernels.checks import parity, preflight
from pe_jax.kernels.checks.parity import Case
from tests.kernels import cudnn_card

SMALL = Case(length=5, batch=1, heads=2, kv_heads=1, head_dim=128, dtype="bfloat16")
HAS_MOSAIC = jax.__version_info__ >= gpu.MIN_JAX
KERNELS = "gpu" if HAS_MOSAIC else "xla"
PACKED = "gpu" if HAS_MOSAIC else "cudnn"

# The choice on Hopper, on Ampere and Ada, on Blackwell, and on any other GPU.
CALLS = {
    "rope": (pe.RoPE(), {}, ("cudnn", "cudnn", "cudnn", "xla")),
    "rope in a window": (pe.RoPE(), {"window": 3}, ("cudnn", "cudnn", "cudnn", "xla")),
    "narrow pope": (pe.PoPE(), {"head_dim": 64}, ("cudnn", "cudnn", "cudnn", "xla")),
    "wide pope": (pe.PoPE(), {}, ("cudnn", KERNELS, KERNELS, "xla")),
    "packed": (pe.RoPE(), {"packed": True}, (PACKED, KERNELS, PACKED, "xla")),
    "a cache": (pe.RoPE(), {"kv_length": 9, "offsets": True}, (KERNELS, KERNELS, KERNELS, "xla")),
    "log-sum-exp": (pe.RoPE(), {"return_lse": True}, (KERNELS, KERNELS, KERNELS, "xla")),
    "prefix-lm": (pe.RoPE(), {"is_causal": False, "key_stop": True}, (KERNELS, KERNELS, KERNELS, "xla")),
    "a cap": (pe.RoPE(), {"soft_cap": 50.0}, (KERNELS, KERNELS, KERNELS, "xla")),
    "sinks": (pe.RoPE(), {"sinks": True}, (KERNELS, KERNELS, KERNELS, "xla")),
    "dropout": (pe.RoPE(), {"dropout_rate": 0.1}, (KERNELS, KERNELS, KERNELS, "xla")),
    "alibi": (pe.ALiBi(), {}, (KERNELS, KERNELS, KERNELS, "xla")),
    "t5": (pe.T5Bias(), {}, (KERNELS, KERNELS, KERNELS, "xla")),
    "t5 at given positions": (pe.T5Bias(), {"scattered": True}, ("xla",) * 4),
    "shaw": (pe.Shaw(), {}, ("xla",) * 4),
    "float32": (pe.RoPE(), {"dtype": "float32"}, ("xla",) * 4),
}
CARDS = [
    {"NVIDIA H100 PCIe": "9.0"},
    {"NVIDIA A100-SXM4-80GB": "8.0", "NVIDIA L4": "8.9"},
    {"NVIDIA B200": "10.0"},
    {"Tesla T4": "7.5", "AMD Instinct MI300X": None},
]


@pytest.fixture
def install(monkeypatch):
    return functools.partial(cudnn_card.install, monkeypatch)


def call(encoding, **changes):
    inputs, options = parity.example(encoding, dataclasses.replace(SMALL, **changes))
    return arguments.resolve(**inputs, **options)


@pytest.mark.parametrize(("encoding", "changes", "expected"), CALLS.values(), ids=CALLS)
def test_the_choice_on_each_kind_of_card(install, encoding, changes, expected):
    resolved = call(encoding, **changes)
    for group, name in zip(CARDS, expected, strict=True):
        for kind, capability in group.items():
            install(kind, capability)
            assert (kind, dispatch.choose(None, *resolved).implementation) == (kind, name)


def test_an_h100_that_is_only_compiled_for_gets_no_cudnn(install):
    install("NVIDIA H100 80GB HBM3", None)
    assert dispatch.choose(None, *call(pe.RoPE())).implementation == KERNELS


def test_a_cpu_gets_xla_and_is_told_why_not_the_others(monkeypatch):
    monkeypatch.setattr(chips, "current", lambda: chips.Chip("cpu", "cpu"))
    resolved = call(pe.RoPE())
    assert dispatch.choose(None, *resolved)[::3] == ("xla", {})
    with pytest.raises(UserError, match="needs an NVIDIA GPU"):
        dispatch.choose("cudnn", *resolved)
    with pytest.raises(UserError, match="needs an NVIDIA GPU" if HAS_MOSAIC else "needs jax"):
        dispatch.choose("gpu", *resolved)


def test_an_old_jax_is_named_in_the_refusal(install, monkeypatch):
    install("NVIDIA H200", "9.0")
    resolved = call(pe.ALiBi())
    monkeypatch.setattr(jax, "__version_info__", (0, 10, 2))
    assert "needs jax 0." in gpu.refusal(*resolved)


@pytest.mark.skipif(not HAS_MOSAIC, reason="Mosaic GPU needs a later jax")
@pytest.mark.parametrize(
    ("encoding", "changes", "cuda", "reason"),
    [
        (pe.RoPE(), {}, 12_080, "12.9.1"),
        (pe.RoPE(), {"dtype": "float32"}, 12_091, "bfloat16 or float16"),
        (pe.PoPE(), {"head_dim": 136, "value_dim": 8}, 13_000, "not 272 and 8"),
        (pe.RoPE(), {"value_dim": 136}, 13_000, "not 128 and 136"),
        (pe.T5Bias(), {"scattered": True}, 13_000, "default positions"),
        (pe.T5Bias(max_distance=513), {}, 13_000, "at most 512"),
        (pe.RoPE(), {"soft_cap": 2000.0}, 13_000, "soft_cap above 1024"),
        (pe.FIRE(), {}, 13_000, "for each pair of tokens"),
    ],
)
def test_the_kernels_refuse_with_a_reason(install, encoding, changes, cuda, reason):
    install("NVIDIA H200", "9.0", cuda)
    with pytest.raises(UserError, match=reason):
        dispatch.choose("gpu", *call(encoding, **changes))


@pytest.mark.parametrize("encoding", [pe.PoPE(), pe.FoX()], ids=["cudnn", "gpu"])
def test_after_cudnn_training_falls_back_to_the_kernels(install, encoding):
    install("NVIDIA H200", "9.0")
    choices = [dispatch.choose(None, *call(each)) for each in (pe.RoPE(), encoding)]
    assert preflight.fallbacks(choices) == ["gpu"] * HAS_MOSAIC + ["xla"]


def test_a_misspelt_implementation_gets_a_hint():
    with pytest.raises(UserError, match="did you mean 'cudnn'"):
        dispatch.choose("cudn", *call(pe.NoPE()))


def test_a_fall_to_xla_on_a_card_is_logged_once_with_each_reason_and_its_remedy(install, caplog):
    install("NVIDIA L4", "8.9")
    dispatch.warn_once.cache_clear()
    x = jax.ShapeDtypeStruct((1, 4, 1, 8), "float32")
    for implementation in (None, None, "xla"):
        jax.eval_shape(lambda x, name=implementation: pe.attention(x, x, x, implementation=name), x)
    (message,) = caplog.messages
    assert "xla for NoPE" in message and "Not cudnn: it needs bfloat16" in message
    assert "model.dtype=bfloat16" in message
    assert f"Not gpu: it needs {'bfloat16' if HAS_MOSAIC else 'jax 0.11.2'}" in message


@pytest.mark.parametrize(
    ("kind", "teraflops"),
    [
        ("TPU v5e", 197),
        ("TPU v5 lite", 197),
        ("TPU v5", 459),
        ("TPU7x", 1153.5),
        ("NVIDIA H100 PCIe", 756),
        ("NVIDIA H100 NVL", 835),
        ("NVIDIA GH200 480GB", 989),
        ("NVIDIA L4", 121),
        ("NVIDIA L40S", 362),
        ("NVIDIA B200", 2250),
    ],
)
def test_each_chip_has_its_own_peak(kind, teraflops):
    assert chips.specification(kind).flops == teraflops * 1e12


def test_a_name_that_only_starts_like_a_known_one_has_no_peak():
    assert chips.specification("NVIDIA L40") is None
    assert chips.specification("NVIDIA A100-SXM4-80GB MIG 1g.10gb") is None
