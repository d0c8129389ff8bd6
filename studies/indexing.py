"""Runs one experiment on Indirect Indexing, for docs/results/pope.md. Run it again to resume.

    python studies/indexing.py EXPERIMENT [--runs FOLDER] [--seeds N] [--report] [KEY=VALUE ...]

The arms take turns, seed by seed, so whatever has finished is a fair comparison. A run ends early once it has solved
the task. The curves go to FOLDER/EXPERIMENT, and a table is printed. With --report nothing is trained, and the
curves so far go to studies/results/ and docs/results/.
"""

import argparse
import contextlib
import csv
import json
from pathlib import Path
from typing import Any, NamedTuple

from matplotlib.figure import Figure

import pe_jax as pe
from pe_jax.models import cpu

ROOT = Path(__file__).parents[1]

SOLVED = 0.9  # the validation accuracy that counts as a solution
ENOUGH = 0.95  # and that at which a run ends

Settings = dict[str, Any]
Point = dict[str, Any]  # of a curve: its arm, seed and step, and the accuracies there

POPE: Settings = {"model.encoding": "pope(phase_init=uniform)"}
ROPE: Settings = {"model.encoding": "rope"}


class Experiment(NamedTuple):
    arms: dict[str, Settings]  # each over the preset `indirect_indexing`
    seeds: int


def both(settings: Settings, label: str = "") -> dict[str, Settings]:
    return {f"PoPE{label}": POPE | settings, f"RoPE{label}": ROPE | settings}


def task(shortest: int, longest: int, shift: int, spelling: str) -> Settings:
    """Another size of the task, with room for the string and 24 questions."""
    length = 1 + longest + 24 * 2 if spelling == "compact" else 2 + longest + 24 * (4 + len(str(shift)))
    sizes = {"task.min_length": shortest, "task.max_length": longest, "task.max_shift": shift}
    return sizes | {"task.spelling": spelling, "train.length": length}


EXPERIMENTS = {
    "headline": Experiment(both({}), seeds=5),
    "controls": Experiment(
        {"Half RoPE": {"model.encoding": "rope(fraction=0.5)"}, "Learned": {"model.encoding": "learned"}},
        seeds=3,
    ),
    "rates": Experiment(
        both({"train.learning_rate": 2e-3, "train.steps": 10_000}, " at 0.002")
        | both({"train.learning_rate": 8e-3, "train.steps": 10_000}, " at 0.008"),
        seeds=1,
    ),
    "spelled": Experiment(both(task(8, 16, 5, "paper")), seeds=1),
    "larger": Experiment(both(task(14, 28, 10, "compact") | {"train.steps": 24_000}), seeds=1),
    "largest": Experiment(both(task(20, 40, 15, "compact") | {"train.steps": 21_000}), seeds=1),
    "paper": Experiment(both(task(20, 40, 15, "paper") | {"train.steps": 18_000}), seeds=1),
}


class _Enough(Exception):
    """Ends a run before its last step."""


def scores(folder: Path) -> list[Point]:
    """The accuracies that a run has logged so far."""
    file = folder / "metrics.jsonl"
    lines = file.read_text().split("\n")[:-1] if file.exists() else []  # the last may be half written
    keys = "step", "validation_accuracy", "test_accuracy"
    return [{key: row[key] for key in keys} for row in map(json.loads, lines) if "test_accuracy" in row]


def train(folder: Path, settings: Settings) -> None:
    best = max((point["validation_accuracy"] for point in scores(folder)), default=0.0)

    def end_if_solved(row: dict[str, float]) -> None:
        nonlocal best
        if best > ENOUGH:  # as of the row before, whose step has been saved by now
            raise _Enough
        best = max(best, row.get("validation_accuracy", 0.0))

    if best <= ENOUGH:
        with contextlib.suppress(_Enough):
            pe.train("indirect_indexing", settings | {"run_dir": str(folder)}, on_metrics=end_if_solved)


def by_seed(points: list[Point], arm: str) -> list[list[Point]]:
    seeds = sorted({point["seed"] for point in points if point["arm"] == arm})
    return [[point for point in points if (point["arm"], point["seed"]) == (arm, seed)] for seed in seeds]


def table(points: list[Point]) -> str:
    """A line for each arm, in Markdown. Its last three cells have a figure for each seed."""
    lines = [
        "| Encoding | Seeds that solve it | Solved at step | Last step | Test accuracy there, % |",
        "|---|--:|--:|--:|--:|",
    ]
    for arm in dict.fromkeys(point["arm"] for point in points):
        curves = by_seed(points, arm)
        solved = [
            next((x["step"] for x in curve if x["validation_accuracy"] > SOLVED), None) for curve in curves
        ]
        cells = [
            arm,
            f"{sum(step is not None for step in solved)} of {len(curves)}",
            "; ".join("no" if step is None else f"{step:,}" for step in solved),
            "; ".join(f"{curve[-1]['step']:,}" for curve in curves),
            "; ".join(f"{100 * curve[-1]['test_accuracy']:.0f}" for curve in curves),
        ]
        lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines)


def plot(points: list[Point]) -> Figure:
    """A line for each run, in its arm's colour."""
    figure = Figure(figsize=(7, 3.6), layout="constrained")
    axes = figure.subplots()
    for number, arm in enumerate(dict.fromkeys(point["arm"] for point in points)):
        for seed, curve in enumerate(by_seed(points, arm)):
            steps, percents = [x["step"] for x in curve], [100 * x["test_accuracy"] for x in curve]
            axes.plot(steps, percents, ".-", color=f"C{number}", label=None if seed else arm)
    axes.set(xlabel="step", ylabel="test accuracy (%)", xlim=(0, None), ylim=(0, 100))
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    return figure


def save(points: list[Point], curves: Path, picture: Path) -> None:
    with curves.open("w", newline="") as file:
        writer = csv.DictWriter(file, list(points[0]), lineterminator="\n")
        writer.writeheader()
        writer.writerows(points)
    plot(points).savefig(picture, dpi=150)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("experiment", choices=EXPERIMENTS)
    parser.add_argument("settings", nargs="*", metavar="KEY=VALUE", help="for every run, as in a rehearsal")
    parser.add_argument("--runs", type=Path, default=ROOT / "runs/studies/indexing")
    parser.add_argument("--seeds", type=int, help="default: as many as fit in three core-hours")
    parser.add_argument("--report", action="store_true", help="train nothing, and store the curves so far")
    arguments = parser.parse_intermixed_args()
    name, experiment = arguments.experiment, EXPERIMENTS[arguments.experiment]
    overrides = dict(setting.split("=", 1) for setting in arguments.settings)

    cpu.keep_freed_memory()  # as `pe-jax train` does
    points = []
    for seed in range(arguments.seeds or experiment.seeds):
        for arm, settings in experiment.arms.items():
            folder = arguments.runs / name / arm.replace(" ", "_") / f"seed={seed}"
            if not arguments.report:
                train(folder, settings | {"seed": seed} | overrides)
            points += [{"arm": arm, "seed": seed} | point for point in scores(folder)]
    if not points:
        parser.error(f"no run in {arguments.runs / name} has been scored yet")

    if arguments.report:
        save(
            points, ROOT / f"studies/results/indexing_{name}.csv", ROOT / f"docs/results/indexing_{name}.png"
        )
    else:
        save(points, arguments.runs / name / "curves.csv", arguments.runs / name / "curves.png")
    print(table(points))


if __name__ == "__main__":
    main()
