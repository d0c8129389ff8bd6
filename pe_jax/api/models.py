"""The runs that a user names, in any of the ways that the API takes them."""

import os
from collections.abc import Iterable, Sequence
from typing import Any

from pe_jax.api import training
from pe_jax.config import loading
from pe_jax.runs import Trained
from pe_jax.runs.measuring import Selection
from pe_jax.runs.model_source import ModelSource

Name = str | os.PathLike | Trained
Names = Name | Iterable[Name]


def listed(runs: Names) -> list[str | ModelSource]:
    """One run or several, each once."""
    each = [runs] if isinstance(runs, str | os.PathLike | Trained) else runs
    distinct = dict.fromkeys(x if isinstance(x, Trained) else os.fspath(x) for x in each)
    return [x._current() if isinstance(x, Trained) else x for x in distinct]


class Runs(Selection):
    """A selection of models, from which an evaluation may also train new runs."""

    def train(self, settings: Sequence[dict[str, Any]]) -> list[ModelSource]:
        mesh = {f"mesh.{axis}": size for axis, size in self._sizes().items()}
        configs = [loading.configure(own | mesh) for own in settings]
        return [each._source for each in training.run_all(configs)]
