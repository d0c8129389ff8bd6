"""The one file of figures from cards, and the docs' tables that come from it."""

import hashlib
import json
import re
from pathlib import Path
from typing import Any

from benchmarks import tables
from benchmarks.card import targets
from benchmarks.card.runner import ROOT, Outcome

FILE, PAGE = ROOT / "benchmarks/card/figures.json", ROOT / "docs/reference/gpu.md"
SECTION = re.compile(r"(?<=<!-- make card -->\n).*?(?=\n<!-- end -->)", re.DOTALL)

_TITLES = {
    "kernels": "Kernels against the reference",
    "attention": "Attention, forward and backward",
    "training": "Training lm_124m",
    "decoding": "Decoding",
    "indexing": "Indirect Indexing",
    "conversion": "Converting a model",
}


class Book:
    """One card's part of the file. Each job's outcome says which code and which versions gave it."""

    def __init__(self, file: Path, machine: dict[str, Any]) -> None:
        sources = sorted([*ROOT.glob("pe_jax/**/*.py"), *ROOT.glob("benchmarks/**/*.py")])
        digest = hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()[:12]
        self.file, self._card, self._origin = (
            file,
            machine["card"],
            {"code": digest, "versions": machine["versions"]},
        )

    def has(self, stage: str, job: str) -> bool:
        outcome = _read(self.file)["cards"].get(self._card, {}).get(stage, {}).get(job, {})
        return outcome.items() >= {"status": "done", **self._origin}.items()

    def record(self, stage: str, job: str, outcome: Outcome) -> None:
        """A job that found nothing before the time ran out leaves its earlier figures in place."""
        figures = _read(self.file)
        jobs = figures["cards"].setdefault(self._card, {}).setdefault(stage, {})
        if job not in jobs or outcome["rows"] or outcome["status"] not in ("not reached", "paused"):
            jobs[job] = outcome | self._origin
        draft = self.file.with_suffix(".draft")
        draft.write_text(json.dumps(figures, indent=1) + "\n")
        draft.replace(self.file)


def render(file: Path) -> str:
    """For each card, a table of the targets and one for each stage, in Markdown."""
    parts = []
    for card, stages in _read(file)["cards"].items():
        parts.append(f"**Targets** on {card}:\n\n{tables.table(targets.rows(stages))}")
        for stage, jobs in stages.items():
            rows = [
                {"Job": job, **row} | ({} if outcome["status"] == "done" else {"Status": outcome["status"]})
                for job, outcome in jobs.items()
                for row in outcome["rows"] or [{}]
            ]
            versions = "; ".join(sorted({outcome["versions"] for outcome in jobs.values()}))
            parts.append(f"**{_TITLES[stage]}** on {card}, with {versions}:\n\n{tables.table(rows)}")
    return "\n\n".join(parts) or f"Not run: no card has been at hand.\n\n{tables.table(targets.rows({}))}"


def publish() -> None:
    PAGE.write_text(SECTION.sub(lambda _: render(FILE), PAGE.read_text()))


def _read(file: Path) -> dict[str, Any]:
    return json.loads(file.read_text()) if file.exists() else {"format": 1, "cards": {}}
