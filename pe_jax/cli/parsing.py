"""Reads a command line with argparse. Values stay text, for their `Options` to convert."""

import argparse
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

from pe_jax import __version__, options
from pe_jax.cli.commands import Eval, Hosts
from pe_jax.errors import printable
from pe_jax.options import Option


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        super().error(printable(message))


def subcommand(
    program: str, description: str | None, summaries: Mapping[str, Any], argv: Sequence[str]
) -> str:
    """The first word of `argv`, which must be a key of `summaries`. `--help` lists them."""
    parser = _Parser(program, description=description)
    parser.add_argument("--version", action="version", version=__version__)
    subparsers = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, summary in summaries.items():
        subparsers.add_parser(name, help=summary)
    return parser.parse_args(argv[:1]).command


def parser(program: str, description: str | None, declared: Mapping[str, Option]) -> argparse.ArgumentParser:
    # An abbreviation that works today would break when a later release adds an option.
    result = _Parser(program, description=description, allow_abbrev=False)
    many_hosts = result.add_argument_group("many hosts", Hosts.__doc__) if "hosts" in declared else result
    for name in sorted(declared, key=lambda name: declared[name].picks_models):
        group = many_hosts if name in Hosts.declared() else result
        spelling = name if declared[name].is_positional else options.flag(name)
        group.add_argument(spelling, **_keywords(declared[name]))
    return result


def options_of_evaluation(kind: Any) -> dict[str, Option]:
    """The options of `pe-jax eval NAME`: the evaluation's own, and those of `Eval` that apply to it."""
    declared = kind.declared() | Eval.declared()
    if kind.takes_runs is None:
        declared["runs"] = declared["runs"]._replace(nargs="*")
    elif not kind.takes_runs:
        del declared["runs"]
    if "mesh" not in declared:  # it loads no model, so one host runs it
        return {name: option for name, option in declared.items() if name not in Hosts.declared()}
    return declared


def _keywords(option: Option) -> dict[str, Any]:
    """What `add_argument` takes for an option."""
    if option.default is False:
        return {"help": option.meaning, "action": "store_true"}
    keywords: dict[str, Any] = {"help": option.meaning, "metavar": option.metavar, "nargs": option.nargs}
    if option.is_repeated:
        keywords["action"] = "append"
    elif option.default is options.REQUIRED:
        keywords["required"] = True
    elif option.default not in (None, ()):
        is_whole = isinstance(option.default, int)
        keywords["default"] = str(option.default) if is_whole else options.written(option.default)
        keywords["help"] += " (default: %(default)s)"
    return keywords
