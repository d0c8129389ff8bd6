"""Each kind of parallelism gives what one device gives. Run with JAX_NUM_CPU_DEVICES=8."""

import dataclasses
import functools
import re

import jax
import numpy as np
import pytest

import pe_jax as pe
from pe_jax.config import loading
from pe_jax.data import per_token
from pe_jax.encodings import ENCODINGS
from pe_jax.errors import UserError
from pe_jax.kernels.checks import parity
from pe_jax.models import sharding, weights
from pe_jax.models.sharding import MeshConfig
from pe_jax.training import counts, hlo
from pe_jax.training.step import Program
from tests import jaxprs
from tests.encodings import axial
from tests.kernels import mixes
from tests.training.test_gradients import narrow_sums

pytestmark = pytest.mark.skipif(jax.device_count() != 8, reason="needs JAX_NUM_CPU_DEVICES=8")

MESHES = {
    "data": MeshConfig(data=8),
    "fsdp": MeshConfig(fsdp=8),
    "tensor": MeshConfig(tensor=8),
    "context": MeshConfig(context=8),
    "mix": MeshConfig(fsdp=2, context=2, tensor=2),
}
SHAPE = (
    "model.layers=1",
    "model.width=32",
    "model.heads=16",
    "model.kv_heads=8",
    "model.head_dim=4",
    "train.length=48",
)
QUICK = {("learned", "data"), ("pope", "fsdp"), ("alibi", "tensor"), ("fox", "context")}


def program(mesh, *settings):
    (config,) = loading.load([*SHAPE, "train.batch_size=8", "data.tokenizer=bytes", *settings]).runs
    return Program(config, config.make_task(), mesh)


@functools.cache
def loss_and_gradients(encoding, kind):
    mesh = sharding.make_mesh(MESHES[kind]) if kind else sharding.make_mesh(MeshConfig(), jax.devices()[:1])
    run, rng = program(mesh, f"model.encoding={encoding}", "model.dropout=0.1"), np.random.default_rng(0)
    values = {name: 0.4 * rng.standard_normal(x.shape, np.float32) for name, x in run.state.weights.items()}
    batch = {name: rng.integers(0, 257, (8, 48), np.int32) for name in ("tokens", "targets")}
    batch = {name: per_token.join(tokens, tags=tokens % 11) for name, tokens in batch.items()}
    batch["segment_ids"] = 1 + np.cumsum(rng.random((8, 48)) < 0.06, axis=1, dtype=np.int32)
    with jax.set_mesh(mesh):
        placed = jax.device_put(
            (values, batch), jax.tree.map(lambda x: x.sharding, (run.state.weights, run.batch))
        )
        return weights.split(jax.device_get(jax.jit(run._gradients)(*placed, jax.random.key(0))))[1]


@pytest.mark.parametrize(
    ("encoding", "kind"),
    [
        *(
            pytest.param(
                encoding, kind, marks=() if kind == "mix" or (encoding, kind) in QUICK else pytest.mark.slow
            )
            for encoding in (*ENCODINGS, "conv(3)+chunk(10)", "delta+canon(sites=AD)")
            for kind in MESHES
        ),
        *(
            pytest.param(x, kind, marks=pytest.mark.slow)
            for x in ("kda", "gated_conv", "canon")
            for kind in MESHES
        ),
    ],
)
def test_one_devices_loss_and_gradients(encoding, kind):
    expected = loss_and_gradients(encoding, None)
    for name, got in loss_and_gradients(encoding, kind).items():
        np.testing.assert_allclose(
            got, expected[name], atol=1e-4 * np.abs(expected[name]).max(), err_msg=name
        )


@pytest.mark.parametrize(
    "case",
    [
        parity.Case(length=101, heads=4, kv_heads=2, is_causal=False, window=30, return_lse=True),
        parity.Case(length=64, heads=4, kv_heads=2, window=9, scattered=True, offsets=True, packed=True),
        parity.Case(length=3, kv_length=40, batch=3, heads=6, kv_heads=3),
    ],
)
def test_attention_spreads_itself_over_an_active_mesh(case):
    encoding = pe.Compose(pe.ALiBi(), pe.T5Bias(), pe.PoPE())
    expected = parity._results(encoding, "reference", case, False)
    with jax.set_mesh(sharding.make_mesh(MeshConfig(context=4, tensor=2))):
        found = parity._results(encoding, "xla", case, False)
    for name, want in expected.items():
        np.testing.assert_allclose(found[name], want, atol=1e-4 * max(np.abs(want).max(), 1), err_msg=name)


@pytest.mark.parametrize(
    "names",
    [
        (*mixes.FUSED, "offset", "encoding"),
        mixes.NEW + mixes.OLD,
        *(pytest.param(mixes.some(seed, mixes.FUSED), marks=pytest.mark.slow) for seed in range(4)),
    ],
    ids="+".join,
)
def test_masks_and_logits_on_a_mesh_match_the_oracle_and_one_devices_dropout(names):
    mixes.check(*mixes.draw(names, lengths=(45, 45)), mesh=sharding.make_mesh(MESHES["mix"]))


def test_positions_count_within_documents_on_explicit_axes():
    q = np.random.default_rng(0).standard_normal((2, 32, 4, 8), np.float32)
    segments, encoding = np.repeat(np.int32([[1, 2]] * 2), [10, 22], axis=1), pe.Streaming(window=4, sinks=2)
    attend = jax.jit(lambda q, ids: pe.attention(q, q, q, encoding=encoding, is_causal=True, segment_ids=ids))
    alone = attend(q[:, 10:], None)
    with jax.set_mesh(jax.make_mesh((2, 2, 2), ("x", "y", "z"), (jax.sharding.AxisType.Explicit,) * 3)):
        packed = attend(jax.device_put(q, jax.P("x", "y", "z")), jax.device_put(segments, jax.P("x", "y")))
    np.testing.assert_allclose(np.asarray(packed)[:, 10:], alone, atol=1e-5)


@pytest.mark.parametrize("style", ["explicit axes", "shard_map"])
def test_attention_in_someone_elses_sharded_code(style):
    q = np.random.default_rng(0).standard_normal((2, 600, 4, 8), np.float32)
    encoding = pe.Compose(pe.ALiBi(), pe.T5Bias(), pe.RoPE())
    params = encoding.init(jax.random.key(0), num_heads=4, head_dim=8)

    def attend(q, params, **options):
        return pe.attention(q, q, q, encoding=encoding, params=params, is_causal=True, num_heads=4, **options)

    def gradients(attend, q):
        return jax.tree.leaves(
            jax.jit(jax.grad(lambda *x: jax.numpy.sin(attend(*x)).sum(), (0, 1)))(q, params)
        )

    expected = gradients(functools.partial(attend, implementation="reference"), q)
    with jax.set_mesh(jax.make_mesh((2, 2, 2), ("x", "y", "z"), (jax.sharding.AxisType.Explicit,) * 3)):
        if style == "explicit axes":
            found = gradients(attend, jax.device_put(q, jax.P("x", "y", "z")))
        else:
            mapped = jax.shard_map(attend, in_specs=(jax.P("x"), jax.P()), out_specs=jax.P("x"))
            found = gradients(mapped, jax.device_put(q, jax.P("x")))
    for got, want in zip(found, expected, strict=True):
        np.testing.assert_allclose(got, want, atol=1e-4 * np.abs(want).max())


def test_no_device_gathers_a_whole_sequence_or_holds_whole_weights():
    run = program(sharding.make_mesh(MESHES["mix"]), "train.length=1408", "model.remat=true")
    moved = counts.collectives(run.lower()[0].compile().as_text())
    assert {"all-gather", "collective-permute"} <= {row["kind"] for row in moved}
    assert not [row for row in moved if re.match(r"f32\[(\d+,)*1408\b", row["array"])]
    for name, x in weights.split(run.state)[1].items():
        if weights.is_matrix(name):
            assert np.prod(x.sharding.shard_shape(x.shape)) == x.size / 4, name


def test_a_mesh_that_does_not_divide_the_work_is_refused():
    with pytest.raises(UserError, match=r"KV heads is 4, which mesh.tensor = 8 does not divide"):
        program(sharding.make_mesh(MESHES["tensor"]), "model.kv_heads=4")
    with pytest.raises(UserError, match="needs 6 devices, and there are 8"):
        sharding.make_mesh(dataclasses.replace(MESHES["mix"], fsdp=3, context=1))


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(10))
def test_coordinates_on_a_mesh_match_the_oracle(seed):
    with jax.set_mesh(sharding.make_mesh(MESHES["mix"])):
        axial.mix(seed, "xla")


@pytest.mark.slow
def test_coordinates_under_explicit_axes():
    encoding, places = pe.Compose(pe.MixedRoPE(), pe.AxialALiBi()), 1.7e9 + pe.grid(2, 8) / 3
    given, segments = axial.inputs(encoding, 16, 16), np.arange(16) // 6
    attend = functools.partial(pe.attention, encoding=encoding, coordinates=places, segment_ids=segments)
    expected = jax.jit(attend)(**given)
    with jax.set_mesh(jax.make_mesh((2, 2, 2), ("b", "t", "h"))):
        given |= {name: jax.device_put(given[name], jax.P("b", "t", "h")) for name in "qkv"}
        np.testing.assert_allclose(jax.jit(attend)(**given), expected, atol=1e-5)


@pytest.mark.slow
def test_images_on_a_mesh_give_one_devices_loss_and_gradients():
    settings = "task=compass", "model.causal=false", "train.length=36", "task.class_token=true"
    found = []
    for mesh in (sharding.make_mesh(MESHES["mix"]), sharding.make_mesh(MeshConfig(), jax.devices()[:1])):
        run = program(mesh, *settings, "model.encoding=learned+mixed_rope+axial_alibi")
        rng = np.random.default_rng(0)
        values = {
            name: 0.4 * rng.standard_normal(x.shape, np.float32) for name, x in run.state.weights.items()
        }
        batch = {"images": rng.integers(255, size=(8, 24, 24, 3), dtype=np.uint8), "labels": np.arange(8)}
        with jax.set_mesh(mesh):
            placed = jax.device_put(
                (values, batch), jax.tree.map(lambda x: x.sharding, (run.state.weights, run.batch))
            )
            found.append(jax.device_get(jax.jit(run._gradients)(*placed, jax.random.key(0))))
    jax.tree.map(functools.partial(np.testing.assert_allclose, atol=1e-4), *found)


def test_the_parts_of_a_batch_share_one_gather_of_the_weights():
    def gathered(parts):
        run = program(sharding.make_mesh(MESHES["fsdp"]), "train.batch_size=32", f"train.accumulate={parts}")
        module = hlo.Module(run.lower()[0].compile().as_text())
        return sum(
            times * instruction.bytes
            for computation, times in module.executed(module.entry)
            for instruction in computation.values()
            if instruction.opcode == "all-gather" and instruction.results[0].dtype == "f32"
        )

    assert gathered(4) == gathered(1) > 0


def test_the_ring_sums_its_gradients_in_float32():
    run = program(sharding.make_mesh(MESHES["context"]), "model.dtype=bfloat16", "model.encoding=pope+fox")
    with jax.set_mesh(run.mesh):
        equations = jaxprs.equations(run._gradients, run.state.weights, run.batch, jax.random.key(0))
    assert any(equation.primitive.name == "ppermute" for equation, _ in equations)
    assert list(narrow_sums(equations)) == []
