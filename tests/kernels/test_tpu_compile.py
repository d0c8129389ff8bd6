"""Both TPU kernels lower to Mosaic, and libtpu compiles them within each chip's memories. No chip is needed."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pe_jax as pe
from pe_jax import FIRE, KERPLE, FoX, XPos
from pe_jax.encodings.base import Layer
from pe_jax.encodings.compose import Compose
from pe_jax.encodings.parse import parse
from pe_jax.errors import UserError
from pe_jax.kernels.tpu import topology

pytestmark = pytest.mark.compiler
needs_libtpu = pytest.mark.skipif(not topology.has_compiler(), reason="needs libtpu: pip install '.[tpu]'")

SLICES = {"v4": "v4:2x2x1", "v5e": "v5e:2x2", "v5p": "v5p:2x2x1", "v6e": "v6e:2x2"}
KINDS = {"v4": "TPU v4", "v5e": "TPU v5 lite", "v5p": "TPU v5", "v6e": "TPU v6 lite", "tpu7x": "TPU7x"}
K = 1024
LOGITS = {"soft_cap": 50.0, "sink_logits": np.zeros(4), "dropout_rate": 0.1}


def real(chip):
    return jax.sharding.Mesh(topology.devices(SLICES[chip]), ("batch",))


def abstract(chip):
    device = jax.sharding.AbstractDevice(KINDS[chip], 2 if chip in ("v4", "v5p") else 1, "tpu")
    return jax.sharding.AbstractMesh((4,), ("batch",), (jax.sharding.AxisType.Auto,), abstract_device=device)


def lower(
    mesh, encoding, length, *, kv_length=None, widths=(128, 128), dtype="bfloat16", given=(), **options
):
    """Both passes over four chips, each with a sequence. `given` names integer arguments to pass as well."""
    kv_length, options = kv_length or length, {"is_causal": True, "num_heads": 4, **options}

    def like(*shape, dtype=dtype):
        return jax.ShapeDtypeStruct((4, *shape), dtype, sharding=jax.NamedSharding(mesh, jax.P("batch")))

    def attention(params, vectors, integers):
        q, k, v = (x.transpose(0, 3, 1, 2) for x in vectors)
        x, zeros = k[:, :, 0], jnp.zeros(k.shape[:2], jnp.int32)
        of_input = encoding.at_length(1).init_input(jax.random.key(0), model_dim=widths[0])
        layer = Layer(x, jnp.repeat(k, 2, axis=2), k, v, zeros, encoding.tag(of_input, x, zeros)[1])
        side, kv_side, _ = encoding.prepare(params, layer)
        side = jax.tree.map(lambda x: x[:, -length:], side)
        sides = {"params": params, "side": side, "kv_side": kv_side, "dropout_key": jax.random.key(0)}
        return pe.attention(q, k, v, encoding=encoding, **sides, **integers, **options)

    def step(vectors, integers):
        params = encoding.init(jax.random.key(0), num_heads=4, head_dim=widths[0], model_dim=widths[0])
        out, pull_back = jax.vjp(lambda *inputs: attention(*inputs, integers), params, vectors)
        return jax.tree.map(lambda x: x[None], pull_back(out))

    # Tokens come last, as the kernels want them: XLA's copies from another layout are slow to compile.
    vectors = like(4, widths[0], length), like(2, widths[0], kv_length), like(2, widths[1], kv_length)
    integers = {name: like(*[length][: name != "offset"], dtype="int32") for name in given}
    sharded = jax.shard_map(
        step, mesh=mesh, in_specs=jax.P("batch"), out_specs=jax.P("batch"), check_vma=False
    )
    with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
        return jax.jit(sharded).trace(vectors, integers).lower(lowering_platforms=("tpu",))


def has_both_kernels(text):
    return "pe_attention_forward" in text and "pe_attention_backward" in text


variants = pytest.mark.parametrize(
    ("chip", "encoding", "call"),
    [
        (
            "v4",
            Compose(pe.PoPE(), pe.T5Bias()),
            {"length": 4 * K, "widths": (48, 48), "given": ["segment_ids"]},
        ),
        ("v5e", pe.SiPE(), {"length": 4 * K}),
        ("v4", KERPLE(), {"length": 128 * K}),
        ("v4", pe.NoPE(), {"length": 4 * K, "widths": (256, 256), "dtype": "float32"}),
        ("v5e", pe.RoPE(layout="interleaved", fraction=0.5), {"length": 1027, "widths": (80, 24)}),
        ("v5e", Compose(XPos(), pe.ALiBi()), {"length": 1, "kv_length": 700, "given": ["offset"]}),
        ("v5p", Compose(pe.RoPE(), FoX()), {"length": 2 * K, "widths": (96, 96), "window": 1000}),
        (
            "v5e",
            parse("mixed_rope+mrope+axial_rope+axial_pope+axial_alibi"),
            {"length": K, "coordinates": 1.7e9 + pe.grid(K, 1)[:, :1] / 3},
        ),
        ("v6e", pe.AxialALiBi(), {"length": K, "coordinates": pe.grid(16, 64), "is_causal": False}),
        ("v5e", parse("scale+swan+llama4+temperature"), {"length": 256}),
        ("v5p", KERPLE("power"), {"length": 127, "widths": (20, 12), "given": ["positions"]}),
        ("v6e", Compose(pe.PoPE(), pe.T5Bias()), {"length": 2 * K, "is_causal": False, "return_lse": True}),
        ("v5e", pe.RoPE(), {"length": 32 * K, "is_causal": False, "given": ["key_stop"]}),
        (
            "v4",
            Compose(pe.PoPE(), pe.T5Bias()),
            {"length": 1027, "given": ["key_start", "key_stop"], **LOGITS},
        ),
        ("v6e", FoX(), {"length": 2 * K, "given": ["key_start", "segment_ids"], **LOGITS}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)


@variants
def test_the_kernels_are_chosen_and_lower(chip, encoding, call):
    assert has_both_kernels(lower(abstract(chip), encoding, **call).as_text())


def test_the_kernels_are_chosen_and_lower_for_tpu7x():
    lowered = lower(abstract("tpu7x"), Compose(pe.PoPE(), pe.T5Bias()), 4 * K, given=["segment_ids"])
    assert has_both_kernels(lowered.as_text())


@needs_libtpu
@variants
def test_the_kernels_compile(chip, encoding, call):
    assert has_both_kernels(lower(real(chip), encoding, **call).compile().as_text())


def test_float32_lowers_at_the_precision_that_is_asked_for():
    with jax.default_matmul_precision("highest"):
        highest = lower(abstract("v5e"), pe.NoPE(), 200, dtype="float32").as_text()
    assert has_both_kernels(highest)
    assert highest != lower(abstract("v5e"), pe.NoPE(), 200, dtype="float32").as_text()


@needs_libtpu
def test_float32_compiles_at_the_highest_precision():
    with jax.default_matmul_precision("highest"):
        assert has_both_kernels(lower(real("v5e"), pe.NoPE(), 200, dtype="float32").compile().as_text())


@needs_libtpu
def test_memory_is_linear_in_the_length():
    def memory(length):
        # Otherwise XLA keeps some of the shorter call's arrays in VMEM, where they are not counted.
        lowered = lower(real("v5e"), Compose(pe.PoPE(), pe.T5Bias()), length)
        compiled = lowered.compile({"xla_msa_enable": False})
        assert has_both_kernels(compiled.as_text())
        sizes = compiled.memory_analysis()
        return sizes.argument_size_in_bytes + sizes.output_size_in_bytes + sizes.temp_size_in_bytes

    assert memory(128 * K) <= 4.5 * memory(32 * K)


def test_a_refused_encoding_falls_to_xla():
    assert "pe_attention" not in lower(abstract("v5e"), FIRE(), 128).as_text()


@needs_libtpu
def test_topologies_load_by_name():
    assert len(topology.devices("v4:2x2x1")) == len(topology.devices("v5p:2x2x1")) == 4
    assert [device.device_kind for device in topology.devices("v5e:4x4")] == ["TPU v5 lite"] * 16
    with pytest.raises(UserError, match="should look like"):
        topology.devices("v5e:many")
