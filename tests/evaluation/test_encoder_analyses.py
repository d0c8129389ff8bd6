"""The analyses of encoders, on cases whose answers are known."""

import numpy as np
import pytest
import tokenizers

from pe_jax.data.readers.phenomena import Item
from pe_jax.data.tokenizers import Bytes, HuggingFace
from pe_jax.evaluation.analyses import linguistics, ridge, roles, spectrum, structure, subspaces
from pe_jax.evaluation.analyses.samples import Sample
from pe_jax.models.heads.masked import MaskedModel
from tests.evaluation.test_analyses import built

SAMPLE = Sample(np.random.default_rng(0).choice(list(b"abcdefg."), (30, 32)), np.arange(30))
STREAMS = {"encoding": "streams(width=8)", "causal": False, "kind": MaskedModel, "length": 32, "layers": 2}


def cosine(bin, length=32):
    return np.cos(np.pi * bin * (np.arange(length) + 0.5) / length)


def test_the_spectrum_of_two_slow_waves_and_a_fast_one():
    table = (
        np.outer(cosine(1), 3 * np.eye(8)[0])
        + np.outer(cosine(2), 2 * np.eye(8)[5])
        + np.outer(cosine(20), np.eye(8)[7])
    )
    rows = spectrum.evaluate(built({"body.encoding.table": table + 7}, **STREAMS), SAMPLE)
    assert [(row["layer"], row["peak_bin"]) for row in rows[:3]] == [(0, 1), (0, 2), (0, 20)]
    assert [row["cumulative"] for row in rows[:3]] == pytest.approx([9 / 14, 13 / 14, 1], abs=1e-5)
    assert [row["low_frequency"] for row in rows[:3]] == pytest.approx([1, 1, 0], abs=1e-5)
    assert (rows[-8]["layer"], len(rows[-8]["scores"])) == (1, 30)  # nothing trains the last


def test_angles_between_tables_that_share_one_direction():
    words = np.random.default_rng(0).standard_normal((384, 24)) * (np.arange(24) < 6)
    tilted = np.cos(np.pi / 3) * np.eye(24)[1] + np.sin(np.pi / 3) * np.eye(24)[9]
    table = 30 * (np.outer(cosine(1), np.eye(24)[0]) + np.outer(cosine(2), tilted))
    rows = subspaces.evaluate(
        built({"embedding": words, "encoding.table": table}, encoding="learned", length=32), SAMPLE
    )
    assert [row["degrees"] for row in rows] == pytest.approx([0, 60, 0, 60], abs=1)
    assert 40 < rows[0]["random"] < rows[1]["random"] < 80


@pytest.mark.parametrize("term", roles.TERMS)
def test_a_head_with_one_term_has_that_role(term):
    rng, stream = np.random.default_rng(0), {"semantic": "semantic", "absolute": "position"}.get(term)
    arrays = {
        f"{stream}.{n}.kernel": rng.standard_normal(({"semantic": 24}.get(term, 8), 32))
        for n in ("query", "key")
    }
    arrays = arrays if stream else {"attention.encoding.table": rng.standard_normal((32, 4))}
    subject = built(arrays | {"body.encoding.table": rng.standard_normal((32, 8))}, kv_heads=4, **STREAMS)
    for row in roles.evaluate(subject, Sample(SAMPLE.tokens[:2], SAMPLE.documents[:2])):
        assert (row["role"], row[term]) == (term, pytest.approx(1, abs=1e-4))


def test_structure_targets_and_a_stream_that_holds_only_position():
    expected = [[0, 0, 0], [1, 0, 0.5], [2, 0, 1], [3, 1, 0], [4, 2, 0], [5, 2, 1]]
    np.testing.assert_array_equal(structure.targets(np.array([0, 0, 1, 1, 0, 0], bool)), expected)
    rows = structure.evaluate(built({"body.encoding.table": np.arange(32.0)[:, None]}, **STREAMS), SAMPLE)
    found = {(row["target"], row["stream"]): row["r_squared"] for row in rows if row["layer"] == 0}
    assert found["position", "position"] > 0.999 > found["segment", "position"] > 0.2
    assert (
        max(found["position", "semantic"], found["progress", "position"])
        < 0.1
        < found["progress", "semantic"]
    )


def test_ridge_agrees_with_least_squares_on_an_augmented_system():
    x, y = np.split(np.random.default_rng(0).standard_normal((20, 5)), [3], axis=1)
    z = (x - x.mean(0)) / x.std(0)
    solved = np.linalg.lstsq(np.vstack([z, np.eye(3)]), np.vstack([y - y.mean(0), np.zeros((3, 2))]))[0]
    np.testing.assert_allclose(ridge.predict(x, y, x), z @ solved + y.mean(0), atol=1e-5)


def test_each_fold_is_predicted_by_least_squares_on_the_others():
    rng = np.random.default_rng(0)
    x, y, folds = rng.standard_normal((30, 40)), rng.standard_normal((30, 2)), rng.integers(3, size=30)
    x[:, 0] = 7
    x[:, 1] += 1e4
    x[:, 2] = 5 * (np.arange(30) == 0)  # constant in all folds but one
    predicted = ridge.cross_validated(x, y, folds)
    for is_test in folds == np.arange(3)[:, None]:
        z = (x - x[~is_test].mean(0)) / (x[~is_test].std(0) + 1e-6)
        level = y[~is_test].mean(0)
        system = np.vstack([z[~is_test], np.eye(40)]), np.vstack([y[~is_test] - level, np.zeros((40, 2))])
        np.testing.assert_allclose(
            predicted[is_test], z[is_test] @ np.linalg.lstsq(*system)[0] + level, atol=1e-5
        )


def test_a_probe_reads_the_span_that_it_is_given_and_a_control_exposes_memory():
    rng = np.random.default_rng(0)
    texts = ["\u00e9" + "".join(rng.choice(list("abcdefgh"), 5)) for _ in range(200)]
    phenomena = {
        "here": [Item(t, ((2, 3),), str(t[2] in "abcd"), t) for t in texts],
        "elsewhere": [Item(t, ((2, 3),), str(t[3] in "abcd"), t) for t in texts],
        "rare": [Item(t, ((2, 3),), t[1:3], t) for t in texts],
    }
    blind = linguistics.evaluate(
        built(encoding="nope"), usable := linguistics.without_rare_classes(phenomena)
    )
    assert [row["phenomenon"] for row in blind] == ["here", "elsewhere"]
    assert (blind[0]["f1"], blind[0]["control"], blind[1]["f1"]) == (1, 1, pytest.approx(0.5, abs=0.12))

    empty = [
        row | {"run": "empty"}
        for row in linguistics.evaluate(built({"embedding": 0}, encoding="nope"), usable)
    ]
    rows = linguistics.with_totals(linguistics.compare(blind[:1] + empty[:1] + [blind[0] | {"run": "same"}]))
    assert [row.get("verdict") for row in rows] == [
        None,
        "loss",
        "tie",
        None,
        "0 wins, 1 losses, 0 ties",
        "0 wins, 0 losses, 1 ties",
    ]


def test_spans_of_characters_become_spans_of_tokens():
    assert Bytes().spans("\u00e9 ab", Bytes().encode("\u00e9 ab"), [(0, 1), (2, 4)]) == [
        slice(0, 2),
        slice(3, 5),
    ]
    vocabulary = {piece: n for n, piece in enumerate(["[CLS]", "[UNK]", "gull", "##s", "fly", "a"])}
    pieces = tokenizers.Tokenizer(tokenizers.models.WordPiece(vocabulary, unk_token="[UNK]"))
    pieces.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    lossy, text = HuggingFace(pieces.to_str().encode()), "gulls fly   a"
    assert lossy.spans(text, lossy.encode(text), [(0, 5), (6, 9), (12, 13)]) == [
        slice(0, 2),
        slice(2, 3),
        slice(3, 4),
    ]
