"""Each evaluation's rows, pinned on models with seeded weights. Other tests say why the figures are right.

After a change that is meant to move them, run `python -m tests.evaluation.test_rows` and read the difference.
"""

import contextlib
import functools
import io
import json
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

import pe_jax as pe
from pe_jax.cli import main
from pe_jax.data.prepared.dataset import Split
from pe_jax.data.tokenizers import Bytes
from pe_jax.evaluation import EVALUATIONS, named
from pe_jax.evaluation.results import Result
from pe_jax.models.heads.classifier import Classifier
from pe_jax.models.heads.translator import Translator
from pe_jax.models.language import LanguageModel
from pe_jax.reports import curves, groups
from pe_jax.runs import sources
from pe_jax.training import evaluating
from tests import toys
from tests.data import test_benchmarks as samples

PINNED = Path(__file__).with_name("rows.json")
SAMPLE = {"length": 16, "sequences": 4}
CASES = {
    "length": ("decoder", {"lengths": [16, 24], "tokens": 16}),
    "retrieval": ("decoder", {"tasks": ["span"], "lengths": [16], "depths": [0, 1], "trials": 2}),
    "ruler": ("solver", {"tasks": ["niah_single_1"], "lengths": [256], "trials": 1, "new_tokens": 8}),
    "longppl": ("decoder", {"evaluator": "solver", "gain": 0, "loss": 9, "documents": 2}),
    "perplexity": ("decoder", {"tokens": 60, "stride": 4}),
    "documents": ("decoder", {"data": "passages.jsonl", "reference": "passages.jsonl:2"}),
    "accuracy": ("solver", {"problems": 6}),
    "blimp": ("decoder", {"data": "pairs.jsonl"}),
    "syntaxgym": ("decoder", {"data": "suite.json"}),
    "lambada": ("decoder", {"data": "passages.jsonl", "context": 8}),
    "choice": ("decoder", {"data": "arc.jsonl", "context": 12}),
    "zeroshot": ("decoder", {"lambada": "passages.jsonl", "arc_easy": "arc.jsonl", "context": 12}),
    "classification": ("classifier", {}),
    "translation": ("translator", {"beams": 1, "limit": 2}),
    "frequencies": ("decoder", SAMPLE),
    "probes": ("decoder", SAMPLE),
    "similarity": ("decoder", SAMPLE),
    "readout": ("decoder", SAMPLE),
    "entropy": ("decoder", SAMPLE),
    "distance": ("decoder", SAMPLE),
    "divergence": ("decoder", SAMPLE | {"against": "solver"}),
    "mass": ("decoder", SAMPLE | {"task": "span"}),
    "spectrum": ("decoder", SAMPLE),
    "subspaces": ("decoder", SAMPLE),
    "roles": ("encoder", SAMPLE),
    "structure": ("decoder", SAMPLE),
    "linguistics": ("decoder", {"sets": "sets.jsonl"}),
    "discriminability": ("decoder", {}),
    "theorem": (None, {"lengths": [14], "samples": 1}),
}
# A fitted probe's guesses, and a search's, turn on near ties, which another compiler may break the other way.
UNSTEADY = {"probes": ("error", "relative_error"), "translation": ("score", "score_margin")}
UNSTEADY["classification"] = ("targets",)  # which cover the rows that the task chooses to hold out


@functools.cache
def model(name):
    small = {"attention": "reference", "length": 16}
    if name == "encoder":
        return toys.encoder(encoding="streams(width=8)", kv_heads=4, **small)
    kinds = {"classifier": functools.partial(Classifier, outputs=1), "translator": Translator}
    encoding = "rope" if name == "solver" else "learned(length=32)+rope"
    return toys.model(encoding=encoding, kind=kinds.get(name, LanguageModel), **small)


class Toy(sources.ModelSource):
    train_length = 16

    def __init__(self, name):
        self.name = name

    def tokenizer(self):
        return Bytes()

    def abstract_model(self):
        return model(self.name)

    def model(self, mesh):
        return model(self.name)

    def task(self):
        if self.name == "solver":
            return toys.task("task=copy", "task.max_length=3", "task.test_length=4", "train.length=16")
        return toys.task("task=classify", "data.path=items", "data.tokenizer=bytes", "train.length=16")

    def held_out(self, path, split="validation"):
        words, rng = ["tide ", "rock, ", "gull. ", "salt "], np.random.default_rng(0)
        size = 2 if self.name == "translator" else 6
        documents = [toys.document("".join(rng.choice(words, size))) for _ in range(6)]
        return Split({"tokens": np.concatenate(documents)}, np.cumsum([0, *map(len, documents)]))


@contextlib.contextmanager
def toy_models(folder):
    """Each name stands for a `Toy`, the files are in the working directory, and no plot is drawn."""
    for name in ("items", "solver"):  # a result is filed under the files of a model that an option names
        (folder / name).mkdir(exist_ok=True)
    files = {
        "pairs.jsonl": [samples.PAIR, samples.PAIR | {"sentence_bad": "Gull fly."}],
        "suite.json": [samples.suite()],
        "passages.jsonl": [{"text": "the tide is in"}, {"text": "a b"}],
        "arc.jsonl": [samples.ARC],
        "sets.jsonl": [{"text": f"salt {n}", "label": n % 2} for n in range(40)],
        "items/train.csv": ["text,label", *(f"t{n},{n % 3}" for n in range(30))],
        "items/dev.csv": ["text,label", *(f"{'d' * n},{n % 3}" for n in range(1, 20, 3))],
    }
    for name, content in files.items():
        samples.write(folder / name, *content)
    with (
        contextlib.chdir(folder),
        mock.patch.object(sources, "find", lambda name, **options: [Toy(name)]),
        mock.patch("pe_jax.evaluation.plots.render", return_value=b""),
    ):
        yield


def printed(name):
    run, options = CASES[name]
    flags = [f"--{key.replace('_', '-')}={','.join(map(str, np.ravel(x)))}" for key, x in options.items()]
    with contextlib.redirect_stdout(io.StringIO()) as output:
        assert main(["eval", name, *filter(None, [run]), *flags, "--json"]) == 0
    return json.loads(output.getvalue())


def condensed(name, rows):
    """For each key, its distinct texts, or a mean of its numbers in which the order of the rows counts."""
    rows = [
        row for row in rows if (name, row.get("split")) != ("classification", "validation")
    ]  # the task's choice
    found = {"rows": len(rows)}
    for key in sorted({key for row in rows for key in row} - {"settings", *UNSTEADY.get(name, ())}):
        own = [row[key] for row in rows if row.get(key) is not None]
        if own and isinstance(own[0], int | float):
            found[key] = float(f"{np.average(own, weights=range(1, len(own) + 1)):.6g}")
        elif own and isinstance(own[0], str) and key != "signature":
            found[key] = " | ".join(dict.fromkeys(own))
    return found


@pytest.mark.parametrize(
    "name", [pytest.param(x, marks=[pytest.mark.slow] * (x == "theorem")) for x in CASES]
)
def test_python_and_the_command_give_the_pinned_rows(name, tmp_path):
    run, options = CASES[name]
    with toy_models(tmp_path):
        rows = printed(name)
        assert pe.evaluate(name, run or [], **options) == rows
    pinned = json.loads(PINNED.read_text())[name]
    close = {
        key: x if isinstance(x, str) else pytest.approx(x, rel=1e-3, abs=1e-5) for key, x in pinned.items()
    }
    assert condensed(name, rows) == close

    # Whatever the evaluation, training can log its figures, and a report can plot them against the tokens trained.
    logged = evaluating.scalars(named(name).of(options), [rows])
    early, late = (Result("run", name, "", None, step, "same", rows) for step in (1, 2))
    member = groups.Member("run", [late], groups.Training({}, 0, "t", "d", 1), earlier=[early])
    tables = curves.tables({"run": [member]}, {name: named(name).view.summary})
    means = [x.mean for table in tables for cell, x in table.estimates["run"].items() if cell[-1] == 2]
    assert logged and sorted(logged.values()) == sorted(filter(np.isfinite, means))


def test_no_evaluation_is_left_out():
    """The others need a real run or the harness. Their own tests compare Python with the command."""
    assert EVALUATIONS.keys() - CASES.keys() == {
        "ranks",
        "temperature",
        "loss",
        "harness",
        "resolution",
        "flip_flop",
    }


def test_results_are_stored_under_the_name_that_reports_look_up():
    assert [named(name).name() for name in EVALUATIONS] == list(EVALUATIONS)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch, toy_models(Path(scratch)):
        PINNED.write_text(json.dumps({x: condensed(x, printed(x)) for x in CASES}, indent=1) + "\n")
