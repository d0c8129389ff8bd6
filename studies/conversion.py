"""Runs one arm of docs/results/conversion.md, and writes its figures to studies/results/. Run it again to resume.

    python studies/conversion.py ARM [DATA]

ARM: original, pope, hybrid or drope, or one of the last three with _matched. DATA, or else $PE_JAX_DATA, holds books/.
"""

import csv
import logging
import os
import sys
from pathlib import Path

from matplotlib.figure import Figure

import pe_jax as pe
from pe_jax.evaluation import plots
from pe_jax.models import cpu

ROOT = Path(__file__).parents[1]
MODEL = "hf:HuggingFaceTB/SmolLM2-135M"
TARGETS = {
    "pope": {"model.encoding": "pope"},
    "hybrid": {"model.encoding": "2*pope+window(64), nope"},
    "drope": {"model.encoding": "nope", "model.qk_norm": "whole"},
}
NAMES = {"pope": "PoPE", "hybrid": "The hybrid", "drope": "DroPE"}
LENGTH, BATCH, STEPS, MATCHING = 256, 2, 512, 128
AIM = 0.3  # nats above the original
CURVE = {"lengths": [LENGTH], "tokens": 2048}
FINAL = {"lengths": [LENGTH, 4 * LENGTH], "tokens": 4096}


def convert(arm: str, books: dict[str, str]) -> list[pe.runs.Trained]:
    """The runs of an arm, in order."""
    common = {"train.batch_size": BATCH, "train.warmup_steps": 16, "train.checkpoint_every": 64}
    common |= {"eval.every": 32} | {f"eval.{key}": value for key, value in CURVE.items()}
    start = {"init_from": MODEL, "train.length": LENGTH} | books | TARGETS[arm.removesuffix("_matched")]

    def train(preset: str, steps: int, own: dict[str, object]) -> pe.runs.Trained:
        folder = ROOT / "runs/studies/conversion" / arm / preset
        return pe.train(preset, common | own | {"train.steps": steps, "run_dir": str(folder)})

    rate = {"train.learning_rate": 1e-4}
    if not arm.endswith("_matched"):
        return [train("heal", STEPS, start | rate)]
    matched = train("attention_transfer", MATCHING, start)
    after = {"init_from": str(matched.directory), "seed": 1} | rate
    return [matched, train("heal", STEPS - MATCHING, after)]


def plot(folder: Path) -> Figure:
    """The curve of each arm that has been run."""
    axes = (figure := plots.new(7, 3.6)).subplots()
    for file in sorted(folder.glob("*.csv"), key=lambda file: (file.stem == "original", file.stem)):
        rows = [row for row in csv.DictReader(file.read_text().splitlines()) if row["targets"] == "curve"]
        tokens, losses = ([float(row[key]) for row in rows] for key in ("tokens", "loss"))
        if file.stem == "original":
            axes.axhspan(losses[0], losses[0] + AIM, color="0.9", label=f"Within {AIM} of the original")
        else:
            target, _, matched = file.stem.partition("_")
            style = {"color": f"C{list(TARGETS).index(target)}", "ls": "-" if matched else "--"}
            axes.plot(tokens, losses, label=NAMES[target] + ", matched first" * bool(matched), **style)
    axes.axvline(MATCHING * BATCH * LENGTH, ls=":", color="grey", label="Matching ends")
    axes.set(xlabel="tokens", ylabel="validation loss (nats a token)")
    axes.legend(frameon=False)
    return figure


def main(arm: str, data: str) -> None:
    books = {"data.path": f"{data}/books/[1-8]*", "data.validation_path": f"{data}/books/9*"}
    if arm == "original":
        model, done, given = MODEL, 0, {"data": books["data.validation_path"]}
        rows = [("curve", 0, LENGTH, pe.evaluate("length", model, **CURVE, **given)[0]["loss"])]
    else:
        rows, done, given, key = [], 0, {}, f"validation_loss/{LENGTH}"
        for model in convert(arm, books):
            logged = [row for row in model.metrics if key in row and (row["step"] or not done)]
            rows += [("curve", done + row["step"] * BATCH * LENGTH, LENGTH, row[key]) for row in logged]
            done = rows[-1][1]
    rows += [("final", done, x["length"], x["loss"]) for x in pe.evaluate("length", model, **FINAL, **given)]
    (folder := ROOT / "studies/results/conversion").mkdir(exist_ok=True)
    with (folder / f"{arm}.csv").open("w") as file:
        csv.writer(file, lineterminator="\n").writerows([("targets", "tokens", "length", "loss"), *rows])
    plot(folder).savefig(ROOT / "docs/results/conversion.png", dpi=130)


if __name__ == "__main__":
    cpu.keep_freed_memory()  # as `train.py` does
    logging.basicConfig()
    logging.getLogger("pe_jax").setLevel(logging.INFO)
    main(sys.argv[1], sys.argv[2] if sys.argv[2:] else os.environ["PE_JAX_DATA"])
