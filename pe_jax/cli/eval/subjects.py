"""From the RUN arguments to models and their held-out text."""

import argparse
import contextlib
import dataclasses
import os
from collections.abc import Iterator

import jax
from etils import epath
from rich import progress

from pe_jax import storage, values
from pe_jax.cli import common
from pe_jax.console import stderr
from pe_jax.data import prepare
from pe_jax.data.dataset import Split
from pe_jax.errors import require
from pe_jax.evaluation import plots
from pe_jax.evaluation.subject import Progress, Subject
from pe_jax.models import sharding
from pe_jax.models.language import LanguageModel
from pe_jax.training import hosts, run


def configure(parser: argparse.ArgumentParser) -> None:
    """Adds the arguments of every evaluation."""
    parser.add_argument("runs", nargs="+", metavar="RUN", help="a run directory, or a sweep's")
    parser.add_argument(
        "--plot", metavar="FILE", help="a .png, .pdf or .svg (default: in the runs' directory)"
    )
    parser.add_argument("--mesh", metavar="AXIS=N,...", help="such as context=8 (default: data parallel)")
    parser.add_argument(
        "--trust-code", action="store_true", help="import the encoding's file that a run names"
    )
    common.add_json(parser)
    common.add_hosts(parser)


@dataclasses.dataclass(frozen=True)
class Source:
    """A RUN, whose weights are not loaded yet."""

    name: str
    run: run.Run
    trust_code: bool

    @property
    def train_length(self) -> int:
        return self.run.config.train.length

    def held_out(self, path: str | None) -> Split:
        """The text at `path`, or the run's own validation split if `path` is None or its training corpus."""
        data = self.run.config.data
        if path is None or storage.absolute(path) == data.path:
            return self.run.dataset().splits["validation"]
        other = prepare.DataConfig(path, text_field=data.text_field)
        return prepare.prepare_held_out(other, self.run.tokenizer()).splits["validation"]

    def abstract_model(self) -> LanguageModel:
        """The model, with shapes in place of its weights."""
        return self.run.abstract_model(trust_code=self.trust_code)

    def load(self) -> Subject:
        model = self.run.model(jax.sharding.get_mesh(), trust_code=self.trust_code)
        return Subject(self.name, model, self.run.tokenizer(), self.train_length)


@contextlib.contextmanager
def opened(arguments: argparse.Namespace) -> Iterator[list[Source]]:
    """The runs, each under the name that it was given by, inside the mesh that they are evaluated on."""
    if arguments.plot:
        plots.check_name(storage.path(arguments.plot))
    sizes = [item.partition("=") for item in values.split(arguments.mesh)] if arguments.mesh else []
    require(all(equals for _, equals, _ in sizes), f"write --mesh as AXIS=N,..., not {arguments.mesh!r}")
    mesh = values.build(sharding.MeshConfig, {axis: size for axis, _, size in sizes}, "mesh.")
    folders = dict.fromkeys(folder for name in arguments.runs for folder in run.find(name))
    sources = [Source(os.fspath(folder), run.Run(folder), arguments.trust_code) for folder in folders]
    common.connect(arguments)
    with jax.set_mesh(sharding.make_mesh(mesh)):
        yield sources


def plot_path(arguments: argparse.Namespace, name: str) -> epath.Path:
    """Where the plot goes: with the one run or sweep that was named, and otherwise here."""
    if arguments.plot:
        return storage.path(arguments.plot)
    return storage.path(arguments.runs[0] if len(arguments.runs) == 1 else ".") / f"{name}.png"


@contextlib.contextmanager
def progress_bar(name: str, total: int) -> Iterator[Progress]:
    columns = progress.TextColumn("{task.description}", markup=False), progress.BarColumn()
    hidden = not (stderr.is_terminal and hosts.is_leader())
    with progress.Progress(
        *columns, progress.TimeRemainingColumn(), console=stderr, transient=True, disable=hidden
    ) as bar:
        task = bar.add_task(name, total=total)
        yield lambda done: bar.advance(task, done)
