"""The `pe-jax` command. A subcommand's module is imported only once its arguments have been read."""

import argparse
import importlib
import logging
import sys
import warnings
from collections.abc import Mapping, Sequence
from typing import NoReturn

from pe_jax import __version__
from pe_jax.cli.options import (
    CONFIG,
    HOSTS,
    JSON,
    MODEL,
    SEARCH,
    Command,
    command,
    count,
    every,
    flag,
    of_evaluation,
    option,
    repeated,
)
from pe_jax.errors import explain, printable
from pe_jax.evaluation import EVALUATIONS

_format_warning = warnings.formatwarning

COMMANDS = {
    "train": command("train a model, or each run of a sweep; the same command resumes", CONFIG, HOSTS),
    "eval": Command(
        "evaluate runs and public models, for a table, JSON and a plot",
        every(),
        {name: of_evaluation(kind) for name, kind in EVALUATIONS.items()},
    ),
    "generate": command(
        "continue a prompt, or translate it line by line",
        option("runs", "a run directory, hf:NAME, or a Hugging Face folder", "RUN", nargs=1),
        option("--prompt", "the start of the document (default: nothing)"),
        option("--prompt-file", "the same, from a file of text or a .mid file", "FILE"),
        count("--bars", "take only the first N bars of a .mid file"),
        option("--out", "write music to this .mid file, in place of printing it", "FILE"),
        count("--tokens", "the most new tokens (default: 64)"),
        count("--samples", "continuations, made as one batch (default: 1)"),
        count("--chunk", "tokens of the prompt to read at once (default: 512)"),
        option("--temperature", "(default: 0, which is greedy)", type=float),
        option("--top-k", "sample among the K likeliest tokens", "K", type=int),
        option("--top-p", "sample among the likeliest that sum to P", "P", type=float),
        option("--seed", "of the sampling (default: 0)", type=int),
        option("--stop", "end before this; may be repeated", "TEXT", action="append"),
        option("--scaling", "of RoPE, such as 'yarn(factor=4)'", default="none"),
        option("--dtype", "float32 or bfloat16, to hold the weights in and to compute in"),
        SEARCH,
        MODEL,
        JSON,
    ),
    "attention": command(
        "save a model's maps of attention on your own text, as a picture and as arrays",
        option("runs", "a run directory, hf:NAME, or a Hugging Face folder", "RUN", nargs=1),
        option("--text", "the document"),
        option("--text-file", "the same, from a file of text or a .mid file", "FILE"),
        option("--layers", "counting from 0 (default: all)", "N,..."),
        option("--heads", "counting from 0 (default: all)", "N,..."),
        option("--plot", "a .png, .pdf or .svg (default, without --arrays: in the run's directory)", "FILE"),
        option("--arrays", "an .npz file, for the weights", "FILE"),
        option("--scaling", "of RoPE, such as 'yarn(factor=4)'", default="none"),
        flag("--trust-code", "load the encoding's file, or the parser's folder, that a run names"),
    ),
    "export": command(
        "write a model's weights, config and tokenizer for transformers",
        option("run", "a run directory, hf:NAME, or a Hugging Face folder", "RUN"),
        option("folder", "a new or empty one", "FOLDER"),
        option("--scaling", "of RoPE, such as 'yarn(factor=4)'", default="none"),
        option("--dtype", "float32, bfloat16 or float16 (default: the one that the weights are stored in)"),
        flag("--trust-code", "load the encoding's or the task's file that a run names"),
    ),
    "report": command(
        "tabulate and plot many runs, as means over seeds",
        option("runs", "a run's or a sweep's directory, or a file from `eval --json`", "RUN", nargs="+"),
        option("--out", "where to write (default: report)", "FOLDER", default="report"),
        option("--baseline", "add the differences from this row, paired by seed, with 95%% intervals", "ROW"),
        repeated("--best", "show each group at its best value of this, such as train.learning_rate", "KEY"),
        repeated("--row", "show only the rows that are named, in that order; * is any text", "NAME"),
        repeated("--table", "the same for tables, such as length-loss", "NAME"),
        repeated("--rename", "give a row a new name, or a table a caption", ("OLD", "NEW"), nargs=2),
    ),
    "show": command(
        "draw what encodings do to the logits, and print what they cost; it needs no run",
        option("encodings", "such as rope, 'pope(base=5e5)' or my_pe.py:Damped", "ENCODING", nargs="+"),
        option("--out", "a .png, .pdf or .svg (default: encodings.png, or else a free name)", "FILE"),
        count("--heads", "of the layer", default=8),
        count("--head-dim", "the width of a head", default=64),
        count("--train-length", "to compare wavelengths with, and count FLOPs at", default=1024),
        count("--length", "how far the query looks back (default: four times the training length)"),
        JSON,
    ),
    "prepare": command("tokenise a corpus, and parse it if need be, as training would", CONFIG, JSON),
    "plan": command(
        "compile a training step for chips that this machine lacks, and see whether it fits",
        CONFIG,
        option(
            "--topology",
            "a TPU slice such as v5e:16x16, v6e:8x8 or v5p:4x4x4, or GPUs such as a100:8, l4:1, h100:8 or b200:8",
            required=True,
        ),
        JSON,
    ),
    "check": command(
        "run the contract on each encoding, and compare each implementation here with the reference",
        option(
            "--encoding",
            "such as my_pe.py:Damped; may be repeated (default: every built-in one)",
            action="append",
        ),
        flag("--interpret", "also run the Pallas kernels on the CPU, slowly"),
        JSON,
    ),
}


def main(argv: Sequence[str] | None = None) -> int:
    """Runs a command line, and returns its exit status: 2 for a mistake in it, and 1 for a failure."""
    argv = list(sys.argv[1:] if argv is None else argv)
    parser = _Parser(prog="pe-jax", description="Positional encodings for JAX.")
    parser.add_argument("--version", action="version", version=__version__)
    _log_to_stderr()
    try:
        return _dispatch(parser, COMMANDS, argv) or 0
    except (Exception, KeyboardInterrupt) as error:
        if (explained := explain(error)) is None:
            raise
        print(f"pe-jax: {printable(explained[1])}", file=sys.stderr, flush=True)
        return explained[0]


def _dispatch(
    parser: argparse.ArgumentParser,
    commands: Mapping[str, Command],
    argv: list[str],
    parent: str | None = None,
) -> int | None:
    """Hands the rest of `argv` to the module of the command that it names, or of that command's `parent`."""
    subparsers = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, each in commands.items():
        subparsers.add_parser(name, help=each.summary)
    summary, add_options, subcommands = commands[name := parser.parse_args(argv[:1]).command]
    # An abbreviation that works today would break when a later release adds an option.
    own = _Parser(f"{parser.prog} {name}", description=summary, allow_abbrev=False)
    if subcommands:
        return _dispatch(own, subcommands, argv[1:], name)
    add_options(own)
    arguments = own.parse_intermixed_args(argv[1:])
    module = importlib.import_module(f"{__name__}.{parent or name}")
    with importlib.import_module(f"{__name__}.job").joined(own.prog, arguments):
        return module.main(arguments)


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        super().error(printable(message))


class _Handler(logging.Handler):
    """Gives each warning once, though every run of a sweep may cause it."""

    def __init__(self) -> None:
        super().__init__()
        self._given: set[str] = set()

    def emit(self, record: logging.LogRecord) -> None:
        from pe_jax.console import stderr

        if record.levelno == logging.WARNING:
            if record.getMessage() in self._given:
                return
            self._given.add(record.getMessage())
        prefix, style = {
            logging.WARNING: ("warning: ", "yellow"),
            logging.ERROR: ("error: ", "bold red"),
        }.get(record.levelno, ("", None))
        stderr.print(prefix + record.getMessage(), style=style)


def _log_to_stderr() -> None:
    log = logging.getLogger("pe_jax")
    log.handlers, log.propagate = [_Handler()], False
    log.setLevel(logging.INFO)
    warnings.formatwarning = lambda *warning: printable(_format_warning(*warning))  # type: ignore[assignment]
