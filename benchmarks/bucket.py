"""How fast one host gets `lm_124m`'s batches from a set in a bucket.

    PYTHONPATH=. python benchmarks/bucket.py

The bucket is the tests' object store, on loopback, with a delay added to each request. It shares the cores with the
process that is timed. The set is bytes, which are stored in 16 bits as GPT-2's tokens are. A time runs from asking for
the first batch to having the last as JAX arrays. The batches must be those that the same set gives from a disk.
"""

import argparse
import hashlib
import json
import os
import subprocess
import sys
import time
from collections.abc import Callable

import jax
import numpy as np
import prepare
import pytest
import tables
import timing

from pe_jax import storage
from pe_jax.config import loading
from pe_jax.models import sharding
from pe_jax.training import batches
from tests import bucket


def measure(settings: list[str], steps: int) -> dict:
    (config,) = loading.load(["lm_124m", "data.tokenizer=bytes", "data.vocab_size=257", *settings]).runs
    task, shape = config.make_task(), (config.train.batch_size, config.train.length)
    sharded = sharding.of_batch(shape, sharding.make_mesh(sharding.MeshConfig()))
    shapes = {
        key: jax.ShapeDtypeStruct(shape, x.dtype, sharding=sharded)
        for key, x in task.example_shapes().items()
    }
    tokens, digest, times = len(task.dataset.splits["train"].tokens), hashlib.sha256(), [time.perf_counter()]
    with batches.stream(task, 0, shapes, range(steps)) as stream:
        for batch in stream:
            digest.update(np.asarray(batch["tokens"]))
            times.append(time.perf_counter())
    speed = steps * shape[0] * shape[1] / (times[-1] - times[0])
    return {"tokens": tokens, "first": times[1] - times[0], "speed": speed, "digest": digest.hexdigest()}


def in_a_process(settings: list[str], steps: int, **environment: str) -> dict:
    command = [sys.executable, __file__, f"--steps={steps}", "--measure", *settings]
    return json.loads(subprocess.check_output(command, env=os.environ | environment))


def with_ranges(app: Callable) -> Callable:
    """moto copies a whole object to serve a range of it, which no real store does. This reads each part only once."""
    parts: dict[str, bytes] = {}

    def serve(environ: dict, respond: Callable) -> list[bytes]:
        path = environ["PATH_INFO"]
        if "HTTP_RANGE" not in environ or "/train.tokens." not in path:
            return app(environ, respond)
        if path not in parts:
            whole = {key: value for key, value in environ.items() if key != "HTTP_RANGE"}
            parts[path] = b"".join(app(whole, lambda *_: None))
        first, last = map(int, environ["HTTP_RANGE"].removeprefix("bytes=").split("-"))
        content = parts[path][first : last + 1]
        respond("206 Partial Content", [("Content-Length", str(len(content)))])
        return [content]

    return serve


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--megabytes", type=float, default=40, help="of text")
    parser.add_argument("--cache-shares", nargs="+", type=float, default=[0.1], help="of the training tokens")
    parser.add_argument("--delay", type=float, default=0.05, help="seconds")
    parser.add_argument("--steps", type=int, default=500)
    parser.add_argument("--measure", nargs="+", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.measure:
        print(json.dumps(measure(arguments.measure, arguments.steps)))
        return
    rows = []
    with (
        pytest.MonkeyPatch.context() as patch,
        bucket.served(patch) as store,
        prepare.written(None, arguments.megabytes) as path,
    ):
        patch.setenv("PE_JAX_CACHE", str(path.parent / "cache"))
        storage.path("s3://benchmark").mkdir()
        on_disk = in_a_process([f"data.path={path}"], arguments.steps)
        settings = [f"data.path={path}", "data.cache_dir=s3://benchmark/prepared"]
        in_a_process(settings, 1)
        store.app, store.delay = with_ranges(store.app), arguments.delay
        for share in arguments.cache_shares:
            size = 2 * on_disk["tokens"]
            result = in_a_process(settings, arguments.steps, PE_JAX_CACHE_GB=str(share * size / 1e9))
            if result["digest"] != on_disk["digest"]:
                sys.exit("the batches differ from those on a disk")
            sizes = {"Set, MB": round(size / 1e6), "Cache, MB": round(share * size / 1e6, 1)}
            rows.append(
                sizes
                | {"First batch, s": round(result["first"], 2), "M tokens/s": round(result["speed"] / 1e6, 1)}
            )
    print(f"{timing.cpu()}; {1000 * arguments.delay:.0f} ms a request\n\n{tables.table(rows)}")


if __name__ == "__main__":
    main()
