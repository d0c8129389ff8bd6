"""The time and peak memory of `pe-jax prepare`, as the corpus grows.

    python benchmarks/prepare.py --megabytes 100 1000

The corpus is the standard library's source, repeated, as JSON Lines. Times include starting Python.
"""

import argparse
import itertools
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import timing

from pe_jax.data import corpus


def write_corpus(path: Path, megabytes: int) -> None:
    documents = corpus.documents(corpus.files(None), "text")
    lines = [json.dumps({"text": "".join(document)}).encode() + b"\n" for document in documents]
    with path.open("wb") as file:
        for line in itertools.takewhile(lambda _: file.tell() < megabytes * 10**6, itertools.cycle(lines)):
            file.write(line)


def measure(label: str, *settings: str) -> None:
    start = time.perf_counter()
    command = [sys.executable, "-m", "pe_jax", "prepare", "--json", *settings]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
        splits = json.load(process.stdout)
        _, _, usage = os.wait4(process.pid, 0)
    seconds, tokens = time.perf_counter() - start, sum(split["tokens"] for split in splits)
    print(f"| {label} | {tokens:,} | {seconds:.0f} | {usage.ru_maxrss / 1024:.0f} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", nargs="+", type=int, default=[100, 1000])
    parser.add_argument("--tokenizer", default="sentencepiece", help="as for data.tokenizer")
    arguments = parser.parse_args()
    print(
        f"{timing.cpu()}; {arguments.tokenizer}\n\n| Corpus | Tokens | Seconds | Peak MiB |\n|---|--:|--:|--:|"
    )
    for megabytes in arguments.megabytes:
        with tempfile.TemporaryDirectory() as folder:
            write_corpus(path := Path(folder, "corpus.jsonl"), megabytes)
            settings = (
                f"data.path={path}",
                f"data.cache_dir={folder}",
                f"data.tokenizer={arguments.tokenizer}",
            )
            measure(f"{megabytes} MB", *settings)


if __name__ == "__main__":
    main()
