"""From the runs that a user names to the models to measure, each with its scalings, modes and controls."""

import contextlib
import dataclasses
import logging
import os
from collections.abc import Sequence
from typing import Any, Self

import jax

from pe_jax import hosts, storage, values
from pe_jax.encodings import parse
from pe_jax.encodings.base import Encoding
from pe_jax.encodings.extensions.base import Extension
from pe_jax.errors import require
from pe_jax.evaluation import results
from pe_jax.evaluation.base import Evaluation, Job, Progress
from pe_jax.models import precision, sharding
from pe_jax.models.base import Model
from pe_jax.models.heads.tagged import TaggedDecoder, TaggedEncoder
from pe_jax.rows import Row, Rows
from pe_jax.runs import code, run, sources
from pe_jax.runs.model_source import ModelSource

log = logging.getLogger(__name__)


def measure(evaluation: Evaluation, job: Job, progress: Progress) -> Rows:
    """Loads the job's model, and gives its rows, each of which says what was measured."""
    source = job.source
    loaded = source.load()  # which may fall back to an earlier step
    hosts.agree({f"the step of {source.name}": source.step})
    about = results.about(evaluation, job.targets, source.variant, source.step)
    with precision.full(loaded.model):
        # A row keeps any digest of its own: a task of the harness finds its items only as it runs.
        rows = [row | about | row for row in job.measure(loaded, progress=progress)]
    hosts.agree({f"the targets of {source.name}": sorted({row["targets"] for row in rows})})
    return rows


def location(name: str | ModelSource) -> str:
    return name if isinstance(name, str) else os.fspath(name.folder or name.name)


def folder_of(row: Row) -> str:
    """The name of a row's model, less the variant and the step that a `Selection` adds to it."""
    return row["run"].removesuffix(f" + {row.get('variant')}").removesuffix(f" at step {row.get('step')}")


def _measurable(found: list[ModelSource]) -> list[ModelSource]:
    """A sweep's runs, without those that diverged or cannot be made. A run that is named alone is taken as it is."""
    if len(found) == 1:
        return found
    for source in found:
        if source.diverged_at is not None:
            log.warning("%s diverged at step %d, and is left out.", source.name, source.diverged_at)
    kept = [source for source in found if source.diverged_at is None]
    require(kept, "every run of the sweep diverged")
    return list(filter(_has_its_modules, kept)) or kept


def _has_its_modules(source: ModelSource) -> bool:
    """After an edit to a module of the user's, a sweep has runs of both versions, and a process imports only one."""
    try:
        source.abstract_model()
    except code.OtherModules as error:
        log.warning("A run is left out, as %s.", error)
        return False
    return True


def _at_steps(models: Sequence[ModelSource], words: Sequence[str]) -> list[ModelSource]:
    """Each run at each of these steps, or at "all" that it has kept. A public model is taken as it is."""
    require(any(source.stored for source in models), "--step cannot apply: a public model has no checkpoints")
    is_all = [word.lower() for word in words] == ["all"]
    wanted = [] if is_all else sorted({values.convert(int, word, "--step") for word in words})
    picked = []
    for source in models:
        if source.stored is None:
            picked.append(source)
            continue
        steps = source.stored.kept_steps() if is_all else wanted
        require(steps, f"{source.name} has no checkpoint yet")
        for step in steps:
            picked.append(source.at_step(step))
            if len(steps) > 1:
                picked[-1].name += f" at step {step}"
    return picked


@dataclasses.dataclass(frozen=True)
class Selection:
    """Runs, sweeps and public models by name, with the options of an evaluation that pick among them."""

    names: Sequence[str | ModelSource]
    mesh: str | None = None
    trust_code: bool = False
    scaling: Sequence[str] = ("none",)
    scoring: Sequence[str] | None = None
    default_scoring: Sequence[str] = ()
    parser: str | None = None
    untrained: bool = False
    dtype: str | None = None
    step: Sequence[str] | None = None

    @classmethod
    def of(cls, evaluation: Evaluation, names: Sequence[str | ModelSource]) -> Self:
        """With whichever of the fields the evaluation has as options."""
        fields = [field.name for field in dataclasses.fields(cls) if hasattr(evaluation, field.name)]
        return cls(names, **{field: getattr(evaluation, field) for field in fields})

    def on_mesh(self) -> contextlib.AbstractContextManager:
        """Enters the mesh that was asked for, or else keeps the active one, or else spreads over every device."""
        if self.mesh is None and not jax.sharding.get_mesh().empty:
            return contextlib.nullcontext()
        return jax.set_mesh(sharding.make_mesh(values.build(sharding.MeshConfig, self._sizes(), "mesh.")))

    def models(self, kind: type[Model]) -> list[ModelSource]:
        are_named = all(isinstance(name, str) for name in self.names)
        require(
            are_named or not self.parser, "an opened run has its parser already: give that to pe.runs.load"
        )
        options: dict[str, Any] = {"trust_code": self.trust_code, "parser": self.parser}
        found = [
            each
            for name in self.names
            for each in (_measurable(sources.find(name, **options)) if isinstance(name, str) else [name])
        ]
        found = found if self.step is None else _at_steps(found, self.step)
        for source in found:
            model = source.abstract_model()
            require(
                isinstance(model, kind),
                f"{source.name} is {model.description}, and this needs {kind.description}",
            )
        models = self._in_modes(self._with_scalings([source.in_dtype(self.dtype) for source in found]))
        return [*models, *(sources.Untrained(each) for each in models if self.untrained)]

    def one(self, kind: type[Model]) -> ModelSource:
        """For what takes a single model. A run that grew into a sweep is taken alone."""
        source, *others = self.models(kind)
        is_named = source.folder is not None and source.folder == storage.path(location(self.names[0]))
        others = [each for each in others if not is_named or each.folder == source.folder]
        require(not others, f"this takes one model, such as {source.name}, and not {1 + len(others)}")
        return source

    def stored(self) -> list[run.Run]:
        return [run.Run(folder) for name in self.names for folder in run.find(location(name))]

    def other(self, name: str) -> ModelSource:
        return sources.one(name, trust_code=self.trust_code).in_dtype(self.dtype)

    def train(self, settings: Sequence[dict[str, Any]]) -> list[ModelSource]:
        raise NotImplementedError  # which `api.models.Runs` does, as it lies above the trainer

    def _sizes(self) -> dict[str, str]:
        sizes = [item.partition("=") for item in values.split(self.mesh)] if self.mesh else []
        require(all(equals for _, equals, _ in sizes), f"write --mesh as AXIS=N,..., not {self.mesh!r}")
        return {axis.strip(): size for axis, _, size in sizes}

    def _with_scalings(self, found: Sequence[ModelSource]) -> list[ModelSource]:
        """Each model with each scaling. One that a scaling cannot change appears once, as it is."""
        variants: dict[str, ModelSource] = {}
        for text in self.scaling:
            change = parse.adaptation(text, max(source.train_length for source in found))
            is_none = change is None
            scaled = [source if is_none else sources.Scaled(source, text) for source in found]
            changed = [isinstance(each, sources.Scaled) and each.changes_model() for each in scaled]
            needs = "a layer with no window" if isinstance(change, Encoding) else "RoPE"
            needs += ", whose encoding is not NoPE" * isinstance(change, Extension)
            require(
                is_none or any(changed), f"--scaling {text} changes nothing: it needs a model with {needs}"
            )
            for source, variant, differs in zip(found, scaled, changed, strict=True):
                if not (differs or is_none):
                    log.info("--scaling %s does not change %s, which is taken as it is.", text, source.name)
                variants.setdefault((variant if differs else source).name, variant if differs else source)
        return list(variants.values())

    def _in_modes(self, models: list[ModelSource]) -> list[ModelSource]:
        """Each model that reads tags in each way to score it, which its name then says."""
        readers = [source for source in models if "tags" in source.abstract_model().body.token_inputs]
        for option, value in {"scoring": self.scoring, "parser": self.parser}.items():
            require(readers or not value, f"--{option} cannot apply: no model reads tags")
        modes = self.scoring or self.default_scoring

        def variants(source: ModelSource) -> list[ModelSource]:
            if isinstance(model := source.abstract_model(), TaggedEncoder):
                is_wanted = "conditional" in modes or not self.scoring
                require(is_wanted, f"{source.name} is an encoder: it is only conditional")
                return [sources.Scoring(source, "conditional")]
            has_modes = modes and isinstance(model, TaggedDecoder)
            return [sources.Scoring(source, mode) for mode in modes] if has_modes else [source]

        return [each for source in models for each in variants(source)]
