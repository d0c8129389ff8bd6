"""What every evaluation does: open the RUN arguments, measure each model, keep the rows and show them."""

import argparse
import contextlib
import dataclasses
import hashlib
import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
from etils import epath
from matplotlib.figure import Figure
from rich import progress

from pe_jax import storage, values
from pe_jax.cli import common
from pe_jax.console import stderr
from pe_jax.encodings import parse
from pe_jax.encodings.base import Encoding
from pe_jax.errors import require, require_choice
from pe_jax.evaluation import plots
from pe_jax.evaluation.report.tables import Summary
from pe_jax.evaluation.subject import Progress, Rows, Subject
from pe_jax.models import public, sharding
from pe_jax.models.base import Model
from pe_jax.models.language import LanguageModel
from pe_jax.models.tagged import MODES
from pe_jax.training import hosts, run, sources
from pe_jax.training.sources import Source

log = logging.getLogger(__name__)

# The arguments that choose the models or the output. The others say what was measured.
_SHARED = (
    "runs",
    "scaling",
    "untrained",
    "tags",
    "default_tags",
    "parser",
    "multiple",
    "plot",
    "mesh",
    "trust_code",
    "json",
    "coordinator",
    "hosts",
    "host_index",
)


@dataclasses.dataclass(frozen=True)
class View:
    """How an evaluation's rows are shown.

    Attributes:
        columns: The keys that the table has, each with its format. One that no row has is left out.
        summary: How `pe-jax report` tabulates them.
        compare: Adds what needs the rows of all runs at once.
        condense: Makes the table's rows, where the JSON and the plot have too many for one.
    """

    name: str
    columns: Mapping[str, str]
    plot: Callable[[Rows], Figure]
    summary: Summary
    compare: Callable[[Rows], Rows] = list
    condense: Callable[[Rows], Rows] = list

    def show(self, rows: Rows, plot: epath.Path, *, as_json: bool = False) -> None:
        rows = self.compare(rows)
        if as_json:
            common.print_json(rows)
        else:
            shown = self.condense(rows)
            common.print_table(
                shown, {k: v for k, v in self.columns.items() if any(k in row for row in shown)}
            )
        with _unless_read_only("the plot"):
            plots.save(self.plot(rows), plot)
            log.info("Saved the plot to %s", plot)


def configure(parser: argparse.ArgumentParser, *, needs_runs: bool = True) -> None:
    """Adds the arguments of every evaluation."""
    parser.add_argument(
        "runs",
        nargs="+" if needs_runs else "*",
        metavar="RUN",
        help="a run's or a sweep's directory, hf:NAME, or a Hugging Face folder",
    )
    parser.add_argument(
        "--plot", metavar="FILE", help="a .png, .pdf or .svg (default: in the runs' directory)"
    )
    parser.add_argument(
        "--parser", help="for a model that reads tags: its parser, if it has moved, or CoNLL-U"
    )
    add_model_options(parser, "scalings of RoPE or of the logits to try, such as 'none,yarn(factor=4),swan'")
    common.add_json(parser)


def add_model_options(parser: argparse.ArgumentParser, scaling_help: str) -> None:
    """Adds the arguments that `opened` reads."""
    parser.add_argument("--scaling", default="none", help=scaling_help)
    parser.add_argument("--mesh", metavar="AXIS=N,...", help="such as context=8 (default: data parallel)")
    parser.add_argument(
        "--trust-code", action="store_true", help="import the encoding's file that a run names"
    )
    common.add_hosts(parser)


def add_limit(parser: argparse.ArgumentParser, what: str) -> None:
    parser.add_argument("--limit", action=Count, metavar="N", help=f"score only the first N {what}")


def add_tags(parser: argparse.ArgumentParser, *default: str) -> None:
    meaning = f"how to score a decoder that reads tags: {', '.join(MODES)} (default: {','.join(default)})"
    parser.add_argument("--tags", metavar="MODE,...", help=meaning)
    parser.set_defaults(default_tags=default)


def add_context(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--context", action=Count, metavar="N", help="cut inputs to N tokens (default: never)"
    )


class Count(argparse.Action):
    """An option whose value is a positive whole number, which may be written as 8k."""

    def __call__(self, parser: Any, namespace: Any, text: Any, option: str | None = None) -> None:
        require((number := values.convert(int, text, str(option))) > 0, f"{option} must be positive")
        setattr(namespace, self.dest, number)


@contextlib.contextmanager
def opened(arguments: argparse.Namespace, kind: type[Model] = LanguageModel) -> Iterator[list[Source]]:
    """The models, each under the name that it was given by, inside the mesh that they are evaluated on."""
    if getattr(arguments, "plot", None):
        plots.check_name(storage.path(arguments.plot))
    sizes = [item.partition("=") for item in values.split(arguments.mesh)] if arguments.mesh else []
    require(all(equals for _, equals, _ in sizes), f"write --mesh as AXIS=N,..., not {arguments.mesh!r}")
    mesh = values.build(sharding.MeshConfig, {axis: size for axis, _, size in sizes}, "mesh.")
    options = {"trust_code": arguments.trust_code, "parser": getattr(arguments, "parser", None)}
    found = [each for name in arguments.runs for each in sources.find(name, **options)]
    common.connect(arguments)
    with jax.set_mesh(sharding.make_mesh(mesh)):
        for source in found:
            model = source.abstract_model()
            require(
                isinstance(model, kind),
                f"{source.name} is {model.description}, and this needs {kind.description}",
            )
        models = _in_modes(_with_scalings(found, values.split(arguments.scaling)), arguments)
        controls = (
            [sources.Untrained(each) for each in models] if getattr(arguments, "untrained", False) else []
        )
        yield [*models, *controls]


def measure(
    arguments: argparse.Namespace,
    view: View,
    models: Sequence[Source],
    evaluate: Callable[[Source, Subject, Progress], Rows],
) -> None:
    """Evaluates the models one at a time, keeps each run's rows with it, and shows them all."""
    own = {key: value for key, value in vars(arguments).items() if key not in _SHARED and value is not None}
    own |= {"data": storage.absolute(own["data"])} if "data" in own else {}
    settings = " ".join(f"--{key.replace('_', '-')} {value}" for key, value in own.items())
    rows = []
    for number, source in enumerate(models, 1):
        with _progress_bar(f"{source.name} ({number} of {len(models)})") as advance:
            measured = evaluate(source, source.load(), advance)
        about = {
            "evaluation": view.name,
            "settings": settings,
            "scaling": source.variant,
            "step": source.step,
        }
        rows += (measured := [row | about for row in measured])
        if source.folder is not None and hosts.is_leader():
            label = hashlib.sha256(repr((settings, source.variant)).encode()).hexdigest()[:8]
            with _unless_read_only("the results"):
                storage.write_json(source.folder / run.RESULTS / f"{view.name}.{label}.json", measured)
    if hosts.is_leader():
        view.show(rows, _plot_path(arguments, view.name), as_json=arguments.json)


def show(arguments: argparse.Namespace, view: View, rows: Rows) -> None:
    """Shows rows that belong to no run."""
    about = {"evaluation": view.name, "settings": ""}
    view.show([row | about for row in rows], _plot_path(arguments, view.name), as_json=arguments.json)


def measure_each(
    arguments: argparse.Namespace, view: View, evaluate: Callable[..., Rows], items: Any, **options: Any
) -> None:
    """`measure`, for an `evaluate(subject, items, progress, **options)` whose items suit every model."""
    with opened(arguments) as models:
        measure(arguments, view, models, lambda _, subject, shown: evaluate(subject, items, shown, **options))


def _with_scalings(found: Sequence[Source], scalings: Sequence[str]) -> list[Source]:
    """Each model with each scaling. One that a scaling cannot change appears once, as it is."""
    variants: dict[str, Source] = {}
    for text in scalings:
        is_none = parse.adaptation(text, 2) is None
        scaled = [source if is_none else sources.Scaled(source, text) for source in found]
        changed = [isinstance(each, sources.Scaled) and each.changes_model() for each in scaled]
        needs = "a layer with no window" if isinstance(parse.adaptation(text, 2), Encoding) else "RoPE"
        require(is_none or any(changed), f"--scaling {text} changes nothing: it needs a model with {needs}")
        for source, variant, differs in zip(found, scaled, changed, strict=True):
            if not (differs or is_none):
                log.info("--scaling %s does not change %s, which is taken as it is.", text, source.name)
            variants.setdefault((variant if differs else source).name, variant if differs else source)
    return list(variants.values())


def _in_modes(models: list[Source], arguments: argparse.Namespace) -> list[Source]:
    """Each model that reads tags in each way to score it, which its name then says."""
    readers = [source for source in models if source.abstract_model().body.reads_tags]
    for option in ("tags", "parser"):
        require(
            readers or not getattr(arguments, option, None), f"--{option} cannot apply: no model reads tags"
        )
    if not hasattr(arguments, "tags"):
        return models
    modes = dict.fromkeys(values.split(arguments.tags.lower()) if arguments.tags else arguments.default_tags)
    for mode in modes:
        require_choice("--tags", mode, MODES)

    def variants(source: Source) -> list[Source]:
        if source.abstract_model().is_causal:
            return [sources.Scoring(source, mode) for mode in modes]
        require(
            "conditional" in modes or not arguments.tags,
            f"{source.name} is an encoder: it is only conditional",
        )
        return [sources.Scoring(source, "conditional")]

    return [each for source in models for each in (variants(source) if source in readers else [source])]


def _plot_path(arguments: argparse.Namespace, name: str) -> epath.Path:
    """Where the plot goes: with the one run or sweep that was named, and otherwise here."""
    if arguments.plot:
        return storage.path(arguments.plot)
    is_ours = len(arguments.runs) == 1 and not public.is_public(arguments.runs[0])
    return storage.path(arguments.runs[0] if is_ours else ".") / f"{name}.png"


@contextlib.contextmanager
def _unless_read_only(what: str) -> Iterator[None]:
    """A folder that cannot be written to does not cost the figures."""
    try:
        yield
    except OSError as error:
        log.warning("Cannot save %s: %s", what, error)


@contextlib.contextmanager
def _progress_bar(name: str) -> Iterator[Progress]:
    """A bar on a terminal. Elsewhere a line for each model, and another at each tenth of a long wait."""
    columns = progress.TextColumn("{task.description}", markup=False), progress.BarColumn()
    hidden = not (stderr.is_terminal and hosts.is_leader())
    if hidden:
        log.info("Evaluating %s", name)
    with progress.Progress(
        *columns, progress.TimeRemainingColumn(), console=stderr, transient=True, disable=hidden
    ) as bar:
        bar.add_task(name, total=1)
        (task,) = bar.tasks

        def advance(share: float) -> None:
            if hidden and int(10 * share) > int(10 * task.completed) and (task.elapsed or 0) > 30:
                log.info("  %.0f%% after %.0f s", 100 * share, task.elapsed)
            bar.update(task.id, completed=share)

        yield advance
