"""The `pe-jax` command. Each subcommand is a module with `configure(parser)` and `main(arguments)`."""

import argparse
import importlib
import logging
import os
import sys
from collections.abc import Sequence

from pe_jax import __version__
from pe_jax.errors import RunError, UserError

COMMANDS = {
    "train": "train a model or a sweep of them, or resume one",
    "eval": "evaluate trained runs",
    "generate": "continue a prompt",
    "report": "tabulate and plot many runs, as means over seeds",
    "prepare": "tokenise a corpus, as training would",
    "plan": "compile a training step for chips that this machine lacks, and see whether it fits",
    "check": "compare each attention implementation here with the reference",
}


def main(argv: Sequence[str] | None = None) -> int:
    """Runs a command line, and returns its exit status: 2 for a mistake in it, and 1 for a failure."""
    argv = list(sys.argv[1:] if argv is None else argv)
    parser = argparse.ArgumentParser(prog="pe-jax", description="Positional encodings for JAX.")
    parser.add_argument("--version", action="version", version=__version__)
    _log_to_stderr()
    try:
        return dispatch(parser, COMMANDS, __name__, argv) or 0
    except (UserError, RunError, OSError) as error:
        print(f"pe-jax: {error}", file=sys.stderr, flush=True)
        return _leave(getattr(error, "exit_status", 1))
    except KeyboardInterrupt:
        return _leave(130)


def dispatch(
    parser: argparse.ArgumentParser, commands: dict[str, str], package: str, argv: list[str]
) -> int | None:
    """Imports the one module of `package` that `argv` names, and hands it the rest."""
    subparsers = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, summary in commands.items():
        subparsers.add_parser(name, help=summary)
    name = parser.parse_args(argv[:1]).command
    module = importlib.import_module(f"{package}.{name}")
    own = argparse.ArgumentParser(prog=f"{parser.prog} {name}", description=module.__doc__)
    if hasattr(module, "COMMANDS"):
        return dispatch(own, module.COMMANDS, module.__name__, argv[1:])
    module.configure(own)
    return module.main(own.parse_intermixed_args(argv[1:]))


class _Handler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        from pe_jax.console import stderr

        prefix, style = {
            logging.WARNING: ("warning: ", "yellow"),
            logging.ERROR: ("error: ", "bold red"),
        }.get(record.levelno, ("", None))
        stderr.print(prefix + record.getMessage(), style=style)


def _log_to_stderr() -> None:
    log = logging.getLogger("pe_jax")
    log.handlers, log.propagate = [_Handler()], False
    log.setLevel(logging.INFO)


def _leave(status: int) -> int:
    """In a job of many hosts, a normal exit would wait for the others, which may be waiting for this one."""
    import jax

    if status < 128 and jax.distributed.is_initialized():
        os._exit(status)
    return status
