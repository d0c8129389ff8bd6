"""Order from local mixing: enters delta rules, Canon, lag profiles and HoPE in the league. Run it again to resume.

    python studies/local_mixing.py STAGE [DATA] [--run-dir FOLDER] [--toy]

STAGE is rows, readout, league, search or all, which docs/reference/mixers.md describes. DATA, or else $PE_JAX_DATA,
holds books/. Each stage writes its tables to FOLDER/reports/local_mixing/STAGE. With --toy, one tiny model of each
group trains for a few steps, which checks the script and measures nothing.
"""

import argparse
import dataclasses
import functools
import logging
import os
import statistics
from typing import Any

import pe_jax as pe
from pe_jax.errors import RunError
from pe_jax.models import cpu
from pe_jax.rows import Row, Rows

ROWS = ["3*delta, nope", "3*kda, nope", "canon", "lag_profile", "hope"]

# The PoPE hybrid has the best loss and finds keys, and FoX tracks variables. Most of these join one to a new mixer.
RECIPES = {
    "delta_fox": "3*delta, fox",
    "delta_fox_twice": "delta, fox",
    "delta_nope_twice": "delta, nope",
    "fox_canon": "fox+canon",
    "pope_fox_canon": "2*pope+window(32)+canon, 2*fox+canon",
    "pope_nope_canon": "3*pope+window(32)+canon, canon",
    "lag_profile_fox": "lag_profile+fox",
    "lag_profile_canon": "lag_profile+canon",
}

SEEDS = [0, 1, 2]
TASKS = ["passkey", "multikey", "variable"]
VALIDATION, TEST = 0, 1  # the seeds of the problems
GOAL = 0.9  # of each task, at 64x

TOY = {"model.width": 16, "model.heads": 2, "model.mlp_width": 16, "train.steps": 2, "train.warmup_steps": 1}


@dataclasses.dataclass
class Study:
    data: str
    run_dir: str
    toy: bool

    def rows(self) -> Rows:
        return self._scored("rows", self._new_runs)

    def readout(self) -> Rows:
        pe.evaluate("readout", self._new_runs, untrained=True, sequences=2 if self.toy else 16)
        return self._report("readout", self._new_runs)

    def league(self) -> Rows:
        """The runs are those of `studies/nope.sh league`, so either script reuses what the other has trained."""
        runs = self._train("league", "league", {"sweep.model.encoding": ["rope"]} if self.toy else {})
        rope = [run for run in runs if isinstance(run.encodings[-1], pe.RoPE)]
        runs += self._train("pope_hybrid", "pope_hybrid", {"sweep.seed": SEEDS})
        self._score(rope, scaling="yarn")
        return self._scored("league", runs)

    def search(self) -> Rows:
        """The winner is chosen by its worst task at 64x, then by its mean, and then by its loss."""
        names = list(RECIPES)[-1 if self.toy else None :]
        merits = {name: self._merit(name, self._recipe(name, SEEDS[:1])) for name in names}
        winner = max(merits, key=lambda name: merits[name])
        lines = self._scored("search", self._recipe(winner, SEEDS))
        print(f"The recipe is model.encoding={RECIPES[winner]!r}.")
        print("\n".join(shortfalls(lines, self.rows() + self.league())) or "It meets every goal.")
        return lines

    @functools.cached_property
    def _new_runs(self) -> list[Any]:
        return self._train(
            "league", "local_mixing", {"sweep.model.encoding": ROWS[: 1 if self.toy else None]}
        )

    @property
    def _longest(self) -> int:
        return 256 if self.toy else 8192

    def _recipe(self, name: str, seeds: list[int]) -> list[Any]:
        """Each seed has its own folder, so that the winner's first is not trained again."""
        runs = []
        for seed in seeds[: 1 if self.toy else None]:
            settings = {"sweep.model.encoding": [RECIPES[name]], "sweep.seed": [seed]}
            runs += self._train("league", f"local_mixing_recipes/{name}-{seed}", settings)
        return runs

    def _train(self, preset: str, folder: str, settings: dict[str, Any]) -> list[Any]:
        settings = settings | {"data.path": f"{self.data}/books", "run_dir": f"{self.run_dir}/{folder}"}
        if self.toy:
            settings |= TOY | {"sweep.seed": SEEDS[:1], "eval.tokens": 128}
        return pe.sweep(preset, settings)

    def _retrieval(self, runs: list[Any], lengths: list[int], trials: int, **options: Any) -> Rows:
        trials = 1 if self.toy else trials
        return pe.evaluate(
            "retrieval", runs, tasks=TASKS, depths=[0.1, 0.6], lengths=lengths, trials=trials, **options
        )

    def _merit(self, name: str, runs: list[Any]) -> tuple[float, float, float]:
        cells = self._retrieval(runs, [self._longest], 10, seed=VALIDATION)
        matches = [
            statistics.mean(cell["exact_match"] for cell in cells if cell["task"] == task) for task in TASKS
        ]
        loss = pe.evaluate("length", runs, lengths=[128], tokens=128 if self.toy else "8k")[0]["loss"]
        print(f"{name}: a loss of {loss:.2f}, and on validation problems", *(f"{x:.0%}" for x in matches))
        return min(matches), statistics.mean(matches), -loss

    def _score(self, runs: list[Any], **options: Any) -> None:
        """As the league does, but with 20 problems a cell at the longest length."""
        if self.toy:
            pe.evaluate("length", runs, lengths=[128], tokens=128, **options)
        else:
            pe.evaluate("length", runs, lengths="128,512,2k,8k", tokens="16k", span="2k", **options)
            self._retrieval(runs, [128, 512, 2048], 15, seed=TEST, **options)
        self._retrieval(runs, [self._longest], 20, seed=TEST, **options)

    def _scored(self, stage: str, runs: list[Any]) -> Rows:
        self._score(runs)
        return [line for line in self._report(stage, runs) if self._is_a_column(line)]

    def _is_a_column(self, line: Row) -> bool:
        """The report also has what training and the search measured, and perhaps the league's 5 problems."""
        settings = line["settings"] or ""
        if line["evaluation"] == "length":
            return line["metric"] == "loss" and (self.toy or "--span" in settings)
        is_test = f"--seed {TEST}" in settings and "--trials 5" not in settings
        return line["evaluation"] == "retrieval" and line["metric"] == "exact match" and is_test

    def _report(self, stage: str, runs: list[Any]) -> Rows:
        return pe.report(runs, f"{self.run_dir}/reports/local_mixing/{stage}")


def shortfalls(recipe: Rows, others: Rows) -> list[str]:
    """Each column in which the recipe is behind the best other row by more than that row's spread, or misses `GOAL`."""

    def column(line: Row) -> str:
        return f"{line.get('task') or 'loss'} at {line['length']}"

    longest = max(line["length"] for line in recipe)
    messages = []
    for line in recipe:
        is_loss = line["metric"] == "loss"
        rivals = [other for other in others if column(other) == column(line)]
        best = (min if is_loss else max)(rivals, key=lambda other: other["mean"])
        deficit = line["mean"] - best["mean"] if is_loss else best["mean"] - line["mean"]
        if deficit > (best["spread"] or 0):
            messages.append(
                f"{column(line)}: {line['mean']:.2f}, behind {best['mean']:.2f} of {best['group']}"
            )
        if not is_loss and line["length"] == longest and line["mean"] < GOAL:
            messages.append(f"{column(line)}: {line['mean']:.2f}, under the goal of {GOAL}")
    return messages


STAGES = {"rows": Study.rows, "readout": Study.readout, "league": Study.league, "search": Study.search}


def main(stage: str, data: str, run_dir: str | None, toy: bool) -> None:
    study = Study(data, run_dir or ("runs/toy_studies" if toy else "runs/studies"), toy)
    for name in STAGES if stage == "all" else [stage]:
        STAGES[name](study)
        print(f"The tables of {name} are in {study.run_dir}/reports/local_mixing/{name}.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("stage", choices=[*STAGES, "all"])
    parser.add_argument("data", nargs="?", default=os.environ.get("PE_JAX_DATA", "."))
    parser.add_argument("--run-dir")
    parser.add_argument("--toy", action="store_true")
    cpu.keep_freed_memory()  # as `train.py` does
    logging.basicConfig(format="%(message)s")
    logging.getLogger("pe_jax").setLevel(logging.INFO)
    try:
        main(**vars(parser.parse_args()))
    except (pe.UserError, RunError) as error:
        parser.exit(1, f"{error}\n")
