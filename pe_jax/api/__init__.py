"""What the commands do, as functions that return data."""

from pe_jax.api.encodings import show
from pe_jax.api.evaluations import evaluate
from pe_jax.api.reports import report
from pe_jax.api.training import list_runs, sweep, train
from pe_jax.runs.progress import status

__all__ = ["evaluate", "list_runs", "report", "show", "status", "sweep", "train"]
