"""`pe.attention` follows the shardings of someone else's mesh. Run with JAX_NUM_CPU_DEVICES=8."""

import contextlib
import dataclasses
import functools
import math
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax.sharding import AbstractDevice, AbstractMesh, AxisType, NamedSharding

import pe_jax as pe
from pe_jax.encodings import ENCODINGS
from pe_jax.encodings.nope import in_attention
from pe_jax.encodings.parse import parse
from pe_jax.kernels import dispatch, gpu
from pe_jax.kernels.checks import parity
from tests.processes import ROOT

pytestmark = pytest.mark.skipif(jax.device_count() != 8, reason="needs JAX_NUM_CPU_DEVICES=8")

P, AUTO, EXPLICIT = jax.P, AxisType.Auto, AxisType.Explicit
CHIPS = {
    "tpu": AbstractDevice("TPU v5 lite", 1, "tpu"),
    "gpu": AbstractDevice("NVIDIA H100 80GB HBM3", 132, "gpu"),
}
BATCH, HEADS, WIDTH = 8, 24, 10  # no other dimension has this width


@dataclasses.dataclass(frozen=True)
class KeysByHead(pe.Encoding):
    """Reads the number of the KV head, which no built-in encoding does."""

    def key(self, params, k, positions, context):
        return k * (1 + context.head / 8)


@dataclasses.dataclass(frozen=True)
class Draw:
    sizes: tuple
    names: tuple
    types: tuple
    splits: tuple  # for each axis, the dimension of k that it splits: 0 to 2, or None
    kv_heads: int
    decodes: bool
    sets_mesh: bool
    is_mapped: bool  # whether `jax.vmap` maps over the examples
    encoding: pe.Encoding

    @classmethod
    def of(cls, seed):
        rng = np.random.default_rng(seed)
        sizes = [(8,), (2, 4), (4, 2), (2, 2, 2)][rng.choice(4, p=[0.1, 0.3, 0.3, 0.3])]
        names = rng.choice(
            ["x", "y", "data", "model", "tensor", "context", "fsdp"], len(sizes), replace=False
        )
        types = [[AUTO] * 3, [EXPLICIT] * 3, [AUTO, EXPLICIT, AUTO], [EXPLICIT, AUTO, AUTO]][seed % 4]
        splits = [[0, 1, 2, None][n] for n in rng.choice(4, len(sizes), p=[0.3, 0.25, 0.35, 0.1])]
        encoding = [pe.Compose(pe.ALiBi(), KeysByHead()), pe.PoPE(), pe.T5Bias()][seed % 3]
        flags = (rng.random(3) < [0.3, 0.5, 0.3]).tolist()
        kv_heads = int(rng.choice([1, 2, 3, 6, 24]))
        return cls(
            sizes,
            tuple(names.tolist()),
            tuple(types[: len(sizes)]),
            tuple(splits),
            kv_heads,
            *flags,
            encoding,
        )

    def axes(self, dimension):
        return tuple(name for name, split in zip(self.names, self.splits, strict=True) if split == dimension)

    def shards(self, dimension):
        return math.prod(
            size for size, split in zip(self.sizes, self.splits, strict=True) if split == dimension
        )

    def shapes(self, kv_length, width):
        kv_shape = BATCH, kv_length, self.kv_heads, width
        return (BATCH, 1 if self.decodes else kv_length, HEADS, width), kv_shape, kv_shape

    def specs(self):
        q = P(self.axes(0), () if self.decodes else self.axes(1), self.axes(2))
        kv_head_axes = self.axes(2)  # as many of them as divide the KV heads
        while self.kv_heads % math.prod(self.sizes[self.names.index(axis)] for axis in kv_head_axes):
            kv_head_axes = kv_head_axes[:-1]
        k = P(self.axes(0), self.axes(1), kv_head_axes)
        return q, k, k

    def gradients(self, width, spmd_axis_name=None, **options):
        """A function of the parameters, q, k and v, that gives their gradients and the output."""

        def attend(params, *vectors):
            return pe.attention(*vectors, encoding=self.encoding, params=params, is_causal=True, **options)

        def one_example(params, *vectors):
            return attend(params, *(x[None] for x in vectors))[0]

        def loss(*inputs):
            mapped = jax.vmap(one_example, (None, 0, 0, 0), spmd_axis_name=spmd_axis_name)
            out = (mapped if self.is_mapped else attend)(*inputs)
            return jnp.sin(out.astype(jnp.float32)).sum(), out

        params = self.encoding.init(jax.random.key(0), num_heads=HEADS, head_dim=width)
        return functools.partial(jax.grad(loss, (0, 1, 2, 3), has_aux=True), jax.tree.map(np.asarray, params))


def seeds(quick, count):
    return [pytest.param(seed, marks=() if seed in quick else pytest.mark.slow) for seed in range(count)]


def normal(*shapes):
    rng = np.random.default_rng(0)
    return [rng.standard_normal(shape, np.float32) for shape in shapes]


def assert_close(actual, expected):
    for got, want in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(got, want, atol=1e-4 * max(np.abs(want).max(), 1))


def moved(compiled):
    """The shapes of the vectors that a program gathers or deals out again."""
    results = re.findall(r"= (.*) all-(?:gather|to-all)\(", compiled.as_text())
    shapes = [
        tuple(map(int, shape.split(","))) for shape in re.findall(r"f32\[([\d,]+)\]", " ".join(results))
    ]
    return [shape for shape in shapes if shape[-1] == WIDTH and len(shape) > 2]


@pytest.mark.parametrize("seed", seeds(range(8), 48))
def test_any_mesh_gives_one_devices_result_and_gathers_nothing(seed):
    draw = Draw.of(seed)
    vectors = normal(*draw.shapes(32, WIDTH))
    expected = jax.jit(draw.gradients(WIDTH, implementation="reference"))(*vectors)
    mesh = jax.make_mesh(draw.sizes, draw.names, draw.types)
    placed = jax.device_put(vectors, [NamedSharding(mesh, spec) for spec in draw.specs()])
    gradients = draw.gradients(WIDTH)
    with jax.set_mesh(mesh) if draw.sets_mesh else contextlib.nullcontext():
        compiled = jax.jit(gradients).lower(*placed).compile()
        assert_close(compiled(*placed), expected)
    kinds = [[axis in mesh.auto_axes for axis in draw.axes(dimension)] for dimension in range(3)]
    if moved(compiled) and any(are_auto != sorted(are_auto) for are_auto in kinds):
        pytest.xfail("an Auto axis that lies outside an Explicit one in a dimension is gathered")
    is_mapped_explicitly = draw.is_mapped and set(draw.axes(0)) & set(mesh.explicit_axes)
    if not (is_mapped_explicitly and draw.axes(1)):  # there, a ring gathers the mapped examples
        assert not moved(compiled), draw


@pytest.mark.parametrize("platform", CHIPS)
@pytest.mark.parametrize("seed", seeds(range(4), 48))
def test_any_mesh_lowers_with_the_kernel_at_the_shards_shape(seed, platform):
    if platform == "gpu" and jax.__version_info__ < gpu.MIN_JAX:
        pytest.skip("Mosaic GPU needs a later jax")
    draw = Draw.of(seed)
    mesh = AbstractMesh(draw.sizes, draw.names, draw.types, abstract_device=CHIPS[platform])
    vectors = [
        jax.ShapeDtypeStruct(shape, jnp.bfloat16, sharding=NamedSharding(mesh, spec))
        for shape, spec in zip(draw.shapes(2048, 64), draw.specs(), strict=True)
    ]
    # A compiler that is not here cannot say how Auto axes are used, so the call is told.
    options = {}
    if AUTO in draw.types:
        options["q_sharding"] = P(() if draw.is_mapped else draw.axes(0), draw.axes(1), draw.axes(2))
        options["spmd_axis_name"] = tuple(axis for axis in draw.axes(0) if axis in mesh.auto_axes) or None
        if draw.is_mapped and options["spmd_axis_name"] and set(draw.axes(0)) & set(mesh.explicit_axes):
            pytest.skip("jax.vmap takes no spmd_axis_name for a dimension that an Explicit axis splits too")
    gradients = draw.gradients(64, **options)
    with jax.sharding.use_abstract_mesh(mesh), dispatch.recording() as choices:
        lowered = (
            jax.jit(gradients)
            .trace(*vectors)
            .lower(lowering_platforms=({"gpu": "cuda"}.get(platform, platform),))
        )

    assert {"tpu": "tpu_custom_call", "gpu": "mosaic_gpu"}[platform] in lowered.as_text()
    is_ring = draw.shards(1) > 1 and not draw.decodes
    examples = 1 if draw.is_mapped else BATCH // draw.shards(0)
    for choice in choices:
        assert choice.implementation == platform
        assert choice.operands.q.shape[::2] == (examples, HEADS // draw.shards(2))
        assert choice.operands.k.shape[1] == 2048 // draw.shards(1) // (2 if is_ring else 1)


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=() if name in ("mixed_rope", "cope") else pytest.mark.slow)
        for name in (*ENCODINGS, "self_extend(group=2,window=4)")
    ],
)
@pytest.mark.parametrize("kind", [AUTO, EXPLICIT])
def test_every_encoding_runs_on_any_axes_at_a_length_that_needs_padding(name, kind):
    encoding = in_attention(parse(name).at_length(64))
    case = parity.Case(length=22, heads=4, kv_heads=1, head_dim=encoding.required_head_dim or 8, packed=True)
    inputs, options = parity.example(encoding, case)
    attend = functools.partial(pe.attention, **options)
    expected = jax.jit(functools.partial(attend, implementation="reference"))(**inputs)
    with jax.set_mesh(jax.make_mesh((2, 2, 2), ("b", "t", "h"), (kind,) * 3)):
        inputs |= {x: jax.device_put(inputs[x], P("b", "t", "h" if x == "q" else None)) for x in "qkv"}
        assert_close(jax.jit(attend)(**inputs), expected)


@pytest.mark.parametrize("kind", [AUTO, EXPLICIT])
def test_a_call_outside_jit_keeps_its_arrays_split(kind):
    (q,) = normal((2, 6, 4, WIDTH))
    sharding = NamedSharding(jax.make_mesh((2, 4), ("data", "model"), (kind,) * 2), P("data", None, "model"))
    attend = functools.partial(pe.dot_product_attention, encoding=pe.ALiBi(), local_window_size=(2, 1))
    out = attend(*[jax.device_put(q, sharding)] * 3)
    assert out.sharding.is_equivalent_to(sharding, 4)
    assert_close(out, jax.jit(attend)(q, q, q))


def test_an_axis_may_be_spread_over_the_kv_heads_and_their_width():
    """That is how the compiler splits the heads of a fused projection that has fewer of them than shards."""
    q, features = normal((2, 8, 8, WIDTH), (2, 8, 2 * WIDTH))
    mesh = jax.make_mesh((2, 4), ("data", "model"), (AUTO,) * 2)

    def attend(q, features):
        k = features.reshape(2, 8, 2, WIDTH)
        return pe.attention(q, k, k, encoding=pe.ALiBi())

    placed = jax.device_put((q, features), NamedSharding(mesh, P("data", None, "model")))
    assert_close(jax.jit(attend)(*placed), jax.jit(attend)(q, features))


@pytest.mark.parametrize(("kind", "sets_mesh"), [(AUTO, False), (EXPLICIT, True), (EXPLICIT, False)])
def test_the_flax_layer_decodes_from_a_split_cache(kind, sets_mesh):
    (x,) = normal((2, 9, 4 * WIDTH))
    encoding = pe.Compose(pe.FoX(), pe.RoPE())
    layer = pe.nnx.Attention(
        4, 4 * WIDTH, num_kv_heads=2, encoding=encoding, is_causal=True, rngs=nnx.Rngs(0)
    )
    call = nnx.jit(lambda layer, x, decode: layer(x, decode=decode), static_argnums=2)
    expected = call(layer, x, False)

    mesh = jax.make_mesh((2, 2, 2), ("b", "t", "h"), (kind,) * 3)
    for name in ("query", "key", "value", "out"):
        kernel = getattr(layer, name).kernel
        kernel.set_value(
            jax.device_put(kernel[...], NamedSharding(mesh, P("h") if name == "out" else P(None, "h")))
        )
    prompt, token = jax.device_put((x[:, :8], x[:, 8:]), NamedSharding(mesh, P("b")))
    with jax.set_mesh(mesh) if sets_mesh else contextlib.nullcontext():
        layer.init_cache((2, 16, 4 * WIDTH), sharding=NamedSharding(mesh, P("b", "t", "h")))
        outputs = call(layer, prompt, True), call(layer, token, True)
        assert not moved(call.lower(layer, token, True).compile())
    assert_close(np.concatenate(outputs, axis=1), expected)
    assert layer.cache["keys"]["k"].addressable_shards[0].data.shape == (1, 8, 1, WIDTH)


def test_a_tpu_says_what_it_assumes_of_auto_axes_or_asks(caplog):
    mesh = AbstractMesh((2, 4), ("x", "y"), (AUTO,) * 2, abstract_device=CHIPS["tpu"])

    def shard_shape(*shape):
        with jax.sharding.use_abstract_mesh(mesh), dispatch.recording() as choices:
            jax.eval_shape(lambda q: pe.attention(q, q, q), jax.ShapeDtypeStruct(shape, jnp.bfloat16))
        return choices[0].operands.q.shape

    dispatch.warn_once.cache_clear()
    assert shard_shape(8, 128, 8, 64) == (4, 128, 2, 64)
    assert "assumes P('x', None, 'y')" in caplog.text
    with pytest.raises(pe.UserError, match=r"Auto axis 'y'.*pass q_sharding"):
        shard_shape(2, 128, 6, 64)


def test_programs_that_differ_only_in_their_kernel_are_told_apart():
    """JAX's cache of compiled programs goes by their text."""
    q = jax.device_put(*normal((8, 4, 1, 2)), NamedSharding(jax.make_mesh((8,), ("x",), (AUTO,)), P("x")))
    texts = [jax.jit(functools.partial(pe.attention, scale=x)).lower(q, q, q).as_text() for x in (1.0, 2.0)]
    assert len({re.sub(r'backend_config = "\d+"', "", text) for text in texts}) == 2


def in_shard_map(attend, mesh=None, kv_spec=None, **settings):
    """`attend(params, q, k, v)` on shards of examples and heads."""
    mesh, spec = mesh or jax.make_mesh((2, 4), ("x", "y"), (AUTO,) * 2), P("x", None, "y")
    in_specs = P(), spec, kv_spec or spec, kv_spec or spec
    return jax.shard_map(attend, mesh=mesh, in_specs=in_specs, out_specs=spec, **settings)


def numbered(encoding, **options):
    def attend(params, q, k, v):
        heads = {"head_offset": jax.lax.axis_index("y") * q.shape[2], "num_heads": 4 * q.shape[2]}
        return pe.attention(q, k, v, encoding=encoding, params=params, is_causal=True, **heads, **options)

    return attend


def gradients_of(attend):
    return jax.jit(jax.grad(lambda *inputs: jnp.sin(attend(*inputs).astype(jnp.float32)).sum(), (0, 1, 2, 3)))


@pytest.mark.parametrize(
    ("encoding", "options"),
    [
        (pe.Compose(pe.ALiBi(), pe.T5Bias(), pe.MixedRoPE(), KeysByHead()), {}),
        (pe.CoPE(), {}),
        (pe.Compose(pe.ALiBi(), pe.PoPE()), {"implementation": "tpu", "interpret": True}),
    ],
)
def test_split_heads_in_a_shard_map_keep_their_numbers(encoding, options):
    vectors = normal((2, 12, 8, 8), (2, 12, 4, 8), (2, 12, 4, 8))
    params = encoding.init(jax.random.key(0), num_heads=8, head_dim=8)

    def whole(params, *vectors):
        return pe.attention(
            *vectors, encoding=encoding, params=params, is_causal=True, implementation="reference"
        )

    sharded = in_shard_map(jax.checkpoint(numbered(encoding, **options)))
    assert_close(gradients_of(sharded)(params, *vectors), gradients_of(whole)(params, *vectors))


@pytest.mark.parametrize("platform", CHIPS)
def test_a_shard_map_with_its_defaults_lowers_for_every_chip(platform):
    if platform == "gpu" and jax.__version_info__ < gpu.MIN_JAX:
        pytest.skip("Mosaic GPU needs a later jax")
    mesh = AbstractMesh((2, 4), ("x", "y"), (AUTO,) * 2, abstract_device=CHIPS[platform])
    encoding = pe.Compose(pe.ALiBi(), pe.T5Bias(), pe.PoPE())
    params = jax.eval_shape(lambda: encoding.init(jax.random.key(0), num_heads=8, head_dim=64))
    q = jax.ShapeDtypeStruct((2, 1024, 8, 64), jnp.bfloat16)
    policy = jax.checkpoint_policies.save_only_these_names("attention_out", "attention_lse")
    sharded = in_shard_map(jax.checkpoint(numbered(encoding, implementation=platform), policy=policy), mesh)
    with jax.sharding.use_abstract_mesh(mesh):
        traced = gradients_of(sharded).trace(params, q, q, q)
        text = traced.lower(lowering_platforms=({"gpu": "cuda"}.get(platform, platform),)).as_text()
    assert (
        len(re.findall("custom_call @(?:tpu_custom_call|mosaic_gpu)", text)) == {"tpu": 2, "gpu": 3}[platform]
    )


@pytest.mark.parametrize("check_vma", [True, False])
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"encoding": pe.ALiBi()}, "depends on each head's number.*num_heads.*head_offset"),
        ({"encoding": pe.AxialALiBi()}, "depends on each head's number"),
        ({"encoding": KeysByHead()}, "depends on each head's number"),
        ({"encoding": pe.ALiBi(), "num_heads": 8}, "every shard would start at head 0"),
        ({"encoding": pe.PoPE(), "params": {"phase": np.zeros((8, 8))}}, "needs params shaped.*head_offset"),
        ({"head_offset": 2}, "pass num_heads"),
    ],
)
def test_a_shard_that_cannot_know_its_heads_is_refused(options, message, check_vma):
    sharded = in_shard_map(lambda _, *vectors: pe.attention(*vectors, **options), check_vma=check_vma)
    with pytest.raises(pe.UserError, match=message):
        jax.eval_shape(sharded, {}, *normal(*[(2, 4, 8, 8)] * 3))


def test_a_shard_needs_no_numbers_for_parameters_that_are_split_with_the_heads():
    q, table = normal((2, 6, 8, 8), (32, 8))

    def attend(q, table):
        return pe.attention(q, q, q, encoding=pe.T5Bias(), params={"table": table})

    mesh, spec = jax.make_mesh((2, 4), ("x", "y"), (AUTO,) * 2), P("x", None, "y")
    sharded = jax.shard_map(attend, mesh=mesh, in_specs=(spec, P(None, "y")), out_specs=spec)
    assert_close(jax.jit(sharded)(q, table), jax.jit(attend)(q, table))


@pytest.mark.parametrize(("encoding", "kv_heads"), [(pe.ALiBi(), 2), (KeysByHead(), 1)])
def test_shards_that_share_keys_which_they_would_misread_are_refused(encoding, kv_heads):
    sharded = in_shard_map(numbered(encoding), kv_spec=P("x"))
    with pytest.raises(pe.UserError, match="cannot tell which KV head"):
        jax.eval_shape(sharded, {}, *normal((2, 4, 8, 8), *[(2, 4, kv_heads, 8)] * 2))


@pytest.mark.filterwarnings("ignore::DeprecationWarning:(keras|equinox)")
def test_the_guide_to_other_models_runs(monkeypatch, tmp_path):
    monkeypatch.setenv("KERAS_BACKEND", "jax")
    monkeypatch.setenv("KERAS_HOME", str(tmp_path))
    for package in ("equinox", "keras"):
        pytest.importorskip(package)
    page = (ROOT / "docs/guides/other-models.md").read_text()
    exec("\n".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL)), scope := {"__name__": __name__})

    for name in ("on_mesh", "stated", "by_hand"):
        assert scope[name].addressable_shards[0].data.shape == (4, 32, 2, 16)
        assert_close(scope[name], scope["out"])
    assert np.abs(scope["gradients"].params["phase"]).max() > 0
    first, *_, last = scope["history"].history["loss"]
    assert last < first
    assert scope["model"].output_shape == (None, None, 4, 16)
    initial = scope["pope"].init(jax.random.key(0), num_heads=4, head_dim=16)["phase"]
    phase = scope["model"].layers[-1].phase.value
    assert np.any(phase != initial) and phase.max() <= 0
