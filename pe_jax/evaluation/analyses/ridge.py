"""Ridge regression, for linear probes."""

import numpy as np
from jaxtyping import Float
from scipy import linalg


def predict(
    known: Float[np.ndarray, "N D"],
    targets: Float[np.ndarray, "N K"],
    unknown: Float[np.ndarray, "M D"],
) -> Float[np.ndarray, "M K"]:
    """Fits `targets` from standardised states, with an intercept, and gives its prediction for the other states."""
    mean, spread, level = known.mean(axis=0), known.std(axis=0) + 1e-6, targets.mean(axis=0)
    x = (known - mean).astype(float) / spread
    weights = linalg.cho_solve(linalg.cho_factor(x.T @ x + np.eye(x.shape[1])), x.T @ (targets - level))
    return (unknown - mean) / spread @ weights + level
