"""What an evaluation is. The training loop, `pe.evaluate` and the command line all run one through this."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple, Protocol

import numpy as np
from matplotlib.figure import Figure

from pe_jax import options, storage
from pe_jax.data.prepared.dataset import Split
from pe_jax.data.tokenizers import Tokenizer, Tokens
from pe_jax.models import language
from pe_jax.models.base import Model
from pe_jax.options import Options, option
from pe_jax.rows import Rows, Summary

Progress = Callable[[float], None]  # told what share of the work is done


def no_progress(share: float) -> None:
    """The `Progress` that shows nothing."""


def split_progress(progress: Progress, costs: Sequence[float]) -> list[Progress]:
    """A `Progress` for each part of some work, given what each part costs."""
    edges = np.cumsum([0, *costs]) / sum(costs)

    def stage(start: float, stop: float) -> Progress:
        return lambda share: progress(start + share * (stop - start))

    return list(map(stage, edges, edges[1:]))


class ModelSource(Protocol):
    """A model whose weights are not loaded yet, with its text: a run, a public model, or one in training."""

    name: str
    train_length: int

    def tokenizer(self) -> Tokenizer: ...

    def abstract_model(self) -> Any: ...

    def task(self) -> Any: ...

    def text(self, path: str | None, split: str = "validation") -> Split: ...

    def filler(self, path: str | None) -> Tokens | None: ...


class Runs(Protocol):
    """The runs that an evaluation was given, and what it can do with them."""

    @property
    def names(self) -> Sequence[object]: ...

    def models(self, kind: type[Model]) -> Sequence[Any]:
        """A `ModelSource` for each, with each scaling and control. One that is not of this kind raises."""

    def stored(self) -> Sequence[Any]:
        """Each run's directory, opened."""

    def other(self, name: str) -> Any:
        """The `ModelSource` of one more model."""

    def train(self, settings: Sequence[dict[str, Any]]) -> Sequence[Any]:
        """Trains a new run with each of these settings, and gives a `ModelSource` for each."""


class Job(NamedTuple):
    """One model's part of an evaluation. Its inputs are chosen and checked, and nothing is computed yet.

    Attributes:
        source: The model to load, or None if there is none.
        targets: A digest of what it is scored on. Results whose targets differ are never averaged.
        measure: Gives the rows, as `measure(loaded, progress=...)`.
    """

    source: Any
    targets: str
    measure: Callable[..., Rows]


class View(NamedTuple):
    """How an evaluation's rows are shown.

    Attributes:
        columns: The keys that the table has, each with its format. One that no row has is left out.
        summary: How a report tabulates them.
        compare: Adds what needs the rows of all runs at once.
        table_rows: Makes the table's rows, where they are not those of the JSON and the plot.
        after_training: The only columns that the table after training has. By default it has them all.
    """

    columns: Mapping[str, str]
    plot: Callable[[Rows], Figure]
    summary: Summary
    compare: Callable[[Rows], Rows] = list
    table_rows: Callable[[Rows], Rows] = list
    after_training: Sequence[str] = ()


class Evaluation(Options):
    """A subclass declares each option as a field, with the helpers in `options`. It has a `view`, and gives `jobs`."""

    view: ClassVar[View]
    model_kind: ClassVar[type[Model]] = language.LanguageModel  # that each run must be
    takes_runs: ClassVar[bool | None] = True  # None if they may be left out
    default_scoring: ClassVar[tuple[str, ...]] = ()  # of a decoder that reads tags
    config_keys: ClassVar[tuple[str, ...]] = ()  # of a config's `eval` section, which `in_training` is given

    def recorded(self) -> dict[str, Any]:
        """The options that say what is measured, as a result stores them."""
        return {
            name: storage.absolute(value) if declaration.is_path else value
            for name, declaration in self.declared().items()
            if (value := getattr(self, name)) is not None and not declaration.picks_models
        }

    def settings(self) -> str:
        """Those of them that are not defaults, in the one spelling that a report heads its tables with."""
        return " ".join(
            f"{options.flag(name)} {options.written(value)}"
            for name, value in self.recorded().items()
            if value != self.declared()[name].default
        )

    def plan(self, runs: Runs) -> Iterable[Job]:
        """The jobs for these runs."""
        return self.jobs(runs.models(self.model_kind))

    def jobs(self, models: Sequence[ModelSource]) -> Iterable[Job]:
        """A job for each model. Whatever would make one fail is raised here, before any weights are loaded."""
        raise NotImplementedError

    @classmethod
    def in_training(cls, source: ModelSource, config: dict[str, Any]) -> Iterable[dict[str, Any]]:
        """The options of each time that training runs it, given the values of its `config_keys`."""
        return [config]

    @staticmethod
    def scalars(rows: Rows) -> dict[str, float]:
        """What training adds to its metrics."""
        return {}


class ModelEvaluation(Evaluation):
    """An evaluation that loads models."""

    step: tuple[str, ...] | None = option(
        "score the checkpoints of these steps, or `all` that are kept (default: the newest)",
        metavar="N,...",
        picks_models=True,
    )
    mesh: str | None = options.mesh()
    trust_code: bool = options.trust_code()


class ScaledModelEvaluation(ModelEvaluation):
    """An evaluation that loads models, and can change their encodings first."""

    scaling: tuple[str, ...] = option(
        "of RoPE or the logits, or an extension, such as 'none,yarn(factor=4),swan,self_extend'",
        ("none",),
        picks_models=True,
    )
    dtype: str | None = options.dtype()
