"""The inputs that every kernel is compared on must be able to show a fault."""

import numpy as np

import pe_jax as pe
from pe_jax.kernels.checks import parity


def test_no_parameter_is_left_at_zero_and_padding_holds_junk():
    arrays, options = parity.example(pe.PoPE(), parity.Case(length=40, packed=True))
    assert np.mean(np.asarray(arrays["params"]["phase"]) < -0.05) > 0.2
    padding = options["segment_ids"] == 0
    assert 0 < padding.mean() < 0.5
    for name in "qkv":
        np.testing.assert_array_equal(np.isnan(arrays[name]).all(axis=(2, 3)), padding)
