"""What an evaluation is. The training loop, `pe.evaluate` and the command line all run one through this.

`--help` reads every evaluation's options, and must not wait for JAX. So an evaluation's file imports modules
that are slow to load under `epy.lazy_imports`, and names that only annotate under `TYPE_CHECKING`.
"""

from __future__ import annotations

import dataclasses
import functools
import hashlib
import json
import typing
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Protocol, Self

from etils import epy

from pe_jax.errors import require, require_choice
from pe_jax.evaluation import options
from pe_jax.evaluation.options import Option, option
from pe_jax.rows import Rows, Summary

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from pe_jax.data.prepared.dataset import Split
    from pe_jax.data.tokenizers import Tokenizer, Tokens
    from pe_jax.models.base import Model

with epy.lazy_imports():
    import numpy as np

    from pe_jax import storage
    from pe_jax.evaluation import plots
    from pe_jax.models import language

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
        targets: A `digest` of what it is scored on. Results whose targets differ are never averaged.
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
    """

    columns: Mapping[str, str]
    plot: Callable[[Rows], Figure]
    summary: Summary
    compare: Callable[[Rows], Rows] = list
    table_rows: Callable[[Rows], Rows] = list


@dataclasses.dataclass(frozen=True, kw_only=True)
class Evaluation:
    """An instance holds one choice of options. A subclass's docstring is its line in `--help`.

    A subclass declares each option as a field, with the helpers in `options`. It has a `view`, and gives `jobs`.
    """

    view: ClassVar[View]
    takes_runs: ClassVar[bool | None] = True  # None if they may be left out
    default_scoring: ClassVar[tuple[str, ...]] = ()  # of a decoder that reads tags
    config_keys: ClassVar[tuple[str, ...]] = ()  # of a config's `eval` section, which `in_training` is given

    @classmethod
    def name(cls) -> str:
        return cls.__name__.lower()

    @classmethod
    @functools.cache
    def declared(cls) -> dict[str, tuple[Any, Any, Option]]:
        """Each option's type, default and description."""
        kinds = typing.get_type_hints(cls)
        return {x.name: (kinds[x.name], x.default, x.metadata["option"]) for x in dataclasses.fields(cls)}

    @classmethod
    def of(cls, given: Mapping[str, Any], spell: Callable[[str], str] = options.flag) -> Self:
        """The evaluation with these options, as text or as values. Messages `spell` an option's name."""
        declared, chosen = cls.declared(), {}
        for name in given:
            require_choice(f"option of {cls.name()}", name, declared)
        for name, (kind, default, about) in declared.items():
            if given.get(name) is not None:
                chosen[name] = about.convert(kind, given[name], spell(name))
            require(name in chosen or default is not options.REQUIRED, f"{cls.name()} needs {spell(name)}")
        return cls(**chosen)

    def recorded(self) -> dict[str, Any]:
        """The options that say what is measured, as a result stores them."""
        return {
            name: storage.absolute(value) if about.is_path else value
            for name, (_, _, about) in self.declared().items()
            if (value := getattr(self, name)) is not None and not about.picks_models
        }

    def settings(self) -> str:
        """Those of them that are not defaults, in the one spelling that a report heads its tables with."""
        own = {name: x for name, x in self.recorded().items() if x != getattr(type(self), name, None)}
        return " ".join(f"{options.flag(name)} {options.written(value)}" for name, value in own.items())

    def plan(self, runs: Runs) -> Iterable[Job]:
        """The jobs for these runs. By default each must be a language model."""
        return self.jobs(runs.models(language.LanguageModel))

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


@dataclasses.dataclass(frozen=True, kw_only=True)
class ModelEvaluation(Evaluation):
    """An evaluation that loads models."""

    mesh: str | None = option(
        "such as context=8 (default: data parallel)", metavar="AXIS=N,...", picks_models=True
    )
    trust_code: bool = option(
        "load the encoding's file, or the parser's folder, that a run names", False, picks_models=True
    )


@dataclasses.dataclass(frozen=True, kw_only=True)
class ScaledModelEvaluation(ModelEvaluation):
    """An evaluation that loads models, and can change their encodings first."""

    scaling: tuple[str, ...] = option(
        "of RoPE or the logits, or an extension, such as 'none,yarn(factor=4),swan,self_extend'",
        ("none",),
        picks_models=True,
    )
    dtype: str | None = options.dtype()


def digest(*parts: Any) -> str:
    """A short hash of plain values and arrays of integers."""

    def of_array(array: Any) -> list:
        return [np.shape(array), hashlib.sha256(np.ascontiguousarray(array, "<i4").data).hexdigest()]

    return hashlib.sha256(json.dumps(parts, default=of_array).encode()).hexdigest()[:16]


def dots(key: str | None, value: str, error: str | None) -> Callable[[Rows], Figure]:
    """`plots.dots`, as a view's plot."""
    return lambda rows: plots.dots(rows, key, value, error)
