"""Differences from a baseline, seed by seed. Runs of one seed share their batches, and so much of their luck."""

import dataclasses
from collections.abc import Hashable, Mapping

import numpy as np

from pe_jax.evaluation import statistics
from pe_jax.reports.tables import Estimate, Table
from pe_jax.rows import COUNTS


def differences(table: Table, baseline: str) -> Table:
    """Each other group less the baseline, in the cells where they share a seed, if they share their targets."""
    theirs, targets, found = table.samples.get(baseline, {}), table.targets.get(baseline), {}
    for group, own in table.samples.items() if table.key not in (count.key for count in COUNTS) else ():
        if group != baseline and (targets is None or table.targets.get(group, targets) == targets):
            paired = {cell: _paired(own[cell], theirs[cell]) for cell in own if cell in theirs}
            found[group] = {cell: estimate for cell, estimate in paired.items() if estimate}
    estimates = {group: own for group, own in found.items() if own}
    return dataclasses.replace(table, estimates=estimates, samples={}, baseline=baseline)


def _paired(ours: Mapping[Hashable, float], theirs: Mapping[Hashable, float]) -> Estimate | None:
    """The mean, and half of Student's 95% interval. A model that has no seed is compared with each of the other's."""
    if None in ours or None in theirs:
        found = [x - y for x in ours.values() for y in theirs.values()]
    else:
        found = [x - theirs[seed] for seed, x in ours.items() if seed in theirs]
    if not found:
        return None
    with np.errstate(invalid="ignore"):  # a seed that diverged makes it NaN
        margin = statistics.clustered_margin(np.array(found), np.ones(len(found)))
    return Estimate(sum(found) / len(found), margin, len(found))
