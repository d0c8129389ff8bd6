"""The meaning of `attention`'s arguments, which every implementation shares."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pe_jax as pe
from pe_jax.errors import UserError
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
        ({"v": np.ones((2, 11, 3, 5), np.float16)}, "must all be"),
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
        ({"window": 0}, "window must be"),
        ({"implementation": "xal"}, "did you mean 'xla'"),
        ({"implementation": "tpu"}, "'tpu' implementation cannot"),
    ],
)
def test_bad_arguments_are_explained(change, message):
    with pytest.raises(UserError, match=message):
        pe.attention(**dict(zip("qkv", vectors(), strict=True)) | change)
