"""The parts that commands are declared from. Nothing here imports JAX, so that `--help` answers at once."""

import argparse
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from pe_jax import values
from pe_jax.errors import require

Option = Callable[[Any], object]  # adds itself to a parser


class Command(NamedTuple):
    """The module of its name has `main(arguments)`, unless it has `subcommands`."""

    summary: str
    options: Option
    subcommands: Mapping[str, "Command"] | None = None


def command(summary: str, *options: Option) -> Command:
    return Command(summary, every(*options))


def every(*options: Option) -> Option:
    return lambda parser: [add(parser) for add in options]


def either(*options: Option) -> Option:
    return lambda parser: every(*options)(parser.add_mutually_exclusive_group())


def option(name: str, meaning: str, metavar: str | None = None, **details: Any) -> Option:
    return lambda parser: parser.add_argument(name, help=meaning, metavar=metavar, **details)


def flag(name: str, meaning: str) -> Option:
    return lambda parser: parser.add_argument(name, help=meaning, action="store_true")


class Place(str):
    """The value of an option that names data. Results record it as an absolute path."""


def place(name: str, meaning: str, metavar: str = "PATH", **details: Any) -> Option:
    return option(name, meaning, metavar, type=Place, **details)


def count(name: str, meaning: str, **details: Any) -> Option:
    """A positive whole number, which may be written as 8k."""
    meaning += " (default: %(default)s)" * ("default" in details)
    return option(name, meaning, "N", action=_Count, **details)


def fixed(**settings: Any) -> Option:
    """What `main` is given that the user does not choose."""
    return lambda parser: parser.set_defaults(**settings)


class _Count(argparse.Action):
    def __call__(self, parser: Any, namespace: Any, text: Any, option: str | None = None) -> None:
        require((number := values.convert(int, text, str(option))) > 0, f"{option} must be positive")
        setattr(namespace, self.dest, number)


def _hosts(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("many hosts", "Cloud TPU, Slurm and MPI are detected. Elsewhere give:")
    group.add_argument("--coordinator", metavar="HOST:PORT", help="an address of host 0")
    group.add_argument("--hosts", type=int, metavar="N", help="the number of processes")
    group.add_argument("--host-index", type=int, metavar="I", help="this one's number, from 0")


_PRESETS = ", ".join(sorted(path.stem for path in Path(__file__).parent.parent.glob("presets/*.yaml")))

HOSTS: Option = _hosts
JSON = flag("--json", "print JSON, and nothing else, to standard output")
CONFIG = option(
    "settings",
    f"a YAML file or a preset ({_PRESETS}), then settings such as model.encoding=rope data.path=books/ "
    "train.steps=1000 run_dir=runs/mine",
    "[CONFIG] key=value",
    nargs="*",
)
MODEL = every(
    option("--mesh", "such as context=8 (default: data parallel)", "AXIS=N,..."),
    flag("--trust-code", "load the encoding's file, or the parser's folder, that a run names"),
    HOSTS,
)
SEARCH = every(
    option("--beams", "for a translator (default: 4)", type=int),
    option("--length-penalty", "on short translations (default: 0.6)", type=float),
)
