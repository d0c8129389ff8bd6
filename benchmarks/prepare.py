"""`pe-jax prepare` against its targets.

    python benchmarks/prepare.py overhead --books books/   # CPU time over the tokenizer's, and the serial share
    python benchmarks/prepare.py cores --books books/      # two cores against one
    python benchmarks/prepare.py memory                    # peak memory, from 200 MB to 2 GB
    python benchmarks/prepare.py ids --books books/        # MB of a .bin file that a core indexes in a second

The corpus is one file of JSON Lines. Its documents are 4,000 characters of the books, or else of the standard library's
source, with the words in a new order, so that they are not copies of each other. Figures are of the whole command,
with starting Python and with all of its workers.
"""

import argparse
import contextlib
import itertools
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import tables
import timing

from pe_jax.data import tokenizers
from pe_jax.data.readers import corpus

GPT2 = "hf:openai-community/gpt2"
_DOCUMENT = 4000  # characters
_COMMAND = """
import sys, time
from pe_jax.cli import main
status = main()
print(time.process_time(), file=sys.stderr)
sys.exit(status)
"""


class Usage(NamedTuple):
    seconds: float
    cpu_seconds: float
    serial_seconds: float  # the CPU time of the main process, which does all that the workers do not
    peak_mib: float  # of the largest process
    folder: Path


def documents(books: str | None, megabytes: float) -> Iterator[str]:
    text = "".join(piece for document in corpus.documents(corpus.files(books), "text") for piece in document)
    starts = range(0, len(text) - _DOCUMENT, _DOCUMENT)
    passages = [np.array(text[start : start + _DOCUMENT].split(" "), object) for start in starts]
    rng, count = np.random.default_rng(0), int(megabytes * 1e6 / _DOCUMENT)
    for words in itertools.islice(itertools.cycle(passages), count):
        yield " ".join(rng.permutation(words).tolist())


@contextlib.contextmanager
def written(books: str | None, megabytes: float) -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as folder:
        with (path := Path(folder, "corpus.jsonl")).open("w") as file:
            file.writelines(json.dumps({"text": text}) + "\n" for text in documents(books, megabytes))
        yield path


def prepare(path: Path, tokenizer: str, cores: int | None = None) -> Usage:
    """Prepares the corpus into a new cache beside it, on so many cores."""
    cache = tempfile.mkdtemp(dir=path.parent)
    settings = f"data.path={path}", f"data.tokenizer={tokenizer}", f"data.cache_dir={cache}"
    pinned = ["taskset", "-c", ",".join(map(str, sorted(os.sched_getaffinity(0))[:cores]))]
    # GNU time gives the peak of the command alone. That of `wait4` starts from this process's own.
    timed = ["/usr/bin/time", "-f", "%e %U %S %M", *pinned]
    command = [*timed, sys.executable, "-c", _COMMAND, "prepare", "--json", *settings]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr)
    serial, seconds, user, system, kibibytes = map(float, done.stderr.split()[-5:])
    return Usage(seconds, user + system, serial, kibibytes / 1024, Path(json.loads(done.stdout)[0]["path"]))


def batch_call_seconds(path: Path, name: str) -> float:
    """The CPU time of the library's own quickest call, on one thread. Reading the text does not count."""
    import tokenizers as library

    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    tokenizer = library.Tokenizer.from_str(tokenizers.supplied(name).content.decode())
    seconds = 0.0
    with path.open() as file:
        while texts := [json.loads(line)["text"] for line in itertools.islice(file, 128)]:
            start = time.process_time()
            tokenizer.encode_batch_fast(texts, add_special_tokens=False)
            seconds += time.process_time() - start
    return seconds


def overhead(books: str | None, megabytes: list[float], tokenizer: str) -> Iterator[tables.Row]:
    for size in megabytes:
        with written(books, size) as path:
            usage, alone = prepare(path, tokenizer), batch_call_seconds(path, tokenizer)
        yield {
            "MB": size,
            "CPU s": round(usage.cpu_seconds, 1),
            "Batch call, CPU s": round(alone, 1),
            "Ratio": round(usage.cpu_seconds / alone, 2),
            "Serial s": round(usage.serial_seconds, 1),
            "Serial share": f"{usage.serial_seconds / usage.cpu_seconds:.1%}",
        }


def cores(books: str | None, megabytes: list[float], tokenizer: str) -> Iterator[tables.Row]:
    for size in megabytes:
        with written(books, size) as path:
            one, two = (prepare(path, tokenizer, count).seconds for count in (1, 2))
        yield {"MB": size, "One core, s": one, "Two cores, s": two, "Ratio": round(one / two, 2)}


def memory(books: str | None, megabytes: list[float], tokenizer: str) -> Iterator[tables.Row]:
    for size in megabytes:
        with written(books, size) as path:
            usage = prepare(path, tokenizer)
        yield {
            "MB": size,
            "CPU s": round(usage.cpu_seconds, 1),
            "Serial s": round(usage.serial_seconds, 1),
            "Peak MiB": round(usage.peak_mib),
        }


def ids(books: str | None, megabytes: list[float], tokenizer: str) -> Iterator[tables.Row]:
    """The words are reordered as ids, which is quicker than tokenising so much text."""
    made, rng = tokenizers.supplied(tokenizer), np.random.default_rng(0)
    encoded = [tokens.astype("<u2") for tokens in made.encode_batch(list(documents(books, 4)))]
    opens_word = np.array([made.decode([token]).startswith(" ") for token in range(made.vocab_size)])

    def reordered(tokens: np.ndarray) -> np.ndarray:
        words = np.cumsum(opens_word[tokens])
        return tokens[np.argsort(rng.permutation(words[-1] + 1)[words], kind="stable")]

    for size in megabytes:
        with tempfile.TemporaryDirectory() as folder:
            with (path := Path(folder, "ids.bin")).open("wb") as file:
                for tokens in itertools.cycle(encoded):
                    file.write(made.opened(reordered(tokens)).tobytes())
                    if file.tell() >= size * 1e6:
                        break
            seconds = prepare(path, tokenizer).cpu_seconds
        yield {"MB": size, "CPU s": round(seconds, 1), "MB a second a core": round(size / seconds, 1)}


# Each with its sizes in MB, and its tokenizer.
TARGETS = {
    "overhead": (overhead, [200], GPT2),
    "cores": (cores, [200], GPT2),
    "memory": (memory, [200, 2000], "bytes"),
    "ids": (ids, [400], GPT2),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("target", choices=TARGETS)
    parser.add_argument("--books", help="any corpus of text")
    parser.add_argument("--megabytes", nargs="+", type=float)
    parser.add_argument("--tokenizer", help="as for data.tokenizer")
    arguments = parser.parse_args()
    measure, megabytes, tokenizer = TARGETS[arguments.target]
    tokenizer = arguments.tokenizer or tokenizer
    rows = list(measure(arguments.books, arguments.megabytes or megabytes, tokenizer))
    print(f"{timing.cpu()}; {tokenizer}\n\n{tables.table(rows)}")


if __name__ == "__main__":
    main()
