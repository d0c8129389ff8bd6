"""`pe.show` against each encoding's closed form."""

import dataclasses
import json

import numpy as np
import pytest

import pe_jax as pe
from pe_jax.cli import main
from pe_jax.encodings import AXIAL_ENCODINGS, ENCODINGS

SIZES = {"heads": 2, "head_dim": 8, "train_length": 16}
SLOPES = np.array([[2.0**-4], [2.0**-8]])


@dataclasses.dataclass(frozen=True)
class Mine(pe.Encoding):
    def key(self, params, k, positions, context):
        return k * (1 + positions[:, None] // 4 % 2)  # periodic, but no wave

    def lag_bias(self, params, lag, context):
        return -0.5 * context.head * lag


def test_the_command_draws_and_gives_the_closed_forms(tmp_path, capsys):
    flags = ["--heads=2", "--head-dim=8", "--train-length=16", f"--out={tmp_path / 'a.svg'}", "--json"]
    assert main(["show", "rope(base=100)", "alibi+window(20)", *flags]) == 0
    rope, alibi = json.loads(capsys.readouterr().out)
    distances, frequencies = np.array(rope["distances"]), 100.0 ** -(np.arange(4) / 4)
    assert distances.tolist() == list(range(1, 64))
    expected = 8**0.5 * np.cos(distances[:, None] * frequencies).mean(axis=1)
    np.testing.assert_allclose(rope["matching"], [expected] * 2, atol=1e-4)
    np.testing.assert_allclose(rope["random"], 0, atol=1e-5)
    np.testing.assert_allclose(rope["wavelengths"], 2 * np.pi / frequencies, rtol=1e-4)

    seen = np.array(alibi["random"], float)
    np.testing.assert_allclose(seen[:, :19], -SLOPES * distances[:19], atol=1e-5)
    assert np.isnan(seen[:, 19:]).all()
    assert alibi["wavelengths"] == []
    assert [name for name, reason in alibi["refusals"].items() if reason] == ["cudnn"]
    assert rope["cache_bytes_per_token"] == 2 * 2 * 8 * 2
    assert 1 < rope["flops_per_token"] / (4 * 16 * 2 * 8) < 2
    assert "alibi+window(20)" in (tmp_path / "a.svg").read_text()


def test_an_object_of_ones_own():
    (row,) = pe.show(Mine(), **SIZES)
    np.testing.assert_allclose(row["random"], [[0], [-0.5]] * np.array(row["distances"]), atol=1e-5)
    assert (row["encoding"], row["wavelengths"]) == ("Mine()", [])


@pytest.mark.slow
@pytest.mark.parametrize("name", sorted((ENCODINGS | AXIAL_ENCODINGS).keys() - {"mrope"}))
def test_every_encoding_is_shown_with_its_own_wavelengths(name):
    (row,) = pe.show(name, **SIZES)
    assert np.isfinite([row["matching"], row["random"]]).all()
    count = {"rope": 4, "hope": 1, "xpos": 4, "pope": 8, "sinusoidal": 8, "xl": 8, "sipe": 8}.get(name, 0)
    if name in ENCODINGS:
        np.testing.assert_allclose(
            row["wavelengths"], 2 * np.pi * 1e4 ** np.linspace(0, 1, count, False), 1e-3
        )
    if name == "learned":
        assert (row["input_parameters"], max(row["distances"])) == (16 * 16, 15)


@pytest.mark.parametrize(
    ("encodings", "options", "message"),
    [
        ("3*rope, nope", {}, "pattern of 4 layers"),
        ("streams", {}, "block of its own"),
        ("rope+conv(4)", {}, "before attention"),
        ([], {}, "name an encoding"),
        ("rope", {"length": 8}, "at least"),
        ("rope", {"length": 2**30}, "at most"),
        ("rope", {"out": "a.gif"}, "plot format"),
    ],
)
def test_refusals(encodings, options, message):
    with pytest.raises(pe.UserError, match=message):
        pe.show(encodings, **SIZES | options)
