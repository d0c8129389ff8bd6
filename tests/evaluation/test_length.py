import math

import numpy as np
import pytest
from scipy import stats

from pe_jax.data.prepared.dataset import Split
from pe_jax.errors import UserError
from pe_jax.evaluation import statistics
from pe_jax.evaluation.measures import length, perplexity
from tests import toys


def split(*sizes):
    rng = np.random.default_rng(0)
    documents = [[256, *rng.integers(0, 256, size)] for size in sizes]
    return Split(
        {"tokens": np.concatenate(documents).astype(np.uint16)}, np.cumsum([0, *map(len, documents)])
    )


SPLIT = split(44, 5, 44, 44)
TARGETS = length.choose_targets(SPLIT, [40, 8], 8, 1000)


def test_targets_do_not_overlap_and_have_their_own_document_before_them():
    assert (TARGETS.span, TARGETS.documents.tolist()) == (4, [0, 0, 2, 2, 3, 3])
    assert (np.diff(TARGETS.ends) >= 4).all()
    assert (TARGETS.ends - 41 >= SPLIT.offsets[TARGETS.documents]).all()


def test_the_same_targets_are_scored_at_each_length_with_paired_intervals():
    subject = toys.subject(train_length=8)
    short, long = length.evaluate(subject, TARGETS)
    near, far = (
        np.array([toys.losses(subject.model, SPLIT.tokens[end - n - 1 : end])[-4:] for end in TARGETS.ends])
        for n in (8, 40)
    )
    assert (short["loss"], long["loss"], long["control_loss"]) == pytest.approx(
        (near.mean(), far.mean(), near.mean()), abs=1e-5
    )
    assert (short["gain"], short["tokens"], long["tokens"], long["documents"]) == (0, 24, 24, 3)
    assert long["bits_per_byte"] == pytest.approx(long["loss"] / math.log(2))
    paired = stats.ttest_rel(near.reshape(3, -1).mean(1), far.reshape(3, -1).mean(1)).confidence_interval()
    assert (long["gain"] - long["gain_margin"], long["gain"] + long["gain_margin"]) == pytest.approx(
        paired, abs=1e-4
    )

    uniform = length.evaluate(toys.subject(toys.model(spread=0), train_length=8, name="uniform"), TARGETS)
    *_, compared, elsewhere = length.compare(
        [*(row | {"targets": "these"} for row in [short, long, *uniform]), uniform[1] | {"targets": "other"}]
    )
    assert compared["perplexity"] == pytest.approx(toys.VOCAB, rel=1e-5)
    assert compared["difference"] == pytest.approx(math.log(toys.VOCAB) - far.mean(), abs=1e-5)
    assert compared["difference_margin"] == pytest.approx(long["loss_margin"], abs=1e-5)
    assert "difference" not in elsewhere


def test_a_long_span_takes_one_pass_at_a_great_length_and_several_at_a_short_one():
    subject, text = toys.subject(train_length=8), split(50, 49)
    targets = length.choose_targets(text, [8, 40], 8, 1000, span=10)
    assert targets.ends.tolist() == [51]

    def losses(end, context, last):
        return toys.losses(subject.model, text.tokens[end - context - 1 : end])[-last:]

    near, far = np.concatenate([losses(43, 8, 2), losses(47, 8, 4), losses(51, 8, 4)]), losses(51, 40, 10)
    short, long = length.evaluate(subject, targets)
    assert (short["loss"], long["loss"], long["control_loss"], long["bytes"]) == pytest.approx(
        (near.mean(), far.mean(), near.mean(), 10), abs=1e-5
    )
    with pytest.raises(UserError, match="length 40 and a span of 11: the longest allows 50"):
        length.choose_targets(text, [8, 40], 8, None, span=11)
    with pytest.raises(UserError, match="a span of 10 targets is more than the 9"):
        length.choose_targets(text, [8, 40], 8, 9, span=10)


def test_intervals_cover_the_truth_when_documents_differ_in_size_and_level():
    rng, counts = np.random.default_rng(0), np.array([40, 60, 80, 100, 120, 90, 70, 50])
    draws = rng.normal(size=(2000, 8)) * counts + rng.normal(size=(2000, 8)) * np.sqrt(counts)
    covered = [abs(sums.sum() / counts.sum()) < statistics.clustered_margin(sums, counts) for sums in draws]
    assert 0.92 < np.mean(covered) < 0.97
    assert statistics.clustered_margin(np.ones(1), np.ones(1)) is None


def test_a_length_is_never_shortened_silently():
    with pytest.raises(UserError, match="the longest allows 44"):
        length.choose_targets(SPLIT, [45], 8, None)
    learned = toys.model(encoding="learned", length=20)
    with pytest.raises(UserError, match="holds 20 positions"):
        length.choose_lengths([8, 21], 8, [learned], [SPLIT])
    assert length.choose_lengths(None, 8, [learned], [SPLIT]) == [8, 16]


def test_the_default_work_is_bounded_at_great_lengths():
    book = split(200_000)
    assert [len(length.choose_targets(book, [128, n], 128, None).ends) for n in (1280, 65536)] == [128, 4]


@pytest.mark.parametrize("size", [1, 7, 8, 9, 16, 17, 30])
@pytest.mark.parametrize("stride", [1, 3, 8])
def test_windows_count_each_target_once_with_all_the_context_that_fits(size, stride):
    windows = list(perplexity.windows(np.arange(size + 1), 8, stride))
    assert [target for tokens, start in windows for target in tokens[start:]] == [*range(1, size + 1)]
    assert {len(tokens) - 1 for tokens, _ in windows} == {min(size, 8)}
    assert all(len(tokens) - start <= stride for tokens, start in windows[1:])


def test_perplexity_weighs_tokens_and_not_windows():
    subject, text = toys.subject(), split(11, 2)
    (row,) = perplexity.evaluate(subject, text, 8, 4)
    parts = [(0, 9, 8), (3, 12, 3), (12, 15, 2)]
    expected = np.concatenate(
        [toys.losses(subject.model, text.tokens[a:b])[-count:] for a, b, count in parts]
    )
    assert (row["perplexity"], row["tokens"]) == pytest.approx((np.exp(expected.mean()), 13), rel=1e-5)
    (row,) = perplexity.evaluate(toys.subject(toys.model(spread=0)), text, 8, 3, tokens=12)
    assert (row["perplexity"], row["tokens"]) == pytest.approx((toys.VOCAB, 12), rel=1e-5)
