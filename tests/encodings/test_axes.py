"""The encodings on several axes, and `coordinates=`, against a float64 transcription."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pe_jax as pe
from pe_jax.encodings import AXIAL_ENCODINGS
from pe_jax.encodings.parse import parse, text_of
from pe_jax.kernels.checks import contract
from tests import oracle, oracle_axes
from tests.encodings.axial import FAMILIES, compare, inputs, mix

GRID = np.array([(row, column) for row in range(3) for column in range(5)])
CASES = {
    "axial_rope": 2,
    "axial_rope(axes=3, layout=half, base=30)": 3,
    "mixed_rope": 2,
    "mrope(sections=(1, 2, 3))": 3,
    "mrope(sections=(3, 2, 1), interleave=true, base=50)": 3,
    "axial_pope(base=100)": 2,
    "axial_alibi": 2,
}


QUICK = "axial_rope", "mixed_rope", "axial_pope(base=100)"


@pytest.mark.parametrize(
    "name", [pytest.param(x, marks=() if x in QUICK else pytest.mark.slow) for x in CASES]
)
def test_values_and_gradients_match_the_formula(name, strict):
    """The coordinates are floats, and have a gradient too."""
    encoding = parse(name)
    given = inputs(encoding)
    given["coordinates"] = np.random.default_rng(2).uniform(-9, 9, (2, 15, CASES[name])).astype(np.float32)
    compare(
        encoding, given, {"implementation": "reference"}, functools.partial(oracle_axes.attention, encoding)
    )
    assert parse(text_of(encoding)) == encoding


def seeds(*quick, count):
    return [pytest.param(n, marks=() if n in quick else pytest.mark.slow) for n in range(count)]


@pytest.mark.parametrize("seed", seeds(3, 4, count=20))
def test_seeded_mixes_on_xla(seed):
    mix(seed, "xla")


@pytest.mark.parametrize("seed", seeds(count=5))
def test_seeded_mixes_on_tpu(seed):
    mix(seed, "tpu", width=16, interpret=True)


@pytest.mark.parametrize(
    "name", ["mixed_rope", *(pytest.param(x, marks=pytest.mark.slow) for x in FAMILIES if x != "mixed_rope")]
)
def test_timestamps_keep_their_precision(name):
    """Seconds in float64 and nanoseconds in int64, each on both sides of a carry between digits."""
    encoding = parse(name if name == "axial_alibi" else f"{name}(axes=1)")
    given, steps = inputs(encoding), np.arange(-7, 8)[:, None]
    attend = jax.jit(functools.partial(pe.attention, encoding=encoding, implementation="reference"))
    seconds = 405 * 2.0**22 + steps * 0.37
    seconds[0] -= 3e7 * (name == "axial_alibi")  # which measures from the first key
    for times in (seconds, 96_633 * 2**44 + steps * 3):
        expected = oracle_axes.attention(encoding, **given, coordinates=times[None])
        np.testing.assert_allclose(attend(**given, coordinates=pe.Coordinates.of(times)), expected, atol=2e-5)
    assert np.isnan(attend(**given, coordinates=1.7e9 + steps)).all()  # which jit has cut to float32


@pytest.mark.slow
def test_one_axis_is_the_encoding_of_text():
    positions = np.cumsum(np.arange(15))
    for axial, plain in [
        (pe.AxialRoPE(1, 500), pe.RoPE(500, "interleaved")),
        (pe.MRoPE((1, 2, 3)), pe.RoPE()),
        (pe.AxialPoPE(1), pe.PoPE()),
        (pe.AxialALiBi(), pe.ALiBi()),
    ]:
        given = inputs(axial, batch=1)
        attend = functools.partial(
            pe.attention, encoding=axial, positions=positions, implementation="reference"
        )
        q, k, v = (given[name][0] for name in "qkv")
        expected = oracle.attention(plain, given["params"], q, q, k, v, positions, causal=False)
        np.testing.assert_allclose(jax.jit(attend)(**given)[0], expected, atol=2e-5)


def test_mixed_frequencies_start_as_axial_ones_turned():
    init = jax.jit(functools.partial(pe.MixedRoPE().init, num_heads=5, head_dim=12))
    table = np.asarray(init(jax.random.key(0))["frequencies"]) @ [1, 1j]
    ladder = 10 ** (-np.arange(3) / 3)
    np.testing.assert_allclose(table, table[:, :1] * np.append(ladder, 1j * ladder), atol=1e-6)
    np.testing.assert_allclose(np.abs(table[:, 0]), 1, atol=1e-6)
    assert len(set(np.angle(table[:, 0]).round(2))) == 5


@dataclasses.dataclass(frozen=True)
class Drifting(pe.Encoding):
    """Turns by a running sum of the layer's input, so its `transform` needs `prepare` and a carry."""

    def prepare(self, params, layer, carry=None):
        sums = jnp.cumsum(layer.x[..., :1], axis=1) + (0 if carry is None else carry)
        return pe.Prepared({"turn": sums}, {"turn": sums}, sums[:, -1:])

    def transform(self, params, q, k):
        return tuple(
            each._replace(x=jnp.concatenate([each.x * jnp.cos(turn), each.x * jnp.sin(turn)], axis=-1))
            for each in (q, k)
            for turn in [each.side["turn"][..., None]]
        )


@pytest.mark.slow
@pytest.mark.parametrize(
    "encoding",
    [
        pe.Compose(pe.MixedRoPE(), Drifting(), pe.AxialALiBi(), pe.T5Bias()),
        *(kind() for kind in AXIAL_ENCODINGS.values()),
    ],
    ids=lambda encoding: type(encoding).__name__,
)
def test_keeps_the_contract(encoding):
    assert contract.violations(encoding) == []


@pytest.mark.parametrize(
    ("encoding", "options", "message"),
    [
        ("rope", {"coordinates": GRID}, "does not read coordinates"),
        ("axial_rope(axes=3)", {"coordinates": GRID}, "has 3 axes, and the coordinates have 2"),
        ("axial_rope(axes=4)", {}, "a multiple of 8, not 12"),
        ("axial_pope(axes=5)", {}, "a multiple of 5, not 12"),
        ("mrope", {}, "must sum to half"),
        ("axial_rope", {"coordinates": GRID.T}, r"must be \[2, 15, axes\]"),
        ("axial_rope", {"coordinates": GRID[:, 0]}, r"must be \[batch, length, axes\]"),
        ("axial_rope", {"coordinates": GRID.astype("datetime64[s]")}, "integers or floats"),
        ("axial_rope", {"coordinates": GRID * np.nan}, "must be finite"),
        ("axial_rope", {"coordinates": (GRID + 1.7e9).astype(np.float32)}, "pe.Coordinates.of"),
        ("axial_alibi", {"coordinates": GRID, "kv_coordinates": GRID[:, :1]}, "2 axes, and kv_coordinates 1"),
        ("axial_rope", {"coordinates": GRID[:4], "q": np.ones((2, 4, 4, 12), "f4")}, "pass kv_coordinates"),
    ],
)
def test_what_cannot_be_meant_is_refused(encoding, options, message):
    given = inputs(encoding := parse(encoding))
    with pytest.raises(pe.UserError, match=message):
        jax.eval_shape(lambda: pe.attention(**given | options, encoding=encoding))


@pytest.mark.parametrize("text", ["axial_rope(axes=0)", "mixed_rope(base=0)", "mrope(interleave=true)"])
def test_bad_options_are_refused(text):
    with pytest.raises(pe.UserError):
        parse(text)
