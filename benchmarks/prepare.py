"""The time and peak memory of `pe-jax prepare`, as the corpus grows.

    python benchmarks/prepare.py --megabytes 100 1000

The corpus is the standard library's source, repeated, as JSON Lines. Learning the tokenizer is a fixed cost,
so it is timed apart, and the sized runs are given the result.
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


def prepare(label: str, *settings: str) -> str:
    """Prints a row of the table, and returns the prepared set's folder."""
    start = time.perf_counter()
    command = [sys.executable, "-m", "pe_jax", "prepare", "--json", *settings]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
        splits = json.load(process.stdout)
        _, _, usage = os.wait4(process.pid, 0)
    seconds, tokens = time.perf_counter() - start, sum(split["tokens"] for split in splits)
    print(f"| {label} | {tokens:,} | {seconds:.0f} | {usage.ru_maxrss / 1024:.0f} |", flush=True)
    return splits[0]["path"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", nargs="+", type=int, default=[100, 1000])
    print(f"{timing.cpu()}\n\n| Corpus | Tokens | Seconds | Peak MiB |\n|---|--:|--:|--:|")
    with tempfile.TemporaryDirectory() as folder:
        path, tokenizer = Path(folder, "corpus.jsonl"), None
        settings = f"data.path={path}", f"data.cache_dir={folder}"
        for megabytes in parser.parse_args().megabytes:
            write_corpus(path, megabytes)
            tokenizer = tokenizer or prepare(f"{megabytes} MB, learning the tokenizer", *settings)
            prepare(f"{megabytes} MB", *settings, f"data.tokenizer={tokenizer}")


if __name__ == "__main__":
    main()
