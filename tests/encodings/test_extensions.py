"""The methods of extension, against float64 attention in which each pair is turned through its own lag."""

import dataclasses
import functools

import jax
import numpy as np
import pytest
from scipy import special

import pe_jax as pe
from pe_jax.encodings import parse
from pe_jax.kernels.checks import contract, parity
from pe_jax.models import assembly, capture
from pe_jax.models.generation import Reader
from tests import oracle, toys

LENGTH = 23


def dual_chunk(t, s):  # chunks of 5
    start = {0: t % 5, 1: min(5 + t % 5, 7)}.get(t // 5 - s // 5, 7)
    return start - s % 5


def streaming(t, s):
    """From a cache that really evicts."""
    cache = []
    for token in range(t + 1):
        cache.append(token)
        if len(cache) > 2 + 4:
            del cache[2]
    return cache.index(t) - cache.index(s) if s in cache else None


LAGS = {
    "self_extend(window=4, group=2)": lambda t, s: t - s if t - s < 4 else t // 2 - s // 2 + 2,
    "rerope(window=4, original_length=6)": lambda t, s: min(t - s, 4),
    "rerope(window=4, leak=3)": lambda t, s: min(t - s, 4 + (t - s - 4) / 3),
    "dual_chunk(size=7, window=2)": dual_chunk,
    "streaming(window=4, sinks=2)": streaming,
}


def expected(text, q, k, v):
    """One head's output for one document."""
    logits = np.full((len(q), len(q)), -np.inf)
    for t, s in zip(*np.tril_indices(len(q)), strict=True):
        if (lag := LAGS[text](t, s)) is not None:
            gain = max(1, np.log(t + 1) / np.log(6)) if "original_length" in text else 1
            logits[t, s] = gain * oracle.rotate(q[t], lag) @ k[s] / q.shape[1] ** 0.5
    return special.softmax(logits, axis=1) @ v


@pytest.mark.parametrize("text", LAGS)
def test_packed_documents_match_the_formula(text):
    q, k, v = np.random.default_rng(0).standard_normal((3, 1, LENGTH, 1, 8))
    sizes = 5, 16, 2
    places = {
        "segment_ids": np.repeat([1, 2, 0], sizes),
        "positions": np.concatenate([*map(np.arange, sizes)]),
    }
    attend = functools.partial(pe.attention, encoding=parse.parse(text), is_causal=True)
    found = np.asarray(jax.jit(attend)(q, k, v, **places))[0, :, 0]
    for part in (slice(5), slice(5, 21)):
        np.testing.assert_allclose(
            found[part], expected(text, *(x[0, part, 0] for x in (q, k, v))), atol=1e-5
        )
    assert not found[21:].any()


@pytest.mark.slow
@pytest.mark.parametrize("text", LAGS)
def test_a_gradient_is_the_formulas_slope(text):
    arrays, step = np.random.default_rng(0).standard_normal((2, 3, LENGTH, 8))

    def total(arrays):
        return pe.attention(*arrays[:, None, :, None], encoding=parse.parse(text), is_causal=True).sum()

    slope = (expected(text, *arrays + 1e-6 * step) - expected(text, *arrays - 1e-6 * step)).sum() / 2e-6
    np.testing.assert_allclose((jax.jit(jax.grad(total))(arrays) * step).sum(), slope, rtol=1e-4)
    assert contract.violations(parse.parse(text)) == []


@pytest.mark.slow
@pytest.mark.parametrize("implementation", ["tpu", "gpu"])
def test_the_kernels_serve_regions(implementation):
    encoding = pe.DualChunk(size=60, window=10)
    case = parity.Case(length=140, batch=1, heads=1, kv_heads=1, head_dim=64, dtype="bfloat16")
    if reason := parity.refusal(encoding, implementation, case, interpret=True):
        pytest.skip(reason)
    assert parity.mismatches(encoding, implementation, case, interpret=True) == {}


def extended(text, **options):
    model = toys.model(**{"encoding": "pope, nope", "layers": 2} | options)
    assembly.add_to_global_layers(model.body, parse.parse(text))
    return model


@pytest.mark.parametrize(
    "text", [pytest.param(text, marks=[] if "stream" in text else pytest.mark.slow) for text in LAGS]
)
@pytest.mark.parametrize("window", [None, pytest.param(9, marks=pytest.mark.slow)])
def test_the_cache_changes_nothing(text, window):
    model = extended(text, **({"encoding": "rope"} if "rerope" in text else {}))
    if window:
        model.body.pattern = tuple(kind._replace(window=window) for kind in model.body.pattern)
    tokens = np.random.default_rng(0).integers(0, 256, (2, 13), np.int32)
    whole = np.asarray(toys.logits(model, np.stack([tokens[0], np.roll(tokens[1], -3)])))
    reader, is_real = Reader(model.body, 2, 13), np.arange(13) >= np.array([[0], [3]])
    chunks = zip(*(np.split(x, (10, 11, 12), axis=1) for x in (tokens, is_real)), strict=True)
    logits = model.logits(np.concatenate([reader.read(*chunk) for chunk in chunks], axis=1))
    np.testing.assert_allclose(logits[0], whole[0], atol=1e-4)
    np.testing.assert_allclose(logits[1, 3:], whole[1, :-3], atol=1e-4)


def test_the_analyses_see_the_regions():
    text = "streaming(window=4, sinks=2)"
    layer = next(capture.layers(extended(text, encoding="rope", layers=1), np.arange(12)[None]))
    ((_, weights),) = layer.attention(np.arange(12))
    q, k = np.asarray(layer.inputs.q[0, :, 3], float), np.asarray(layer.inputs.k[0, :, 1], float)
    np.testing.assert_allclose(weights[0, 3], expected(text, q, k, np.eye(12)), atol=1e-5)


def test_defaults_follow_from_the_training_length():
    found = [
        parse.adaptation(name, 4096) for name in ("self_extend", "rerope(leak=8)", "dual_chunk", "streaming")
    ]
    assert [dataclasses.astuple(each)[1:] for each in found] == [
        (1024, 8),
        (1024, 8, 4096),
        (3072, 512),
        (4092, 4),
    ]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: pe.SelfExtend(window=5, group=2), "does not divide"),
        (lambda: pe.SelfExtend(pe.Learned(8)), "lags alone"),
        (lambda: pe.Streaming(pe.FoX()), "cannot move"),
        (lambda: pe.ReRoPE(pe.PoPE()), "needs RoPE"),
        (lambda: pe.ReRoPE(pe.RoPE(scaling=pe.scalings.Linear(2)), leak=2), "a scaling already"),
        (lambda: parse.adaptation("rerope(of=rope)", 64), "leave out `of`"),
        (lambda: toys.logits(toys.model(encoding="streaming+alibi"), np.arange(4)[None]), "must wrap"),
    ],
)
def test_refusals(make, message):
    with pytest.raises(pe.UserError, match=message):
        make()
