"""A set in a bucket gives the batches that it gives on a disk, and is never held whole."""

import jax
import numpy as np
import pytest

from pe_jax import storage
from pe_jax.data.prepared import assembly, parts
from pe_jax.errors import UserError
from pe_jax.models import sharding
from pe_jax.training import batches
from tests import bucket, toys
from tests.data.test_held_out import filler, write

pytestmark = pytest.mark.system


@pytest.fixture(scope="module")
def store():
    pytest.importorskip("moto"), pytest.importorskip("s3fs")
    with pytest.MonkeyPatch.context() as patch, bucket.served(patch) as store:
        patch.setattr(assembly, "_PART", 200_000)
        storage.path("s3://fetched").mkdir()
        yield store


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    write(path := tmp_path_factory.mktemp("corpus") / "a.jsonl", filler(0.5))
    return path


def task(corpus, cache, *settings):
    return toys.task(
        f"data.path={corpus}",
        "data.tokenizer=bytes",
        f"data.cache_dir={cache}",
        "train.length=256",
        *settings,
    )


def made(task, steps):
    sharded = sharding.of_batch((8, 256), sharding.make_mesh(sharding.MeshConfig()))
    shapes = {
        name: jax.ShapeDtypeStruct((8, 256), x.dtype, sharding=sharded)
        for name, x in task.example_shapes().items()
    }
    with batches.stream(task, 3, shapes, steps) as stream:
        return [jax.tree.map(np.asarray, batch) for batch in stream]


@pytest.mark.parametrize("settings", ["task=language", "task=masked model.causal=false", "task=retrieval"])
def test_the_same_batches_come_through_a_small_cache(settings, store, corpus, tmp_path, monkeypatch):
    monkeypatch.setenv("PE_JAX_CACHE_GB", "0.00009")  # a tenth of the set
    monkeypatch.setattr(batches, "_MOST_STEPS", 2)
    remote = task(corpus, "s3://fetched/cache", *settings.split())
    assert remote.dataset.manifest["parts"]
    assert not [path for path in storage.cache().glob("copies/*/train.*") if "offsets" not in path.name]

    sizes, fetch = [], parts.Files.fetch

    def noted(files, starts, stops, put):
        sizes.append(2 * int((stops - starts).sum()))
        fetch(files, starts, stops, put)

    expected = made(task(corpus, tmp_path, *settings.split()), range(5, 45))
    size = remote.size("train")  # for which task=retrieval tries a problem
    monkeypatch.setattr(remote, "size", lambda split: size)
    monkeypatch.setattr(parts.Files, "fetch", noted)
    monkeypatch.setattr(parts.Files, "gather", None)  # which a read that was not foreseen would need
    np.testing.assert_equal(made(remote, range(5, 45)), expected)
    assert 25_000 < max(sizes) <= 45_000


def test_a_part_that_is_damaged_or_cannot_be_read_stops_the_batches(store, corpus, monkeypatch):
    folder = task(corpus, "s3://fetched/damaged").dataset.folder
    (folder / "train.tokens.00001.part").write_bytes(bytes(400_000))
    remote = task(corpus, "s3://fetched/damaged")
    assert remote.size("train")  # opening reads no part
    with pytest.raises(UserError, match=r"train\.tokens\.00001\.part is damaged"):
        made(remote, range(9))
    monkeypatch.setattr(store, "fails", lambda method, path: path.endswith(".part"))
    with pytest.raises(OSError, match=r"cannot read s3://fetched/damaged/.*\.part"):
        made(remote, range(9))
