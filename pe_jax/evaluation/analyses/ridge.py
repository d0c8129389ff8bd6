"""Ridge regression, for linear probes."""

from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float, Int
from scipy import linalg

_LEAST_SPREAD = 1e-6


def predict(
    known: Float[np.ndarray, "N D"],
    targets: Float[np.ndarray, "N K"],
    unknown: Float[np.ndarray, "M D"],
) -> Float[np.ndarray, "M K"]:
    """Fits `targets` from standardised states, with an intercept, and gives its prediction for the other states."""
    mean = known.mean(axis=0, dtype=float)
    return _Sums.of(known - mean, targets).predict(unknown - mean)


def cross_validated(
    states: Float[np.ndarray, "N D"], targets: Float[np.ndarray, "N K"], folds: Int[np.ndarray, "N"]
) -> Float[np.ndarray, "N K"]:
    """For each fold, what `predict` gives for its states once it is fitted to the other folds."""
    # Centring first keeps the sums small, so that subtracting a fold's loses no precision.
    states = states - states.mean(axis=0, dtype=float)
    predictions = np.empty(targets.shape)
    whole = _Sums.of(states, targets)
    for is_test in folds == np.unique(folds)[:, None]:
        others = _Sums(*map(np.subtract, whole, _Sums.of(states[is_test], targets[is_test])))
        predictions[is_test] = others.predict(states[is_test])
    return predictions


class _Sums(NamedTuple):
    """All that a fit needs to know of its examples. The sums of two sets of examples add."""

    examples: Any
    states: Float[np.ndarray, "D"]
    targets: Float[np.ndarray, "K"]
    states_by_states: Float[np.ndarray, "D D"]
    states_by_targets: Float[np.ndarray, "D K"]

    @classmethod
    def of(cls, states: Float[np.ndarray, "N D"], targets: Float[np.ndarray, "N K"]) -> "_Sums":
        return cls(
            len(states), states.sum(axis=0), targets.sum(axis=0), states.T @ states, states.T @ targets
        )

    def predict(self, states: Float[np.ndarray, "M D"]) -> Float[np.ndarray, "M K"]:
        mean, level = self.states / self.examples, self.targets / self.examples
        scatter = self.states_by_states - np.outer(self.states, mean)
        spread = np.sqrt(np.maximum(np.diag(scatter), 0) / self.examples) + _LEAST_SPREAD
        # A penalty of 1 on the weights of standardised states is one of spread^2 on those of the states.
        scatter[np.diag_indices_from(scatter)] += spread**2
        factor = linalg.cho_factor(scatter.T, overwrite_a=True, check_finite=False)
        weights = linalg.cho_solve(factor, self.states_by_targets - np.outer(self.states, level))
        weights[spread < 2 * _LEAST_SPREAD] = 0  # what a constant channel seems to vary by is rounding
        return (states - mean) @ weights + level
