import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pe_jax as pe
from pe_jax.encodings import ENCODINGS
from pe_jax.encodings.parse import parse
from pe_jax.kernels import arguments, chips, masks, softmax
from pe_jax.kernels.call import Reach
from pe_jax.kernels.checks import parity
from pe_jax.kernels.checks.parity import Case
from pe_jax.kernels.xla import tiling

BLOCK = 256
ATTENDING = [name for name, cls in ENCODINGS.items() if not cls().has("input")]


@pytest.mark.parametrize("name", [*ATTENDING, "t5+fox+pope"])
def test_every_encoding_over_several_blocks(name, strict):
    case = Case(
        length=2 * BLOCK + 3, batch=1, heads=4, kv_heads=2, value_dim=24, packed=True, return_lse=True
    )
    assert parity.mismatches(parse(name), "xla", case) == {}


@pytest.mark.parametrize(
    ("name", "case"),
    [
        ("pope", Case(length=1)),
        ("pope", Case(length=BLOCK - 1, head_dim=48, dtype="bfloat16")),
        ("rope", Case(length=BLOCK + 1, head_dim=80, is_causal=False, dtype="float16")),
        ("alibi", Case(length=1, kv_length=5 * BLOCK + 3, head_dim=96, offsets=True)),
        ("t5", Case(length=300, kv_length=700, window=130, offsets=True, packed=True)),
        ("t5", Case(length=400, is_causal=False, scattered=True)),
        ("kerple", Case(length=700, kv_length=300, is_causal=False, window=50)),
        ("nope", Case(length=4100, batch=1, heads=1, kv_heads=1)),
    ],
)
def test_awkward_shapes(name, case):
    assert parity.mismatches(parse(name), "xla", case) == {}


@pytest.mark.parametrize(
    "case",
    [
        Case(length=1, kv_length=37, heads=6, kv_heads=3, head_dim=24, value_dim=20, packed=True),
        Case(length=1, kv_length=64, heads=2, kv_heads=2, dtype="bfloat16"),
    ],
)
def test_one_query_reads_interleaved_heads(case):
    inputs, options = parity.example(pe.ALiBi(), case)
    assert tiling.plan("cpu", *arguments.resolve(**inputs, **options)).interleaved_heads == case.kv_heads
    assert parity.mismatches(pe.ALiBi(), "xla", case) == {}


@pytest.mark.parametrize("length", [32, 45, 128, 197, 1000])
def test_a_folded_row_has_the_same_maximum_wherever_it_lies(length):
    x = np.eye(length, dtype=np.float32) - 2
    np.testing.assert_array_equal(jax.jit(softmax.row_max)(x), np.full(length, -1))


@pytest.mark.parametrize("has_bfloat16", [False, True])
def test_a_cpu_multiplies_bfloat16_only_if_it_has_the_instructions(monkeypatch, has_bfloat16):
    monkeypatch.setattr(chips, "_cpu_has_bfloat16", lambda: has_bfloat16)
    case = Case(length=BLOCK + 7 + has_bfloat16, batch=1, heads=2, kv_heads=1, dtype="bfloat16")
    inputs, options = parity.example(pe.PoPE(), case)
    text = jax.jit(lambda inputs: pe.attention(**inputs, **options)).lower(inputs).as_text()
    products = [line for line in text.splitlines() if "dot_general" in line]
    assert {"bf16" in line for line in products} == {has_bfloat16}
    assert parity.mismatches(pe.PoPE(), "xla", case) == {}


def test_with_an_accelerators_blocks_and_dtype(monkeypatch):
    monkeypatch.setattr("pe_jax.kernels.chips.current", lambda: pe.kernels.chips.Chip("gpu", "any"))
    case = Case(length=1100, batch=1, heads=2, kv_heads=1, dtype="bfloat16")
    inputs, options = parity.example(pe.PoPE(), case)
    assert tiling.plan("gpu", *arguments.resolve(**inputs, **options)).block_q > BLOCK
    assert parity.mismatches(pe.PoPE(), "xla", case) == {}


def compiled(name, length):
    encoding, x = parse(name).at_length(length), jax.ShapeDtypeStruct((1, length, 2, 64), jnp.float32)
    params = encoding.init(jax.random.key(0), num_heads=2, head_dim=64, model_dim=64)

    def loss(params, q, k, v):
        x, positions = q[:, :, 0], jnp.arange(length)[None]
        tags = encoding.tag(encoding.init_input(jax.random.key(0), model_dim=64), x, positions % 11)[1]
        side, kv_side, _ = encoding.prepare(params, pe.Layer(x, q, k, v, positions, tags))
        return pe.attention(
            q, k, v, encoding=encoding, params=params, side=side, kv_side=kv_side, is_causal=True
        ).sum()

    return jax.jit(jax.grad(loss, (0, 1, 2, 3))).lower(params, x, x, x).compile()


@pytest.mark.parametrize("name", ["pope", "t5+fox+shaw", "sipe"])
def test_memory_is_linear_and_the_program_does_not_grow(name):
    short, long = compiled(name, 32_768), compiled(name, 131_072)
    assert long.memory_analysis().temp_size_in_bytes <= 4.5 * short.memory_analysis().temp_size_in_bytes
    assert long.as_text().count("\n") <= 1.1 * short.as_text().count("\n")


@pytest.mark.parametrize(
    "options", [{"is_causal": True}, {"window": 100}, {"segment_ids": np.arange(1024)[None] // 300 + 1}]
)
def test_masked_blocks_are_never_computed(options):
    """A weight of zero times NaN is NaN, so the first rows stay finite only if the last block is skipped."""
    q = np.ones((1, 1024, 1, 8), np.float32)
    poisoned = np.where(np.arange(1024)[None, :, None, None] < 768, q, np.nan)
    out, pull_back = jax.vjp(lambda q: pe.attention(q, np.ones_like(poisoned), poisoned, **options), q)
    assert np.isfinite(out[:, :BLOCK]).all()
    assert np.isfinite(pull_back(q)[0][:, :BLOCK]).all()


@pytest.mark.parametrize("seed", range(12))
def test_block_tables_agree_with_the_mask(seed):
    rng = np.random.default_rng(seed)
    x, segments = np.ones((2, 24, 1, 2), np.float32), np.sort(rng.integers(0, 4, (2, 24)))
    options, operands = arguments.resolve(
        x,
        x,
        x,
        encoding=pe.NoPE(),
        segment_ids=segments,
        kv_segment_ids=segments,
        offset=rng.integers(-5, 5, 2),
    )
    options = dataclasses.replace(options, is_causal=bool(seed % 2), window=[None, 1, 9][seed % 3])
    distance = operands.shift[:, None, None] + np.arange(24)[:, None] - np.arange(24)
    mask = np.asarray(
        masks.visible(options, distance, Reach(), segments[:, :, None], segments[:, None])
    ).reshape(2, 6, 4, 8, 3)
    some, every = map(np.asarray, masks.blocks(options, operands, 4, 3))
    assert (some >= mask.any(axis=(2, 4))).all()
    np.testing.assert_array_equal(every, mask.all(axis=(2, 4)))
