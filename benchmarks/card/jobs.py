"""What runs on the card. A job yields rows of figures, and raises `UserError` if it does not apply here."""

import functools
import importlib.metadata
import importlib.util
import itertools
import json
import logging
import signal
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np

import pe_jax as pe
from benchmarks import decoding, timing
from benchmarks.card.runner import SKIPPED
from benchmarks.tables import Row
from pe_jax.config import loading
from pe_jax.encodings.parse import parse
from pe_jax.errors import UserError, require
from pe_jax.kernels import chips
from pe_jax.kernels.checks import parity
from pe_jax.kernels.gpu import cards
from pe_jax.models.config import ModelConfig
from pe_jax.models.language import LanguageModel

_SLOWEST_STEP_MS = 3000  # a measurement takes about ten steps


def machine() -> Iterator[Row]:
    device, card = jax.devices()[0], cards.current()
    names = ["jax", *["torch"] * bool(importlib.util.find_spec("torch"))]
    yield {
        "card": device.device_kind,
        "platform": chips.current().platform,
        "is_hopper": card is not None and card.capability == cards.HOPPER,
        "memory": (device.memory_stats() or {}).get("bytes_limit", 0),
        "versions": ", ".join(f"{name} {importlib.metadata.version(name)}" for name in names),
    }


def check(implementation: str, encoding: str, case: dict[str, Any]) -> Iterator[Row]:
    call = parse(encoding), implementation, parity.Case(**case)
    require((reason := parity.refusal(*call)) is None, str(reason))
    errors = parity.errors(*call)
    yield {"Largest error": float(f"{max(errors.values()):.2g}"), "Allowed": parity.TOLERANCE[case["dtype"]]}
    assert not (wrong := parity.mismatches(*call)), f"unlike the reference: {wrong}"


def repeat(case: dict[str, Any], times: int) -> Iterator[Row]:
    """A race between warps shows when every core is busy, as a result that changes."""
    require((reason := parity.refusal(pe.FoX(), "gpu", parity.Case(**case))) is None, str(reason))
    inputs, options = parity.example(pe.FoX(), parity.Case(**case))

    @jax.jit
    def step(inputs: dict[str, Any]) -> Any:
        out, pull_back = jax.vjp(
            lambda inputs: pe.attention(**inputs, **options, implementation="gpu"), inputs
        )
        gradients = pull_back(out)[0]
        return out, [gradients[name] for name in "qkv"]

    first = step(inputs)
    for _ in range(times):
        jax.tree.map(np.testing.assert_array_equal, step(inputs), first)
    yield {"Largest error": 0, "Allowed": 0}


def attend(encoding: str, contender: str, lengths: list[int], toy: bool, **sizes: int) -> Iterator[Row]:
    """A row for each length, from the shortest, until the next would take too long."""
    from benchmarks import attention

    makers = dict(zip(("pe_jax", "cudnn", "flex"), attention.contenders("gpu", toy).values(), strict=True))
    for name in ("gpu", "cudnn"):
        makers[f"pe_jax {name}"] = functools.partial(attention.ours, "xla" if toy else name)

    ms_per_key = 0.0  # with as many tokens in every batch, the time grows in proportion to the length
    for length in lengths:
        if ms_per_key * length > _SLOWEST_STEP_MS:
            yield {"Length": length, "Status": "not run: too slow at a shorter length"}
            continue
        problem = attention.problem(encoding, length, backward=not (toy and contender == "flex"), **sizes)
        figures = attention.measure(problem, makers[contender], rounds=1 if toy else 5)
        assert figures["error"] < parity.TOLERANCE["bfloat16"], f"unlike xla's output, by {figures['error']}"
        ms_per_key = figures["ms"] / length
        yield {"Length": length, **figures}


def prepare(settings: list[str]) -> Iterator[Row]:
    """Tokenises a run's data, so that the run finds it in the cache."""
    (config,) = loading.load(settings).runs
    yield {"Tokens": len(config.make_task().dataset.splits["train"].tokens)}


def train(settings: list[str]) -> Iterator[Row]:
    """The median speed, once the first 20 steps are past."""
    with tempfile.TemporaryDirectory() as folder:
        rows = _train_py([*settings, f"run_dir={folder}/run"])
        attention = json.loads(Path(folder, "run/run.json").read_text())["attention"]
    steady = [row for row in rows if row["step"] > 20]
    speed = {
        name: statistics.median(row.get(name, 0) for row in steady) for name in ("tokens_per_second", "mfu")
    }
    used = ", ".join(sorted({line.split()[0] for line in attention.split("; ") if " for " in line[:14]}))
    yield _speed(**speed) | {"Last loss": round(rows[-1]["loss"], 2), "Attention": used}


def train_in_torch(settings: list[str]) -> Iterator[Row]:
    require(importlib.util.find_spec("torch"), "torch is not installed")
    from benchmarks.card import torch_model

    tokens_per_second, flops_per_token, loss = torch_model.train(settings)
    chip = chips.specification(jax.devices()[0].device_kind)
    speed = _speed(tokens_per_second, tokens_per_second * flops_per_token / chip.flops if chip else 0)
    yield speed | {"Last loss": round(loss, 2), "Attention": "SDPA"}


def decode(
    model: dict[str, Any], vocab_size: int, contexts: list[int], batches: list[int], steps: int
) -> Iterator[Row]:
    """A step's time, beside that of reading the weights and the cache once. The cache must not move."""
    config = ModelConfig(**model, dtype="bfloat16")

    @jax.jit
    def make() -> LanguageModel:
        whole = LanguageModel(config, vocab_size, max(contexts), jax.random.key(0))
        return jax.tree.map(lambda x: x.astype(config.dtype), whole)

    def addresses() -> list[int]:
        return [
            x.unsafe_buffer_pointer() for stage in reader.caches for own in stage for x in own.mixer.keys[:2]
        ]

    made, rounds = make(), 3
    for context, batch in itertools.product(contexts, batches):
        reader = decoding.after_context(made, batch, context, room=steps * (rounds + 1))
        before = addresses()
        work = {"Step": decoding.stepper(made, reader), "Reading once": decoding.reading(made, reader)}
        times = timing.race(work, rounds, repeats=steps)
        assert addresses() == before, "the cache was copied"
        yield {"Context": context, "Batch": batch} | {
            f"{x} (ms)": round(1e3 * t, 2) for x, t in times.items()
        }
        del reader, work


def study(settings: list[str]) -> Iterator[Row]:
    """The last scores of a run, finished or paused."""
    rows = _train_py(settings)
    last = next(
        (row for row in reversed(rows) if any(name.endswith("_accuracy") for name in row)), {"step": 0}
    )
    scores = {name.replace("_", " "): round(x, 4) for name, x in last.items() if name.endswith("_accuracy")}
    yield {"Scored at step": last["step"], **scores}


def convert(runs: list[list[str]]) -> Iterator[Row]:
    """The validation loss against tokens, through runs of which each starts from the one before."""
    if "init_from=None" in runs[0]:
        raise UserError("it needs a model: make card MODEL=FOLDER")
    before = 0
    for settings in runs:
        rows, train = _train_py(settings), loading.load(settings).runs[0].train
        for row in rows[bool(before) :]:  # a later run's step 0 is the last of the one before
            keys = [key for key in row if key.startswith("validation_loss/")]
            if losses := {f"Loss at {key.partition('/')[2]}": round(row[key], 3) for key in keys}:
                yield {"Tokens": before + row["step"] * train.batch_size * train.length, **losses}
        if rows[-1]["step"] < train.steps:
            return
        before += train.steps * train.batch_size * train.length


def _speed(tokens_per_second: float, mfu: float) -> Row:
    return {"Tokens/s": round(tokens_per_second), "MFU": f"{mfu:.1%}" if mfu else ""}


def _train_py(settings: list[str]) -> list[Row]:
    """Runs train.py, whose last `run_dir` is its folder, and gives its metrics."""
    signal.signal(signal.SIGTERM, lambda *_: None)  # the run gets it too, and saves
    status = subprocess.run([sys.executable, "train.py", *settings], check=False).returncode
    if status not in (0, 128 + signal.SIGTERM):
        sys.exit(128 - status if status < 0 else 1)  # its error is already in the log
    folder = dict(setting.partition("=")[::2] for setting in settings)["run_dir"]
    return [json.loads(line) for line in Path(folder, "metrics.jsonl").read_text().splitlines()]


if __name__ == "__main__":
    logging.basicConfig(format="%(message)s")
    function, arguments, destination = sys.argv[1:]
    try:
        for row in globals()[function](**json.loads(arguments)):
            with Path(destination).open("a") as file:
                print(json.dumps(row), file=file)
    except UserError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(SKIPPED)
