"""The features that have no peer, each against the part of its work that cannot be avoided."""

import contextlib
import json
from collections.abc import Callable
from pathlib import Path

import jax
import numpy as np
from matplotlib.figure import Figure

import pe_jax as pe
from benchmarks.features import cases
from benchmarks.features.cases import Case
from benchmarks.features.evaluations import ONE_RUN
from benchmarks.features.inputs import Inputs
from pe_jax.api import checks
from pe_jax.config import loading
from pe_jax.training import stages

_ENCODINGS = ["pope", "rope", "alibi", "t5", "nope", "kerple", "fire", "xpos", "sinusoidal", "fox"]
_TOY = "position_indexing"


def _words(settings: dict) -> list[str]:
    """As they are typed, where the items of a list have no quotes."""
    return [f"{key}={value}".replace("'", "") for key, value in settings.items()]


def _cold(call: Callable[[], object]) -> float:
    """The CPU seconds of a call that finds nothing compiled."""
    jax.clear_caches()
    return cases.seconds(call)


def sweep(inputs: Inputs, scale: int) -> Case:
    settings = ONE_RUN | {"sweep.seed": list(range(scale)), "train.steps": 20, "train.warmup_steps": 2}
    settings |= {"task.held_out": 200, "run_dir": str(inputs.folder / "sweep")}
    config = loading.load([_TOY, *_words(settings)]).runs[0]
    (program,) = stages.programs(config, config.make_task(), stages.make_mesh(config))
    return Case(
        f"{scale} x 20 steps",
        lambda: pe.sweep(_TOY, settings),
        "compiling the step once",
        lambda: _cold(lambda: program.lower()[0].compile()),
        ["train", _TOY, *_words(settings)],
        reset=lambda: inputs.emptied("sweep"),
        is_cold=True,
    )


def refusal(inputs: Inputs, scale: int) -> Case:
    """A `run_dir` that holds other files."""
    settings = {"run_dir": str(inputs.folder), "data.path": inputs.text(60 * scale)}

    def python() -> None:
        with contextlib.suppress(ValueError):
            pe.train(settings=settings)

    def importing() -> float:
        return cases.of_process(["-c", "import flax.nnx, optax"], inputs.folder)[0]

    return Case(
        f"{scale} MB of text", python, "importing JAX and Flax", importing, ["train", *_words(settings)]
    )


def check(inputs: Inputs, scale: int) -> Case:
    def compile_attention() -> None:
        x = np.ones((1, 1152, 4, 64), np.float32)
        jax.jit(jax.grad(lambda x: pe.attention(x, x, x, encoding=pe.RoPE(), is_causal=True).sum())).lower(
            x
        ).compile()

    names = _ENCODINGS[:scale]
    return Case(
        f"{scale} of the encodings",
        lambda: checks.check(names),
        "compiling attention for two cases each",
        lambda: 2 * scale * _cold(compile_attention),
        ["check", *(word for name in names for word in ("--encoding", name))],
        is_cold=True,
    )


def prepare(inputs: Inputs, scale: int) -> Case:
    path = inputs.text(30 * scale)
    texts = [json.loads(line)["text"] for line in Path(path).read_text().splitlines()]
    tokenizer = Path(inputs.public("gpt2"), "tokenizer.json")
    words = _words(
        {"data.path": path, "data.tokenizer": tokenizer, "data.cache_dir": inputs.folder / "prepared"}
    )
    return Case(
        f"{scale / 2} MB of text",
        lambda: loading.load(words).runs[0].make_task().dataset.hash,
        "its tokenizer alone",
        lambda: cases.seconds(lambda: len(inputs.tokenizer.encode_batch_fast(texts))),
        ["prepare", *words],
        reset=lambda: inputs.emptied("prepared"),
    )


def _save_empty_figures(inputs: Inputs, count: int, panels: int) -> None:
    for _ in range(count):
        figure = Figure(layout="constrained")
        figure.subplots(panels)
        figure.savefig(inputs.folder / "empty.png")


def show(inputs: Inputs, scale: int) -> Case:
    names, out = _ENCODINGS[:scale], inputs.folder / "encodings.png"
    return Case(
        f"{scale} of the encodings",
        lambda: pe.show(names, out),
        "an empty figure with three panels for each",
        cases.warm(lambda: _save_empty_figures(inputs, scale, panels=3)),
        ["show", *names, "--out", str(out)],
    )


def report(inputs: Inputs, scale: int) -> Case:
    """Results as `eval --json` prints them: one evaluation's rows, under many names."""
    rows = pe.evaluate("length", inputs.public(), data=inputs.text(), lengths=[128, 256], tokens=64)
    (path := inputs.folder / "results.json").write_text(
        json.dumps([row | {"run": f"model {number}"} for number in range(4 * scale) for row in rows])
    )
    out = inputs.folder / "report"
    return Case(
        f"{4 * scale} runs",
        lambda: pe.report(path, out),
        "as many empty figures",
        lambda: cases.seconds(
            lambda: _save_empty_figures(inputs, len([*out.rglob("*.p[nd][gf]")]), panels=1)
        ),
        ["report", str(path), "--out", str(out)],
        reset=lambda: inputs.emptied("report"),
    )


# Those that clear JAX's caches come last.
FEATURES = {feature.__name__: feature for feature in (prepare, show, report, refusal, sweep, check)}
