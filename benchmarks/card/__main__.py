"""Runs every check and benchmark that needs a GPU, and writes the figures into docs/reference/gpu.md.

With no stage named, the first 8 minutes go to this card's kernels and to the speed of lm_124m. Each stage stops within
8 minutes. Run it again to go on: a job that is recorded for this card and this code is not repeated. Nothing is
fetched from the network.
"""

import argparse
import signal
import sys
from pathlib import Path

from benchmarks.card import corpus, figures, runner, stages


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.card", description=__doc__)
    parser.add_argument(
        "stages", nargs="*", metavar="STAGE", help=f"of {', '.join(stages.STAGES)}; by default all"
    )
    parser.add_argument(
        "--books",
        type=Path,
        help="a folder of books as text, for `conversion` and `training`, which else makes some up",
    )
    parser.add_argument(
        "--model", type=Path, help="a folder with a model such as SmolLM2-135M, for `conversion`"
    )
    parser.add_argument(
        "--only", default="", metavar="TEXT", help="run only the jobs with this in their names"
    )
    parser.add_argument(
        "--work", type=Path, default=Path("runs/card"), help="the folder for runs, logs and caches"
    )
    parser.add_argument("--toy", action="store_true", help="rehearse on a CPU; the figures stay in --work")
    arguments = parser.parse_args(argv)
    if unknown := set(arguments.stages) - set(stages.STAGES):
        parser.error(f"there is no stage {unknown.pop()!r}")
    if arguments.books and not arguments.books.exists():
        parser.error(f"there is no folder of books at {arguments.books}")
    if arguments.model and not arguments.books and "conversion" in (arguments.stages or stages.STAGES):
        parser.error("converting a model needs real books: make card BOOKS=FOLDER, or --books FOLDER")

    work = (arguments.work / "toy" if arguments.toy else arguments.work).resolve()
    probe = runner.probe(work)
    if probe["status"] != "done":
        parser.exit(1, f"{probe['status']}\n")
    (machine,) = probe["rows"]
    if (machine["platform"] == "gpu") == arguments.toy:
        parser.error(f"--toy is for a CPU, and the rest needs a GPU; jax finds: {machine['card']}")

    books = arguments.books or work / "made-up books"
    if not arguments.books and "training" in (arguments.stages or stages.STAGES):
        corpus.write(books)
    model = arguments.model and arguments.model.resolve()
    setting = stages.Setting(machine, work, books.resolve(), arguments.toy, model)
    book = figures.Book(work / "figures.json" if arguments.toy else figures.FILE, machine)
    has_failed = False
    for name, stage in stages.schedule(arguments.stages, setting):
        jobs = [job for job in stage.jobs if arguments.only in job.name and not book.has(name, job.name)]
        if not jobs:
            continue
        for job, outcome in runner.run_stage(stage._replace(jobs=jobs), setting):
            book.record(name, job.name, outcome)
            if not arguments.toy:
                figures.publish()
            has_failed |= outcome["status"].startswith("failed")
            print(f"{name}: {job.name}: {outcome['status']}", flush=True)
    print(f"\n{figures.render(book.file)}")
    return int(has_failed)


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # Ctrl-C waits for no job: each one's guard stops it
    sys.exit(main())
