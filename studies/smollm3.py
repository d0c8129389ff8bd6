"""Do the NoPE layers of a real hybrid read lag, and do they do the retrieving? For docs/results/nope.md.

    python studies/smollm3.py BOOKS [--model NAME] [--out FOLDER]

SmolLM3-3B has RoPE in three layers of four and no windows, so nothing forces its layers to specialise.
Its weights take 6 GB. Each evaluation's rows are kept in FOLDER, so run it again to resume.
The table goes to FOLDER/smollm3.csv.
"""

import argparse
import csv
import json
import statistics
from pathlib import Path
from typing import Any

import pe_jax as pe

ROOT = Path(__file__).parents[1]

ALIGNED = 3  # a head reads lag if its alignment is over this many times the size of a random one

Rows = list[dict[str, Any]]


def stored(file: Path, evaluation: str, model: str, **options: Any) -> Rows:
    """A public model has no folder for its results, so they are kept here."""
    if not file.exists():
        rows = pe.evaluate(evaluation, model, dtype="bfloat16", **options)
        file.with_suffix(".part").write_text(json.dumps(rows))
        file.with_suffix(".part").rename(file)
    return json.loads(file.read_text())


def readout_figures(rows: Rows, text: str) -> Rows:
    """For each model and kind of layer, how many heads are aligned with lag, and how many prefer the nearest key."""
    heads = [row for row in rows if row["lag"] == 1]
    figures = []
    for run, kind in dict.fromkeys((row["run"], row["kind"]) for row in heads):
        group = [row for row in heads if (row["run"], row["kind"]) == (run, kind)]
        measures = {
            "heads": len(group),
            "aligned heads": sum(row["alignment"] > ALIGNED * row["random"] for row in group),
            "heads that prefer near keys": sum(row["gap"] > 0 for row in group),
            "mean alignment over random": statistics.fmean(row["alignment"] / row["random"] for row in group),
        }
        about = {"run": run, "text": text, "kind": kind}
        figures += [about | {"measure": measure, "value": value} for measure, value in measures.items()]
    return figures


def mass_figures(rows: Rows) -> Rows:
    """For each kind of layer, the share of attention on each part of a passkey problem."""
    return [
        {"run": row["run"], "text": "passkeys", "kind": row["kind"]}
        | {"measure": f"attention on the {row['part']}", "value": row["mass"]}
        for row in rows
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("books")
    parser.add_argument("--model", default="hf:HuggingFaceTB/SmolLM3-3B")
    parser.add_argument("--out", type=Path, default=ROOT / "runs/studies/smollm3")
    parser.add_argument("--length", type=int, default=512)
    parser.add_argument("--sequences", type=int, default=8)
    arguments = parser.parse_args()
    out, model = arguments.out, arguments.model
    sample = {"data": arguments.books, "length": arguments.length, "sequences": arguments.sequences}

    out.mkdir(parents=True, exist_ok=True)
    figures = [
        *mass_figures(stored(out / "mass.json", "mass", model, **sample)),
        *readout_figures(
            stored(out / "shuffled.json", "readout", model, shuffled=True, **sample), "shuffled"
        ),
        *readout_figures(stored(out / "books.json", "readout", model, untrained=True, **sample), "books"),
    ]
    with (out / "smollm3.csv").open("w", newline="") as file:
        writer = csv.DictWriter(file, list(figures[0]), lineterminator="\n")
        writer.writeheader()
        writer.writerows(figures)
    print((out / "smollm3.csv").read_text())


if __name__ == "__main__":
    main()
