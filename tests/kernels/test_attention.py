"""The meaning of `attention`'s arguments, which every implementation shares."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pe_jax as pe
from pe_jax.encodings import ENCODINGS
from pe_jax.errors import UserError
from pe_jax.kernels import chips
from tests import oracle

both = pytest.mark.parametrize("implementation", ["reference", "xla"])


def vectors(length=11, batch=2):
    rng = np.random.default_rng(0)
    return [rng.standard_normal((batch, length, *shape), np.float32) for shape in ((6, 8), (3, 8), (3, 5))]


@both
@pytest.mark.parametrize(
    ("causal", "window"), [(True, None), (True, 1), (True, 3), (False, None), (False, 3)]
)
def test_masks_match_the_oracle(implementation, causal, window, strict):
    (q, k, v), segments = vectors(), np.array([[2, 2, 2, 2, 2, 1, 1, 1, 2, 0, 0]] * 2)
    options = {
        "segment_ids": segments,
        "is_causal": causal,
        "window": window,
        "implementation": implementation,
    }
    expected = oracle.attention(
        pe.ALiBi(), {}, q[1], q[1], k[1], v[1], range(11), causal=causal, window=window, segments=segments[1]
    )
    np.testing.assert_allclose(pe.attention(q, k, v, encoding=pe.ALiBi(), **options)[1], expected, atol=1e-5)


def test_matches_jax_where_they_overlap():
    q, k, _ = vectors()
    expected = jax.nn.dot_product_attention(q, k, k, is_causal=True, scale=0.7)
    np.testing.assert_allclose(pe.attention(q, k, k, is_causal=True, scale=0.7), expected, atol=1e-5)


@both
def test_fewer_queries_are_the_last_ones_unless_offsets_say_otherwise(implementation):
    q, k, v = vectors()
    attend = functools.partial(
        pe.attention, encoding=pe.RoPE(), is_causal=True, window=6, implementation=implementation
    )
    whole = attend(q, k, v)
    np.testing.assert_allclose(attend(q[:, -3:], k, v), whole[:, -3:], atol=1e-5)
    ragged = attend(np.stack([q[0, 2:5], q[1, 6:9]]), k, v, offset=jnp.array([102, 106]), kv_offset=100)
    np.testing.assert_allclose(ragged, np.stack([whole[0, 2:5], whole[1, 6:9]]), atol=1e-5)


@pytest.mark.parametrize("form", ["number", "array", "traced"])
def test_queries_take_the_keys_positions_and_segments_from_where_they_stand(form):
    q, k, v = vectors()
    keys = {"kv_positions": np.arange(11) ** 2, "kv_segment_ids": np.array([1] * 3 + [2] * 5 + [0] * 3)}
    attend = functools.partial(pe.attention, k=k, v=v, encoding=pe.RoPE(), implementation="reference", **keys)
    starts = [2, 2] if form == "number" else [2, 5]

    def rows(x):
        return np.stack([x[row, start : start + 3] for row, start in enumerate(starts)])

    def part(offset):
        return attend(rows(q), offset=offset, kv_offset=10)

    offset = 12 if form == "number" else 10 + np.array(starts)
    call = jax.jit(part) if form == "traced" else part
    np.testing.assert_allclose(call(offset), rows(attend(q)), atol=1e-5)
    if form == "traced":
        assert np.isnan(call(np.array([12, 19]))[0]).all()


def test_wide_integers_that_cannot_be_refused_give_nan_and_the_rest_are_right():
    q, k, v = vectors()
    attend = functools.partial(pe.attention, q, k, v, encoding=pe.RoPE(), implementation="reference")
    traced, steps = jax.jit(lambda positions: attend(positions=positions)), np.arange(11, dtype=np.uint32)
    np.testing.assert_allclose(traced(steps + (2**31 - 11)), attend(window=2**62), atol=1e-5)
    assert np.isnan(traced(steps + (2**31 - 10))).all()
    np.testing.assert_array_equal(attend(segment_ids=steps // 4 + 2**31), attend(segment_ids=steps // 4 + 1))
    for function in (pe.rope, pe.pope):
        assert np.isnan(jax.jit(function)(q, steps + 2**31)).all()
        with pytest.raises(UserError, match="must fit in int32"):
            function(q, np.arange(11) + 2**32)


@dataclasses.dataclass(frozen=True)
class Cosine(pe.Encoding):
    """Its hooks are not finite on zeros."""

    def query(self, params, q, positions, context):
        return q / jnp.linalg.norm(q, axis=1, keepdims=True)

    key = query

    def prepare(self, params, layer, carry=None):
        return pe.Prepared({}, {"gate": jax.nn.sigmoid(layer.x[..., :1].cumsum(axis=1))})

    def score(self, params, logits, rows, cols, context):
        return logits / cols.side["gate"]


@pytest.mark.parametrize("name", ["fox", "shaw", "xl", "sipe", "xpos", "swan", "llama4", "fire", "cosine"])
def test_junk_in_padding_changes_no_result_and_no_gradient(name):
    encoding, segments = ENCODINGS.get(name, Cosine)(), np.array([[0, 0, 1, 1, 1, 0, 2, 2, 2, 0, 0]] * 2)
    params = encoding.init(jax.random.key(0), num_heads=6, head_dim=8, model_dim=8)
    tables = encoding.init_input(jax.random.key(0), model_dim=8)

    @jax.jit
    @functools.partial(jax.value_and_grad, argnums=(0, 1))
    def results(params, floats, positions, padding):
        tags = encoding.tag(tables, floats[0], positions % 11)[1]
        layer = pe.Layer(*floats, positions, tags).without_padding(padding)
        options = dict(zip(("side", "kv_side"), encoding.prepare(params, layer), strict=False))
        options |= {"positions": positions, "segment_ids": segments, "implementation": "reference"}
        return jnp.sin(
            pe.attention(*floats[1:], encoding=encoding, params=params, is_causal=True, **options)
        ).sum()

    def holding(value, position, padding):
        floats = [vectors()[0][:, :, 0], *vectors()]
        for x in floats:
            x[segments == 0] = value
        return jax.tree.leaves(results(params, floats, np.where(segments, np.arange(11), position), padding))

    cases = [(1e30, 2**31 - 1, segments), (np.nan, -(2**31), segments)]
    cases += [(np.nan, -(10**6), np.ones_like(segments))] * (name != "cosine")  # as if `prepare` was not told
    for case in cases:
        for actual, expected in zip(holding(*case), holding(0, 0, segments), strict=True):
            np.testing.assert_allclose(actual, expected, atol=1e-5, equal_nan=False)


def test_positions_in_padding_are_not_checked():
    q, k, v = vectors()
    attend = functools.partial(pe.attention, q, k, v, encoding=pe.XPos(), is_causal=True)
    segments, positions = np.array([0] + [1] * 9 + [0]), np.array([-1, *range(9), 2**40])
    expected = attend(segment_ids=segments)
    np.testing.assert_allclose(attend(segment_ids=segments, positions=positions), expected, atol=1e-5)


def test_xpos_in_float16_is_right_to_the_end_of_its_range(monkeypatch):
    monkeypatch.setattr(chips, "current", lambda: chips.Chip("gpu", "any"))  # a CPU widens every call
    halves = [x.astype(np.float16) for x in vectors()]
    options = {"encoding": pe.Compose(pe.XPos(), pe.ALiBi()), "is_causal": True, "kv_offset": 24_576 - 11}
    out = pe.attention(*halves, **options, implementation="xla")
    assert out.dtype == jnp.float16
    expected = pe.attention(*vectors(), **options | {"kv_offset": 0}, implementation="reference")
    np.testing.assert_allclose(out, expected, atol=5e-3)
    with pytest.raises(UserError, match="overflows float16"):
        pe.attention(*halves, **options, implementation="cudnn")


@both
def test_halves_of_the_keys_merge_by_their_log_sum_exp(implementation):
    q, k, v = vectors()
    attend = functools.partial(
        pe.attention, encoding=pe.ALiBi(), is_causal=True, implementation=implementation
    )
    (a, a_lse), (b, b_lse) = (
        attend(q, k[:, s], v[:, s], offset=0, kv_offset=s.start, return_lse=True)
        for s in (slice(0, 4), slice(4, 11))
    )
    share = jax.nn.sigmoid(a_lse - b_lse)[..., None]
    np.testing.assert_allclose(share * a + (1 - share) * b, attend(q, k, v), atol=1e-5)


@both
def test_rows_that_see_nothing_give_zeros_and_finite_gradients(implementation):
    def loss(qkv):
        out, lse = pe.attention(
            *qkv, offset=-4, is_causal=True, return_lse=True, implementation=implementation
        )
        return out.sum() + jnp.logaddexp(lse, lse).sum(), out

    gradients, out = jax.grad(loss, has_aux=True)(vectors())
    assert not np.any(out[:, :4])
    assert np.all(out[:, 4:])
    assert all(np.isfinite(g).all() for g in gradients)
    assert not np.any(gradients[0][:, :4])


@both
def test_vmap_of_grad(implementation):
    qkv, segments = vectors(300, batch=3), np.arange(300) // np.array([[300], [100], [7]]) + 1

    def loss(qkv, segments):
        options = {"encoding": pe.RoPE(), "is_causal": True, "implementation": implementation}
        return jnp.sin(pe.attention(*qkv, segment_ids=segments, **options)).sum()

    mapped = jax.jit(jax.vmap(jax.grad(loss)))([x[:, None] for x in qkv], segments[:, None])
    for got, want in zip(mapped, jax.jit(jax.grad(loss))(qkv, segments), strict=True):
        np.testing.assert_allclose(got[:, 0], want, atol=1e-4)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"q": np.ones((2, 11, 8), np.float32)}, "batch, length, heads, width"),
        ({"q": np.ones((2, 11, 4, 8), np.float32)}, "multiple of the KV heads"),
        ({"q": np.ones((2, 11, 6, 4), np.float32)}, "agree in batch and width"),
        ({"v": np.ones((2, 10, 3, 5), np.float32)}, "k and v must agree"),
        ({"v": np.ones((2, 11, 3, 5), np.int32)}, "must be float32"),
        ({"encoding": pe.PoPE()}, "needs params shaped"),
        ({"encoding": pe.PoPE(), "params": {"phase": np.zeros((3, 8))}}, r"\(6, 8\)"),
        ({"encoding": pe.RoPE}, "must be an instance"),
        ({"encoding": pe.XPos()}, "only with is_causal"),
        ({"encoding": pe.Shaw()}, "prepare"),
        ({"positions": np.ones((2, 11))}, "must be integers"),
        ({"segment_ids": np.ones((2, 12), int)}, "must have shape"),
        (
            {"q": np.ones((2, 3, 6, 8), np.float32), "segment_ids": np.ones((2, 3), int)},
            "pass kv_segment_ids",
        ),
        ({"side": {"gate": np.ones((2, 11, 4))}}, "heads divides 6"),
        ({"encoding": pe.Sinusoidal()}, "does not act in attention"),
        ({"encoding": pe.SiPE(pe.Learned(20))}, "does not act in attention"),
        ({"segment_ids": np.ones(11, int), "offset": 3}, "pass kv_segment_ids beside"),
        ({"positions": np.arange(11), "offset": np.array([0, 1])}, "pass kv_positions beside"),
        (
            {"q": np.ones((2, 3, 6, 8), np.float32), "kv_positions": np.arange(11), "offset": 9},
            "pass positions",
        ),
        ({"positions": 2**31 - 4 + np.arange(11)}, "positions must fit in int32"),
        ({"kv_positions": jnp.full(11, 2**31, jnp.uint32)}, "kv_positions must fit in int32"),
        ({"segment_ids": np.arange(11) << 32}, "segment_ids must fit in int32"),
        ({"offset": 2**32, "kv_offset": 2**32}, "offset must fit in int32"),
        ({"kv_offset": 2**31 - 5}, "offset plus index must fit"),
        ({"offset": 2**31 - 20}, "places apart"),
        ({"encoding": pe.ALiBi(), "positions": [-5] + [2**31 - 1] * 10}, "differences of positions"),
        ({"window": 0}, "window must be"),
        ({"implementation": "xal"}, "did you mean 'xla'"),
        ({"implementation": "tpu"}, "'tpu' implementation cannot"),
    ],
)
def test_bad_arguments_are_explained(change, message):
    with pytest.raises(UserError, match=message):
        pe.attention(**dict(zip("qkv", vectors(), strict=True)) | change)


@pytest.mark.parametrize("wrong", [lambda q: q[:1], lambda q: q[:, :4]], ids=["length", "width"])
def test_a_hook_that_gives_the_wrong_shape_is_named(wrong):
    @dataclasses.dataclass(frozen=True)
    class Misshapen(pe.Encoding):
        def query(self, params, q, positions, context):
            return wrong(q)

    with pytest.raises(UserError, match=r"Misshapen\(\) must map each query and key"):
        pe.attention(*vectors(), encoding=Misshapen())
