"""The studies' pages quote only figures that their result files hold."""

import csv
import re

import pytest

from tests.processes import ROOT


@pytest.mark.parametrize(
    "page",
    [
        "README.md",
        "docs/pope.md",
        "docs/nope.md",
        "docs/three-streams.md",
        "docs/penorm-results.md",
        "docs/sipe-results.md",
    ],
)
def test_every_mean_and_spread_is_in_a_result_file(page):
    known = set()
    for path in ROOT.glob("studies/results/*.csv"):
        with path.open() as file:
            pairs = [
                (float(row["mean"]), float(row["spread"])) for row in csv.DictReader(file) if row["spread"]
            ]
        known |= {f"{mean:.{n}f} \u00b1 {spread:.{n}f}" for mean, spread in pairs for n in (2, 3)}
        known |= {f"{100 * mean:.0f} \u00b1 {100 * spread:.0f}" for mean, spread in pairs}
    quoted = set(re.findall("-?[\\d.]+ \u00b1 [\\d.]*\\d", (ROOT / page).read_text()))
    assert quoted
    assert quoted <= known
