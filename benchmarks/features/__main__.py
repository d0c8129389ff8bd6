"""Times each feature on a small input and on one ten times the size, beside a peer or a floor.

    pip install '.[hf,harness,translation]' torch transformers accelerate
    python -m benchmarks.features --data FOLDER
    python -m benchmarks.features readout --model hf:HuggingFaceTB/SmolLM3-3B --dtype bfloat16 --scales 2

Figures are CPU seconds, summed over the cores. NumPy and torch get one thread each, on which they waste least.
"First" includes compiling, and "Python" is a later call, which the ratio is of.
"Command" is a whole process, with its imports and its plot. "Silence" is the longest that it printed nothing.

Features that are named are timed in full. If none is named, only the small input of one
feature of each command goes through the command, and what takes minutes at the larger size is left out.
"""

import argparse
import contextlib
import logging
import os
import sys
import tempfile
from pathlib import Path
from unittest import mock

# The idle threads of NumPy and torch spin, which would count as work.
os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1", MKL_NUM_THREADS="1")

import pe_jax  # noqa: F401 (it sets a flag of XLA's)

# isort: split
import jax

from benchmarks import timing
from benchmarks.features import cases, evaluations, peers, tools
from benchmarks.features.cases import Case
from benchmarks.features.inputs import Inputs, Unavailable
from pe_jax.models import cpu

FEATURES = evaluations.FEATURES | peers.FEATURES | tools.FEATURES

_USUAL_COMMANDS = {"readout", "generate", "export", *tools.FEATURES}
_LONG = {"check", "show"}  # at the larger size
_COLUMNS = "Feature", "Size", "First", "Python", "Peer or floor", "Its seconds", "Ratio", "Command", "Silence"


def cache_for(case: Case, inputs: Inputs) -> dict[str, str]:
    """The environment in which a cold case finds nothing compiled or prepared."""
    return {"PE_JAX_CACHE": str(inputs.emptied("cold"))} if case.is_cold else {}


def through_python(case: Case, inputs: Inputs) -> list[str]:
    if case.is_cold:
        case.reset()
        jax.clear_caches()
        with mock.patch.dict(os.environ, cache_for(case, inputs)):
            first = ours = cases.seconds(case.python)
    else:
        first, ours = cases.first_and_warm(case.python, case.reset)
    theirs = case.peer()
    ratio = f"{ours / theirs:.2f}" if theirs else ""
    return [f"{first:.2f}", f"{ours:.2f}", case.against, f"{theirs:.2f}", ratio]


def through_the_command(name: str, case: Case, inputs: Inputs) -> list[str]:
    case.reset()
    command = ["-m", "pe_jax", *case.command]
    seconds, silence, status = cases.of_process(command, inputs.folder, cache_for(case, inputs))
    if status != (2 if name == "refusal" else 0):
        raise RuntimeError(
            f"{command} ended with status {status}:\n{(inputs.folder / 'command.log').read_text()}"
        )
    return [f"{seconds:.1f}", f"{silence:.1f}"]


def row(name: str, scale: int, inputs: Inputs, ways: set[str]) -> list[str]:
    try:
        case = FEATURES[name](inputs, scale)
    except Unavailable as reason:
        return [name, f"skipped: {reason}"]
    python = through_python(case, inputs) if "python" in ways else [""] * 5
    command = through_the_command(name, case, inputs) if "command" in ways and case.command else [""] * 2
    return [name, case.size, *python, *command]


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("features", nargs="*", metavar="FEATURE", help=", ".join(FEATURES))
    parser.add_argument("--scales", nargs="+", type=int, default=[1, 10], help="multiples of the small input")
    parser.add_argument("--through", nargs="+", choices=["python", "command"], default=["python", "command"])
    parser.add_argument(
        "--data", type=Path, default=os.environ.get("PE_JAX_DATA"), help="the tests' real data sets"
    )
    parser.add_argument("--model", help="hf:NAME or a folder, in place of the small Llama")
    parser.add_argument("--dtype", help="to hold the models in")
    parser.add_argument("--folder", type=Path, help="keeps the models and the caches for the next time")
    given = parser.parse_args()
    if unknown := set(given.features) - FEATURES.keys():
        parser.error(f"no feature is named {', '.join(sorted(unknown))}")
    return given


def main() -> None:
    given = arguments()
    cpu.keep_freed_memory()  # as the commands do. The peers get it too.
    logging.disable(logging.WARNING)
    print(f"{timing.cpu()}; jax {jax.__version__}; CPU seconds\n")
    print(f"| {' | '.join(_COLUMNS)} |\n|---|---|--:|--:|---|--:|--:|--:|--:|")
    with tempfile.TemporaryDirectory() as temporary:
        folder = (given.folder or Path(temporary)).resolve()
        folder.mkdir(parents=True, exist_ok=True)
        os.environ["PE_JAX_CACHE"] = str(folder / "cache")
        inputs = Inputs(folder, given.data and given.data.resolve(), given.model, given.dtype)
        for name in given.features or FEATURES:
            for scale in given.scales:
                ways = set(given.through)
                if not given.features and scale > 1 and name in _LONG:
                    continue
                if not given.features and (scale > 1 or name not in _USUAL_COMMANDS):
                    ways.discard("command")
                with contextlib.redirect_stdout(sys.stderr):
                    cells = row(name, scale, inputs, ways)
                print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
