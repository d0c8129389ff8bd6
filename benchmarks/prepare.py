"""The time and peak memory of `pe-jax prepare`, as the corpus grows.

    python benchmarks/prepare.py --megabytes 50 200

The corpus is the standard library's source, repeated, as JSON Lines, and then its training tokens as a `.bin` file.
Times include starting Python, and CPU seconds are summed over the cores.
"""

import argparse
import itertools
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import timing

from pe_jax.data.readers import corpus


def write_corpus(path: Path, megabytes: int) -> None:
    documents = corpus.documents(corpus.files(None), "text")
    lines = [json.dumps({"text": "".join(document)}).encode() + b"\n" for document in documents]
    with path.open("wb") as file:
        for line in itertools.takewhile(lambda _: file.tell() < megabytes * 10**6, itertools.cycle(lines)):
            file.write(line)


def measure(label: str, *settings: str) -> Path:
    """Prints a row, and returns the prepared set."""
    command = [sys.executable, "-m", "pe_jax", "prepare", "--json", *settings]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
        splits = json.load(process.stdout)
        _, _, usage = os.wait4(process.pid, 0)
    seconds, tokens = usage.ru_utime + usage.ru_stime, sum(split["tokens"] for split in splits)
    print(f"| {label} | {tokens:,} | {seconds:.0f} | {usage.ru_maxrss / 1024:.0f} |", flush=True)
    return Path(splits[0]["path"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", nargs="+", type=int, default=[50, 200])
    parser.add_argument("--tokenizer", default="sentencepiece", help="as for data.tokenizer")
    arguments = parser.parse_args()
    print(
        f"{timing.cpu()}; {arguments.tokenizer}\n\n| Corpus | Tokens | CPU seconds | Peak MiB |\n|---|--:|--:|--:|"
    )
    for megabytes in arguments.megabytes:
        with tempfile.TemporaryDirectory() as folder:
            write_corpus(path := Path(folder, "corpus.jsonl"), megabytes)
            settings = (
                f"data.path={path}",
                f"data.cache_dir={folder}",
                f"data.tokenizer={arguments.tokenizer}",
            )
            prepared = measure(f"{megabytes} MB of text", *settings)
            ids = f"data.path={prepared / 'train.tokens.bin'}", f"data.tokenizer={prepared}"
            measure("Its training split, as ids", *ids, f"data.cache_dir={folder}")


if __name__ == "__main__":
    main()
