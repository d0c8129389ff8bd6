"""Each analysis, on a case whose answer is known."""

import itertools
import math

import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special
from scipy.spatial import distance as distances

from pe_jax.data.tokenizers import Bytes
from pe_jax.errors import UserError
from pe_jax.evaluation.analyses import (
    distance,
    divergence,
    entropy,
    mass,
    probes,
    readout,
    samples,
    similarity,
)
from pe_jax.evaluation.analyses.samples import Sample
from pe_jax.evaluation.measures import retrieval
from pe_jax.models import capture, weights
from tests import oracle, toys

RNG = np.random.default_rng(0)
SAMPLE = Sample(RNG.integers(256, size=(6, 32)), np.arange(6))


def built(arrays=(), **options):
    """A model whose weights are zeros but for its embeddings, its norms and the `arrays` named by their ends."""
    structure, own = weights.split(toys.model(spread=1, **options))
    kept = {name: x if "embedding" in name else 0 * x + name.endswith("scale") for name, x in own.items()}
    for ending, value in dict(arrays).items():
        kept |= {
            name: jnp.broadcast_to(value, x.shape).astype(x.dtype)
            for name, x in own.items()
            if name.endswith(ending)
        }
    return toys.subject(structure.merge(kept))


def looking_back(lag):
    """Every head attends to the token `lag` before."""
    return built({"encoding.table": 50.0 * (np.arange(32) == lag)[:, None]}, encoding="t5")


@pytest.mark.parametrize("line", ["fox", "pope+window(5)", "shaw+chunk(7)"])
def test_chosen_rows_of_attention_give_the_oracles_output(line, monkeypatch):
    monkeypatch.setattr(capture, "_LOGITS_AT_ONCE", 2 * 4 * 32)
    (layer,), rows = capture.layers(toys.model(encoding=line), SAMPLE.tokens[:1]), np.array([0, 3, 9, 20, 31])
    parts = [x[0] for _, x in layer.attention(rows)]
    assert [x.shape for x in parts] == [(4, 2, 32), (4, 2, 32), (4, 1, 32)]
    x, q, k, v, positions = (np.asarray(each[0]) for each in layer.inputs[:5])
    masks = {"window": layer.kind.window, "segments": 1 + positions // (layer.kind.chunk or 32)}
    expected = oracle.attention(
        layer.kind.encoding, layer.params, x, q, k, v, positions, causal=True, **masks
    )
    found = np.einsum("hrs,shd->rhd", np.concatenate(parts, axis=1), v.repeat(2, axis=1))
    np.testing.assert_allclose(found, expected[rows], atol=1e-4)


def test_the_read_outs_control_shuffles_within_each_sequence(monkeypatch):
    monkeypatch.setattr(readout.Analysis, "sample", lambda self, source: SAMPLE)
    plain, shuffled = (readout.Readout.of({"shuffled": x}, str).sample(None).tokens for x in (False, True))
    np.testing.assert_array_equal(plain, SAMPLE.tokens)
    np.testing.assert_array_equal(np.sort(shuffled), np.sort(plain))
    assert np.mean(shuffled == plain) < 0.5


def test_a_probe_finds_a_table_of_positions_and_not_its_absence():
    tokens = np.random.default_rng(0).integers(256, size=(30, 32))
    table = 4 * np.random.default_rng(1).standard_normal((64, 24)) * (np.arange(64) < 16)[:, None]
    rows = probes.evaluate(
        built({"encoding.table": table}, encoding="learned"), Sample(tokens, np.arange(30))
    )
    assert [(row["positions"], row["layer"]) for row in rows] == list(
        itertools.product(["inside", "beyond"], [0, 1])
    )
    assert rows[0]["error"] < 0.05
    assert (rows[2]["relative_error"], rows[2]["chance"]) == (pytest.approx(0.75, abs=0.1), (16**2 - 1) / 48)
    with pytest.raises(UserError, match="needs two or more"):
        probes.evaluate(toys.subject(), Sample(tokens, np.zeros(30)))


@pytest.mark.parametrize("strength", [0, 2, 8])
def test_a_probe_reads_a_planted_signal_nearly_as_well_as_can_be_done(strength):
    """One channel rises with position, under unit noise. Bayes' rule gives the least error that any probe can have."""
    places = np.arange(64)
    means = strength * np.linspace(-0.5, 0.5, 64)[:, None] * np.eye(32)[0]
    known, unknown = (means + np.random.default_rng(0).standard_normal((2, 128, 64, 32))).astype(np.float32)
    posterior = special.softmax(unknown @ means.T - (means**2).sum(axis=1) / 2, axis=-1)
    best = (posterior @ np.abs(places[:, None] - places)).argmin(axis=-1)
    assert np.abs(probes.guess(known, unknown) - places).mean() < 1.12 * np.abs(best - places).mean()


def test_a_probe_cannot_score_by_remembering_documents():
    """Each document repeats one sequence, so a probe that was scored on its own documents would be perfect."""
    tokens = np.repeat(np.random.default_rng(0).integers(256, size=(6, 16)), 5, axis=0)
    rows = probes.evaluate(built(encoding="nope"), Sample(tokens, np.repeat(np.arange(6), 5)))
    assert rows[0]["relative_error"] > 0.6


def test_similarity_of_moving_and_running_averages():
    noise, lags = np.random.default_rng(0).standard_normal((2, 71, 4000)), np.array([1, 2, 4, 8, 16])
    moving = np.mean([noise[:, n : n + 64] for n in range(8)], axis=0)
    np.testing.assert_allclose(similarity.cosines(moving, lags), np.maximum(1 - lags / 8, 0), atol=0.02)
    assert similarity.adjacency(np.cumsum(noise[:, :32], axis=1)) > 0.999
    assert similarity.adjacency(noise) == pytest.approx(0.5, abs=0.03)


def test_adjacency_counts_pairs_and_halves_ties():
    x = np.eye(3)[np.random.default_rng(0).integers(3, size=(1, 12))]
    shares = [
        np.mean(
            [(np.sign(x[0, k] @ (x[0, j] - x[0, i])) + 1) / 2 for i, j in itertools.combinations(range(k), 2)]
        )
        for k in range(6, 12)
    ]
    assert similarity.adjacency(x) == pytest.approx(np.mean(shares))


AVERAGING = {"value.kernel": np.eye(256), "out.kernel": 30 * np.eye(256)}
WIDE = {"width": 256, "heads": 2, "kv_heads": 2, "mlp_width": 1}


def test_a_window_of_uniform_attention_is_a_moving_average():
    rows = similarity.evaluate(built(AVERAGING, encoding="window(4)", **WIDE), SAMPLE)
    found = {(row["layer"], row["lag"]): row["cosine"] for row in rows}
    assert [found[1, lag] for lag in (1, 2, 4, 8)] == pytest.approx([0.75, 0.5, 0, 0], abs=0.06)
    assert found[0, 1] == pytest.approx(0, abs=0.03)


def test_a_head_that_compares_like_with_like_reads_lag_from_a_moving_average():
    signs = np.diag(np.repeat([1, -1], 128))  # the second head prefers what is unlike
    arrays = {f"0.attention.{name}": x for name, x in AVERAGING.items()}
    arrays |= {"1.attention.query.kernel": np.eye(256), "1.attention.key.kernel": signs}
    rows = readout.evaluate(built(arrays, encoding="window(4), nope", layers=2, **WIDE), SAMPLE)
    like, unlike = readout.by_head(rows)[2:]
    assert like["gap"] == pytest.approx(0.75 * 128**0.5, rel=0.15) == -unlike["gap"]
    assert like["alignment"] > 20 * like["random"] < -unlike["alignment"]
    assert max(row["lag"] for row in rows if row["layer"] == 0) == 3


def test_alignment_is_the_cosine_of_whole_matrices_over_several_batches(monkeypatch):
    monkeypatch.setattr(samples, "_TOKENS_AT_ONCE", 64)
    model = toys.model(encoding="nope", layers=1)
    (layer,) = capture.layers(model, SAMPLE.tokens)
    x = np.asarray(layer.inputs.x, float)
    moments = {d: np.einsum("bti,btj->ij", x[:, 16:], x[:, 16 - d : 32 - d]) for d in range(17)}
    contrast = sum(moments[d] for d in (1, 2, 3, 4)) - sum(moments[d] for d in (8, 11, 13, 16))

    def cosine(query, key):
        return 1 - distances.cosine((query @ key.T).ravel(), contrast.ravel())

    queries = np.split(np.asarray(layer.mixer.query.kernel[...], float), 4, axis=1)
    keys = np.split(np.asarray(layer.mixer.key.kernel[...], float), 2, axis=1)
    rows = readout.by_head(readout.evaluate(toys.subject(model), SAMPLE))
    expected = [cosine(query, keys[head // 2]) for head, query in enumerate(queries)]
    assert [row["alignment"] for row in rows] == pytest.approx(expected, abs=1e-5)
    drawn = [cosine(*pair) for pair in RNG.standard_normal((4000, 2, *keys[0].shape))]
    assert rows[0]["random"] == pytest.approx(np.sqrt(np.mean(np.square(drawn))), rel=0.04)


def test_the_mean_logit_of_a_bias_is_that_bias():
    for row in readout.evaluate(built(encoding="alibi"), SAMPLE):
        assert row["logit"] == pytest.approx(-oracle.alibi_slopes(4)[row["head"]] * row["lag"])


def test_entropy_of_uniform_and_of_certain_attention():
    for row in entropy.evaluate(built(encoding="nope, window(5)", layers=2), SAMPLE):
        keys = min(row["position"], 5 if row["layer"] else 32)
        assert (row["entropy"], row["uniform"]) == pytest.approx([math.log2(keys)] * 2, abs=1e-5)
    assert entropy.evaluate(looking_back(1), SAMPLE)[-1]["entropy"] < 1e-6


def test_distance_of_a_head_that_looks_five_back():
    rows = distance.evaluate(looking_back(5), SAMPLE)
    assert {row["distance"]: (row["mass"], row["peaks"]) for row in rows if row["mass"] > 1e-6} == {8: (1, 1)}
    assert rows[0]["mean_distance"] == pytest.approx(6)


def test_divergence_is_jensen_shannons():
    ours, theirs = np.random.default_rng(0).dirichlet(np.ones(7), (2, 3, 5))
    expected = [[np.mean(distances.jensenshannon(p, q, axis=-1) ** 2) for q in theirs] for p in ours]
    np.testing.assert_allclose(divergence.between_heads(ours, theirs), expected)
    (same,), (apart,) = (divergence.evaluate(looking_back(1), looking_back(lag), SAMPLE) for lag in (1, 0))
    assert (same["divergence"], apart["divergence"]) == pytest.approx((0, math.log(2)), abs=1e-6)


def test_mass_of_uniform_attention_goes_by_size_and_a_window_keeps_to_the_end():
    (problems,) = retrieval.Grid(["span"], [64], [0.5], 2).problems(Bytes()).values()
    rows = mass.evaluate(built(encoding="window(4), nope", layers=2), problems)
    found = {(row["kind"], row["part"]): row["mass"] for row in rows}
    each = np.mean([1 / keys for keys in range(61, 65)])
    assert [found["NoPE", part] for part in mass.PARTS[:3]] == pytest.approx([10 * each, 8 * each, 39 * each])
    assert found["NoPE+window(4)", "end"] == pytest.approx(1)


def test_the_readout_takes_an_offset_norms_gain_as_one_plus_its_scale():
    def alignments(norm, unit):
        structure, named = weights.split(toys.model(encoding="nope", layers=1, qk_norm=True, norm=norm))
        gains = {
            name: np.linspace(0.5, 2, x.shape[-1], dtype=np.float32) + 0 * x for name, x in named.items()
        }
        scales = {name: gains[name] - unit for name in named if name.endswith(".scale")}
        loaded = toys.subject(structure.merge(named | scales))
        return [row["alignment"] for row in readout.by_head(readout.evaluate(loaded, SAMPLE))]

    np.testing.assert_allclose(alignments("offset_rms", 1), alignments("rms", 0), atol=1e-4)
