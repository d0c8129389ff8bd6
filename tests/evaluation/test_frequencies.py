from unittest import mock

import numpy as np
import pytest

from pe_jax.data.prepared.dataset import Split
from pe_jax.errors import UserError
from pe_jax.evaluation import plots
from pe_jax.evaluation.analyses import frequencies, samples
from pe_jax.models import capture
from tests import oracle, toys

SAMPLE = samples.Sample(np.random.default_rng(0).integers(256, size=(3, 11)), np.arange(3))


def test_captured_layers_end_where_the_model_does():
    model = toys.model(encoding="learned+fox, pope", window=(None, 3), layers=4)
    layers = list(capture.layers(model, SAMPLE.tokens))
    np.testing.assert_allclose(model.body.norm(layers[-1].after), model.body(SAMPLE.tokens), atol=1e-4)
    assert [layer.kind.window for layer in layers] == [None, 3, None, 3]


def test_samples_stay_inside_documents_and_do_not_overlap():
    split = Split({"tokens": np.arange(50)}, np.array([0, 21, 25, 50]))
    sample = samples.choose(split, 10, 100)
    assert (sample.tokens[:, 0].tolist(), sample.documents.tolist()) == ([1, 11, 26, 36], [0, 0, 2, 2])
    assert samples.typical_length(Split({}, np.cumsum([0, 11, 11, 11, 26]))) == 10
    with pytest.raises(UserError, match="the longest has 24"):
        samples.choose(split, 25, 1)


@pytest.mark.parametrize(
    ("encoding", "channels", "size"),
    [
        ("rope", 3, lambda x: np.hypot(x[..., :3], x[..., 3:])),
        ("t5+rope(layout=interleaved, fraction=0.7)", 2, lambda x: np.hypot(x[..., 0:4:2], x[..., 1:4:2])),
        ("pope", 6, oracle.softplus),
    ],
)
def test_sizes_in_the_first_layer_by_hand(encoding, channels, size):
    model = toys.model(encoding=f"{encoding}, nope", layers=2)
    rows = frequencies.evaluate(toys.subject(model), SAMPLE)
    block, x = model.body.stacks[0], np.asarray(model.body.embed.embedding[...], float)[SAMPLE.tokens]
    x = x / np.sqrt((x**2).mean(-1, keepdims=True)) * np.asarray(block.attention_norm.scale[0])
    for name in ("query", "key"):
        projected = (x @ np.asarray(getattr(block.attention, name).kernel[0])).reshape(-1, 6)
        np.testing.assert_allclose([row[name] for row in rows], size(projected).mean(axis=0), rtol=1e-4)
    np.testing.assert_allclose([row["frequency"] for row in rows], 1e4 ** (-np.arange(channels) / channels))
    if encoding == "pope":
        np.testing.assert_allclose(
            [row["phase_by_head"] for row in rows], block.attention.encoding["phase"][0].T
        )
    figure = frequencies.plot(rows)
    assert plots.render(figure, "png")
    assert all(axes.get_visible() for axes in figure.axes)  # no room is kept for phases that no run has


def test_a_model_without_frequencies_is_refused():
    with pytest.raises(UserError, match="neither RoPE nor PoPE"):
        frequencies.Frequencies().check(mock.Mock(abstract_model=lambda: toys.model(encoding="alibi")))
