"""Puts an encoding in the league table of docs/results/league.md. The other rows are stored. Run it again to resume.

    python studies/league.py ENCODING [DATA] [--run-dir FOLDER]

ENCODING is any value of model.encoding, such as my_pe.py:Damped. DATA, or else $PE_JAX_DATA, holds books/.
"""

import argparse
import csv
import logging
import os
from pathlib import Path

import pe_jax as pe
from pe_jax.cli.common import print_grid
from pe_jax.config import loading
from pe_jax.errors import RunError, require
from pe_jax.models import cpu
from pe_jax.reports.tables import Estimate, flags
from pe_jax.rows import Row, Rows

RESULTS = Path(__file__).parent / "results"
RIVAL = "fox, qk_norm=True"  # an entrant gets this row's problems, since some rows have fewer
LONGEST = "8192"
TIMES = {"128": "1x", LONGEST: "64x"}
# By metric and task: a heading, a factor and a format.
SHOWN = {
    ("loss", ""): ("Loss", 1, ".2f"),
    ("exact match", "passkey"): ("Passkey", 100, ".0f"),
    ("exact match", "multikey"): ("Multi-key", 100, ".0f"),
    ("exact match", "variable"): ("Variable", 100, ".0f"),
}


def stored_rows() -> Rows:
    """The league's own rows, and those that later experiments added."""
    texts = ((RESULTS / f"{name}.csv").read_text() for name in ("league", "local_mixing"))
    return [
        row for text in texts for row in csv.DictReader(text.splitlines()) if row["evaluation"] != "readout"
    ]


def options(line: Row) -> dict[str, str]:
    """Those that a line of a report was measured with."""
    return dict(flags(line["settings"].removeprefix("'")))  # a CSV has that before a leading dash


def enter(encoding: str, data: str, run_dir: str, stored: Rows) -> Rows:
    """Trains the encoding's seeds, and scores them with the options of the stored rows."""
    settings = {"data.path": f"{data}/books", "sweep.model.encoding": [encoding], "run_dir": run_dir}
    books = loading.experiment("league", settings, resuming=True).runs[0].make_task().dataset
    require(
        books.hash == (RESULTS / "league.sha256").read_text().strip(),
        f"{data}/books is not the text that the stored rows were trained on. "
        "To train them all on it, first run the experiments `league` and `local_mixing` of studies/nope.sh",
    )
    runs = pe.sweep("league", settings)
    asked = {(row["evaluation"], row["settings"]): options(row) for row in stored}
    for (evaluation, _), own in asked.items():
        pe.evaluate(evaluation, runs, **own)
    lines = comparable(pe.report(runs, f"{run_dir}/report"), stored)
    return [line | {"group": f"{encoding} (new)"} for line in lines]


def comparable(lines: Rows, stored: Rows) -> Rows:
    """Of one encoding's report, the lines that have the options of stored rows, and no --scaling."""
    unscaled = min((line["group"] for line in lines), key=len)  # a scaling adds to the name

    def is_like(line: Row, row: Row) -> bool:
        """A report leaves out an option that is at its default."""
        return line["evaluation"] == row["evaluation"] and options(line).items() <= options(row).items()

    own = (line for line in lines if line["group"] == unscaled and options(line))
    return [line for line in own if any(is_like(line, row) for row in stored)]


def table(rows: Rows) -> list[list[str]]:
    """A header, and a line for each encoding. The best at the longest length is first: by retrieval, then by loss."""
    found = {(x["group"], x["metric"], x.get("task") or "", str(x["length"])): x for x in rows}

    def rank(group: str) -> tuple[float, float]:
        loss, *matches = (float(found[group, *measure, LONGEST]["mean"]) for measure in SHOWN)
        return -sum(matches), loss

    def cell(group: str, measure: tuple[str, str], length: str) -> str:
        row, (_, scale, spec) = found[group, *measure, length], SHOWN[measure]
        return Estimate(scale * float(row["mean"]), scale * float(row["spread"]), row["seeds"]).written(spec)

    columns = [(measure, length) for measure in SHOWN for length in TIMES]
    groups = sorted(dict.fromkeys(group for group, *_ in found), key=rank)
    header = ["Encoding", *(f"{SHOWN[measure][0]} at {TIMES[length]}" for measure, length in columns)]
    return [header, *([group, *(cell(group, *column) for column in columns)] for group in groups)]


def main(encoding: str, data: str, run_dir: str) -> None:
    stored = stored_rows()
    rival = [row for row in stored if row["group"] == RIVAL]
    header, *lines = table(stored + enter(encoding, data, run_dir, rival))
    print_grid(header, lines, [0], "The league table. Retrieval is exact match, in %")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("encoding")
    parser.add_argument("data", nargs="?", default=os.environ.get("PE_JAX_DATA", "."))
    parser.add_argument("--run-dir", default="runs/league")
    cpu.keep_freed_memory()  # as `train.py` does
    logging.basicConfig(format="%(message)s")
    logging.getLogger("pe_jax").setLevel(logging.INFO)
    try:
        main(**vars(parser.parse_args()))
    except (pe.UserError, RunError) as error:
        parser.exit(1, f"{error}\n")
