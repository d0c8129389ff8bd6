"""Differences from a baseline, seed by seed. Runs of one seed share their batches, and so much of their luck."""

import dataclasses
from collections.abc import Hashable, Mapping

import numpy as np

from pe_jax.evaluation import statistics
from pe_jax.reports.tables import Cell, Estimate, Table
from pe_jax.rows import COUNTS


def differences(table: Table, baseline: str) -> Table:
    """Each other group less the baseline, in the cells where they share a seed, if they share their targets."""
    theirs, targets = table.samples.get(baseline, {}), table.targets.get(baseline)
    is_count = table.key in (count.key for count in COUNTS)
    estimates: dict[str, dict[Cell, Estimate]] = {}
    for group, ours in table.samples.items():
        shares_targets = targets is None or table.targets.get(group, targets) == targets
        if group != baseline and shares_targets and not is_count:
            for cell in ours:
                if estimate := _paired(ours[cell], theirs.get(cell, {})):
                    estimates.setdefault(group, {})[cell] = estimate
    return dataclasses.replace(table, estimates=estimates, samples={}, baseline=baseline)


def _paired(ours: Mapping[Hashable, float], theirs: Mapping[Hashable, float]) -> Estimate | None:
    """The mean, and half of Student's 95% interval. A model that has no seed is compared with each of the other's."""
    if None in ours or None in theirs:
        gaps = [x - y for x in ours.values() for y in theirs.values()]
    else:
        gaps = [x - theirs[seed] for seed, x in ours.items() if seed in theirs]
    if not gaps:
        return None
    with np.errstate(invalid="ignore"):  # a seed that diverged makes it NaN
        margin = statistics.clustered_margin(np.array(gaps), np.ones(len(gaps)))
    return Estimate(sum(gaps) / len(gaps), margin, len(gaps))
