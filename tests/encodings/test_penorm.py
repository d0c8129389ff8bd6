import jax
import numpy as np
import pytest
from scipy import stats

import pe_jax as pe
from pe_jax.encodings.parse import parse
from pe_jax.errors import UserError
from pe_jax.evaluation.analyses import discriminability


def table(encoding, params, count, width=6):
    return np.asarray(
        encoding.input(params, np.zeros((1, count, width), np.float32), np.arange(count)[None])[0], float
    )


@pytest.mark.parametrize("inner", ["sinusoidal(base=30)", "learned(length=14)"])
@pytest.mark.parametrize("form", ["standardised", "centred", "each_position"])
def test_matches_its_formula_inside_and_past_its_length(inner, form):
    encoding, rng = parse(f"penorm(of={inner}, form={form})").at_length(9), np.random.default_rng(0)
    params = encoding.init_input(jax.random.key(0), model_dim=6)
    params |= {
        "gain": rng.standard_normal(6, np.float32),
        "bias": rng.standard_normal(6, np.float32),
        "scale": 1.5,
    }
    raw = table(encoding.of, params["of"], 14)
    over = raw.T[:, :, None] if form == "each_position" else raw[:9]
    normed = (raw - over.mean(0)) / (1 if form == "centred" else np.sqrt(over.var(0) + 1e-5))
    np.testing.assert_allclose(
        table(encoding, params, 14), 1.5 * (params["gain"] * normed + params["bias"]), atol=1e-4
    )
    np.testing.assert_allclose(
        table(encoding.at_length(4), params, 4), table(encoding, params, 14)[:4], atol=1e-6
    )


@pytest.mark.parametrize("inner", [pe.Sinusoidal(base=30), pe.Learned()])
def test_it_starts_at_the_tables_size_and_leaves_the_embeddings_as_that_would(inner):
    encoding, (x, at) = pe.PeNorm(inner).at_length(64), (np.ones((1, 64, 6), np.float32), np.arange(64)[None])
    params = encoding.init_input(jax.random.key(0), model_dim=6)
    raw, normed = table(encoding.of, params["of"], 64), table(encoding, params, 64)
    assert np.mean(normed**2) == pytest.approx(np.mean(raw**2), rel=0.05)
    np.testing.assert_allclose(
        encoding.input(params, x, at) - normed, encoding.of.input(params["of"], x, at) - raw, atol=1e-5
    )


def test_far_positions_stay_finite():
    encoding = pe.PeNorm(length=128)
    params = encoding.init_input(jax.random.key(0), model_dim=512)
    far = encoding.input(params, np.zeros((1, 3, 512), np.float32), np.array([[10**4, 10**6, 2**31 - 1]]))
    assert np.abs(far).max() < 2 / 1e-5**0.5


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("penorm(of=rope)", "only adds to the input"),
        ("penorm(of=a.py:B)", "a file"),
        ("penorm(of=learned(length=4), length=5)", "past the end"),
    ],
)
def test_what_it_cannot_wrap(text, message):
    with pytest.raises(UserError, match=message):
        parse(text)


@pytest.mark.parametrize(
    ("form", "expected"),
    {"standardised": (0.001, 0.968), "centred": (-0.002, 0.953), "each_position": (0.323, 0.968)}.items(),
)
def test_cosines_of_the_sinusoids_at_512(form, expected):
    encoding = pe.PeNorm(form=form, length=512)
    rows = discriminability.evaluate(
        "x", encoding, encoding.init_input(jax.random.key(0), model_dim=512), 512, 512
    )
    found = [(row["mean_cosine"], row["adjacent_cosine"]) for row in rows]
    np.testing.assert_allclose(found, [(0.420, 0.973), expected], atol=1e-3)


def test_measures_of_orthogonal_rows_ignore_their_size():
    found = discriminability.measure(7 * stats.ortho_group.rvs(5, random_state=0))
    expected = {"mean_cosine": 0, "least_distance": 2**0.5, "uniformity": -4, "effective_rank": 5}
    assert {key: found[key] for key in expected} == pytest.approx(expected)
