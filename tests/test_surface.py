"""What a release promises to keep. After adding to it, run `make tables` to pin that too."""

import dataclasses
import inspect
import re
import subprocess
import sys

from pe_jax import cli, evaluation, values
from pe_jax.cli import parsing
from pe_jax.config import loading
from pe_jax.config.sections import Config, flatten
from pe_jax.encodings import AXIAL_ENCODINGS, BLOCK_ENCODINGS, ENCODINGS, EXTENSIONS
from pe_jax.encodings.scalings import SCALINGS
from pe_jax.models.mixers.options import PARTS
from pe_jax.tasks import TASKS
from tests import public
from tests.processes import ROOT

PINNED = ROOT / "tests/surface.txt"


def signature(function):
    """Without annotations, which may change."""
    found = inspect.signature(function)
    bare = [each.replace(annotation=each.empty) for each in found.parameters.values()]
    return re.sub(r" at 0x\w+", "", str(found.replace(parameters=bare, return_annotation=found.empty)))


def python():
    for name, item in public.exported():
        is_opaque = inspect.ismodule(item) or name.endswith(("UserError", "Trained"))
        yield name + ("" if is_opaque else signature(item))
        for key, member in public.members(item) if inspect.isclass(item) else ():
            yield f"{name}.{key}" + ("" if isinstance(member, property) else signature(member))


def flags(declared):
    parser = parsing.parser("pe-jax", "", declared)
    words = (
        (each.option_strings or [each.dest.upper()])[0] + f"={each.default}" * bool(each.default)
        for each in parser._actions
        if each.dest != "help"
    )
    return " ".join(sorted(words))


def commands():
    for name, command in cli.COMMANDS.items():
        yield f"pe-jax {name}: {'' if name == 'eval' else flags(command.declared())}"
        for kind in map(evaluation.named, evaluation.EVALUATIONS) if name == "eval" else ():
            yield f"pe-jax eval {kind.name()}: {flags(parsing.options_of_evaluation(kind))}"


def configs():
    yield from (f"config {key}={value}" for key, value in flatten(dataclasses.asdict(Config())).items())
    tasks = {name: cls.Config for name, cls in TASKS.items()}
    for kind, table in {
        "encoding": ENCODINGS | AXIAL_ENCODINGS | EXTENSIONS | BLOCK_ENCODINGS,
        "part": PARTS,
        "scaling": SCALINGS,
        "task": tasks,
    }.items():
        for name, cls in table.items():
            fields = (
                x for x in dataclasses.fields(cls) if x.name != "name" and x.metadata != values.BY_LENGTH
            )
            yield f"{kind} {name}({', '.join(f'{x.name}={x.default!r}' for x in fields)})"
    yield from (f"preset {name}" for name in loading.presets())


def surface():
    return list(dict.fromkeys([*python(), *commands(), *configs()]))


def test_the_surface_is_as_pinned():
    """A line may gain an optional argument at its end, or a flag. Nothing else may change."""
    assert sorted(surface()) == sorted(PINNED.read_text().splitlines())


def test_help_imports_nothing_heavy():
    script = """
import sys
sys.modules.update(dict.fromkeys(["jax", "numpy", "matplotlib", "rich"]))
from pe_jax import cli
for words in [[], *([name] for name in cli.COMMANDS)]:
    try:
        cli.main([*words, "--help"])
    except SystemExit as leaving:
        assert leaving.code == 0
"""
    printed = subprocess.run(
        [sys.executable, "-c", script], check=True, cwd=ROOT, capture_output=True, text=True
    )
    assert printed.stdout.count("usage:") == 1 + len(cli.COMMANDS)
    assert all(f"    {name}" in printed.stdout for name in evaluation.EVALUATIONS)


def test_an_evaluations_help_needs_no_extra_and_starts_no_backend():
    """Hosts must connect before JAX looks for devices, and the evaluation is imported before they connect."""
    script = """
import contextlib, sys
sys.modules.update(dict.fromkeys(["lm_eval", "sacrebleu", "transformers", "miditok", "pyarrow", "spacy"]))
from jax._src import xla_bridge
from pe_jax import cli, evaluation
for name in evaluation.EVALUATIONS:
    with contextlib.suppress(SystemExit):
        cli.main(["eval", name, "--help"])
assert not xla_bridge.backends_are_initialized()
"""
    printed = subprocess.run(
        [sys.executable, "-c", script], check=True, cwd=ROOT, capture_output=True, text=True
    )
    assert printed.stdout.count("usage:") == len(evaluation.EVALUATIONS)


if __name__ == "__main__":
    PINNED.write_text("\n".join(surface()) + "\n")
