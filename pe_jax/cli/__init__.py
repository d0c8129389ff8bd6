"""The `pe-jax` command. A subcommand's module is imported only once its arguments have been read."""

import contextlib
import gc
import importlib
import logging
import sys
import warnings
from collections.abc import Iterator, Sequence

from pe_jax import evaluation, waiting
from pe_jax.cli import parsing
from pe_jax.cli.commands import COMMANDS, Eval, Status
from pe_jax.errors import explain, printable

_MANY_MODULES = 200

_format_warning = warnings.formatwarning


def main(argv: Sequence[str] | None = None) -> int:
    """Runs a command line, and returns its exit status: 2 for a mistake in it, and 1 for a failure."""
    _log_to_stderr()
    try:
        with waiting.on("starting") as wait:
            return _run(list(sys.argv[1:] if argv is None else argv), wait) or 0
    except (Exception, KeyboardInterrupt) as error:
        if (explained := explain(error)) is None:
            raise
        print(f"pe-jax: {printable(explained[1])}", file=sys.stderr, flush=True)
        return explained[0]


def _run(argv: list[str], wait: waiting.Wait) -> int | None:
    """Reads the command's options, and hands them to the `main` of its module. `eval` also gets the evaluation."""
    summaries = {name: command.__doc__ for name, command in COMMANDS.items()}
    name = parsing.subcommand("pe-jax", "Positional encodings for JAX.", summaries, argv)
    command = COMMANDS[name]
    classes = [command]
    if command is Eval:
        summaries = {name: entry.summary for name, entry in evaluation.EVALUATIONS.items()}
        with _importing():
            kind = evaluation.named(parsing.subcommand("pe-jax eval", Eval.__doc__, summaries, argv[1:]))
        classes.append(kind)
        words = argv[:2]
        declared = parsing.options_of_evaluation(kind)
    else:
        words = argv[:1]
        declared = command.declared()

    program = " ".join(["pe-jax", *words])
    parser = parsing.parser(program, summaries[words[-1]], declared)
    texts = vars(parser.parse_intermixed_args(argv[len(words) :]))
    arguments = [cls.of({key: texts.get(key) for key in cls.declared()}) for cls in classes]
    given = {key: value for part in arguments for key, value in vars(part).items() if key in declared}
    paths = [given[key] for key, option in declared.items() if option.is_path]

    with _importing():
        module = importlib.import_module(f"{__name__}.{name}")
    wait.label = program
    if command is Status:  # which runs without JAX
        return module.main(*arguments)
    with importlib.import_module(f"{__name__}.job").joined(program, given, paths):
        return module.main(*arguments)


@contextlib.contextmanager
def _importing() -> Iterator[None]:
    """Hides modules from the garbage collector, which would search them time and again, for a second in all."""
    modules = len(sys.modules)
    gc.disable()
    try:
        yield
    finally:
        if len(sys.modules) > modules + _MANY_MODULES:
            gc.freeze()
        gc.enable()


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
