"""A run's whole life in an object store."""

import contextlib
import json
import os
import random
import time
import uuid

import fsspec
import numpy as np
import pytest

import pe_jax as pe
from pe_jax import storage
from pe_jax.cli import main
from pe_jax.errors import RunError, UserError
from pe_jax.runs import checkpoints, heartbeat, lock, metrics
from tests import bucket, processes
from tests.runs.test_checkpoints import newest, save

pytestmark = pytest.mark.system


@pytest.fixture(scope="session")
def store():
    with pytest.MonkeyPatch.context() as patch, bucket.served(patch) as found:
        yield found


@pytest.fixture
def other(store):
    """Another machine's client."""
    return fsspec.filesystem("s3", use_listings_cache=False, skip_instance_cache=True)


@pytest.fixture
def root(other, tmp_path, monkeypatch):
    """An empty bucket. Nothing that is meant for it may land in the working directory."""
    other.mkdir(name := uuid.uuid4().hex)
    (here := tmp_path / "here").mkdir()
    monkeypatch.chdir(here)
    yield storage.path(f"s3://{name}")
    assert not list(here.iterdir())
    assert not (processes.ROOT / "s3:").exists()


def mark_folders(other, root, *more):
    """Gives every folder an object of its own, as a cloud console or a FUSE mount does."""
    keys = [key.removeprefix(f"{root.name}/") for key in other.find(root.name) if not key.endswith("/")]
    for folder in {key[: n + 1] for key in [*keys, *more] for n, x in enumerate(key) if x == "/"}:
        other.call_s3("put_object", Bucket=root.name, Key=folder)


def damage(other, folder):
    other.pipe({key: b"damaged" for key in other.find(folder) if "/d/" in key})


def losses(folder):
    return [(row["step"], row["loss"]) for row in metrics.read(folder / "metrics.jsonl")]


def test_the_whole_life_of_a_run(tiny, root, store, other, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("pe_jax.evaluation.plots.render", lambda *figure: b"")
    monkeypatch.setenv("PE_JAX_CACHE", str(tmp_path / "cache"))
    other.put(tiny[0].partition("=")[2], f"{root}/corpus", recursive=True)
    mark_folders(other, root, "runs/one/")
    settings = [
        *tiny,
        f"data.path={root}/corpus",
        f"data.cache_dir={root}/prepared",
        "model.attention=reference",
    ]
    folder = root / "runs/one"
    assert main(["prepare", *settings]) == 0

    # Cut off inside its last save, as a host that is pre-empted is.
    monkeypatch.setattr(store, "fails", lambda _, path: path.endswith("/12/commit_success.txt"))
    assert main(["train", *settings, f"run_dir={folder}", "train.keep_checkpoints=3"]) == 1
    monkeypatch.setattr(store, "fails", lambda *_: False)
    unbroken, results = losses(folder), (folder / "results/length.json").read_text()
    assert checkpoints.steps(folder / "checkpoints") == [4, 8]
    assert other.find(f"{folder}/checkpoints/12")
    with heartbeat.beating(folder, 9, 12):
        assert [(row["state"], row["step"]) for row in pe.status(root / "runs")] == [("running", 9)]
    assert [(row["state"], row["saved_step"]) for row in pe.status(root / "runs")] == [("stopped", 8)]

    damage(other, f"{folder}/checkpoints/8/weights")
    mark_folders(other, root)
    capsys.readouterr()
    assert main(["train", *settings, f"run_dir={folder}", "train.keep_checkpoints=3"]) == 0
    errors = capsys.readouterr().err
    assert "Falling back to step 4" in errors
    assert "Traceback" not in errors
    assert [path.name[:2] for path in storage.children(folder / "damaged")] == ["8-"]
    assert checkpoints.steps(folder / "checkpoints") == [4, 8, 12]
    assert (losses(folder), (folder / "results/length.json").read_text()) == (unbroken, results)

    assert main(["eval", "length", f"{root}/runs", "--lengths=16", "--tokens=32", "--json"]) == 0
    (row,) = json.loads(capsys.readouterr().out)
    assert (row["step"], row["loss"]) == (12, pytest.approx(json.loads(results)[0]["loss"], abs=1e-6))
    assert main(["report", str(folder), f"--out={root}/report"]) == 0
    assert (root / "report/report.csv").read_text().count("\nlength,") >= 2
    assert [path.name for path in (tmp_path / "cache").iterdir()] == ["copies"]  # of the set, to map it


@pytest.mark.parametrize("client", ["s3fs", "gcsfs"])
def test_a_folders_marker_is_not_its_child(root, other, monkeypatch, client):
    if client == "gcsfs":  # which lists the marker of `a/` as `a`
        listdir = type(other).listdir
        monkeypatch.setattr(type(other), "listdir", lambda *x, **y: [n.rstrip("/") for n in listdir(*x, **y)])
    save(root / "run/checkpoints", 1, 2)
    mark_folders(other, root, "empty/", "run/run/")
    assert storage.children(root / "empty") == storage.children(root / "missing") == []
    assert storage.children(root / "run") == [root / "run/checkpoints", root / "run/run"]
    checkpoints.set_aside_after(root / "run/checkpoints", 2)
    assert newest(root / "run/checkpoints") == 2
    save(root / "run/checkpoints", 3)
    assert [path.name for path in storage.children(root / "run/checkpoints")] == ["2", "3"]
    checkpoints.set_aside_after(root / "run/checkpoints", 1)  # one with markers, and one without
    assert storage.children(root / "run/checkpoints") == []
    for step, path in enumerate(storage.children(root / "run/damaged"), 2):
        storage.move(path, root / f"run/checkpoints/{step}")
    assert newest(root / "run/checkpoints") == 3


def test_what_another_host_writes_is_seen(root, other):
    storage.write(root / "run/a", "")
    assert storage.children(root / "run") == [root / "run/a"]
    other.pipe(f"{root}/run/b", b"")
    assert storage.children(root / "run") == [root / "run/a", root / "run/b"]


def test_places_that_would_lose_checkpoints_are_refused(root, other, monkeypatch):
    with pytest.raises(OSError, match="cannot write"), lock.hold(storage.path("s3://misspelt/run")):
        pass
    assert not other.exists("misspelt")
    with pytest.raises(UserError, match="rename it"):
        checkpoints.place(root / "run[1]")
    monkeypatch.setattr("orbax.checkpoint._src.path.gcs_utils._GCS_PATH_PREFIX", ())  # to Orbax, plain S3
    with pytest.raises(UserError, match="use a disk or gs://"):
        checkpoints.place(root / "run")


def wait_for(condition):
    deadline = time.monotonic() + 100
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def test_a_lease_outlasts_http_errors_and_keeps_a_second_trainer_out(root, store, monkeypatch):
    class HttpError(Exception):
        """As gcsfs raises, which is no OSError."""

    def fails(*_):
        refused.append(None)
        return len(refused) <= 2

    def write_bytes(*_):
        monkeypatch.setattr(type(root), "write_bytes", real)
        raise HttpError

    refused, real = [], type(root).write_bytes
    with lock.hold(root / "run"):
        monkeypatch.setattr(store, "fails", fails)
        monkeypatch.setattr(type(root), "write_bytes", write_bytes)
        wait_for(lambda: len(refused) > 2 and type(root).write_bytes is real)
        monkeypatch.setattr(lock, "_LEASE_SECONDS", 12.0)
        wait_for(lambda: lock._leases[root / "run"].until > time.time() + 6)
        with pytest.raises(UserError, match="another trainer is running"), lock.hold(root / "run"):
            pass


def test_a_read_of_the_lease_that_meets_its_renewal_is_repeated(root, monkeypatch):
    def expired(*_):
        monkeypatch.setattr(type(root), "read_text", real)
        raise OSError("no object has this ETag any more")

    real = type(root).read_text
    (root / "run/.lock").write_text("other 5.0")
    monkeypatch.setattr(type(root), "read_text", expired)
    assert lock._Lease(root / "run")._read() == ("other", 5.0)


def test_a_dead_trainers_lease_is_waited_out_and_a_lost_one_stops_its_trainer(
    root, store, other, monkeypatch
):
    other.pipe(f"{root}/run/.lock", f"dead {(end := time.time() + 0.5)}".encode())
    with lock.hold(root / "run"):
        assert time.time() > end
        log = metrics.Log(root / "run/metrics.jsonl", 0, tensorboard=False)
        with lock._leases[root / "run"]._turn:  # as if the host were suspended
            other.pipe(f"{root}/run/.lock", theirs := f"newer {time.time() + 60}".encode())
            lock._leases[root / "run"].until = time.time()
        with pytest.raises(RunError, match="another trainer has taken over"):
            log.flush()
    assert (root / "run/.lock").read_bytes() == theirs


class Job:
    """Two hosts that train in a bucket, each with half of every weight."""

    def __init__(self, other, folder, settings):
        self._other, self._folder, self._settings = other, folder, settings

    @contextlib.contextmanager
    def _started(self, folder, *more):
        with contextlib.ExitStack() as stack:
            for host in (
                hosts := processes.start_hosts(2, "train", *self._settings, *more, f"run_dir={folder}")
            ):
                stack.enter_context(host)
                stack.callback(host.kill)
            yield hosts

    def _objects(self):
        listing = self._other.find(str(self._folder), detail=True)  # which may hold the folder, as it appears
        return {(key, entry["ETag"]) for key, entry in listing.items() if entry["type"] == "file"}

    def saved(self):
        return max(checkpoints.steps(self._folder / "checkpoints"), default=0)

    def kill(self, goal, delay, first=0):
        """Kills both, `delay` seconds after the save of step `goal` begins, or with none, after the lease is taken.

        Returns whether a save was cut short.
        """

        def begun():
            new = [key.split("/") for key, _ in self._objects() - old]
            return max((int(key[3]) if key[2] == "checkpoints" else 0 for key in new), default=-1)

        old = self._objects()
        with self._started(self._folder) as hosts:
            assert processes.wait_until(lambda: time.sleep(0.2) or begun() >= goal, hosts[0])
            time.sleep(delay)
            hosts[first].kill()  # one is pre-empted, and the scheduler then ends the other
            time.sleep(delay / 2)
        return begun() > self.saved()

    def finish(self, folder=None):
        with self._started(folder or self._folder, "train.checkpoint_every=1000") as hosts:  # saves are slow
            return "".join(processes.finish(host)[1] for host in hosts)


@pytest.fixture
def pod(tiny, root, tmp_path, monkeypatch):
    """The settings of a `Job`, whose processes find the store."""
    (tmp_path / "sitecustomize.py").write_text("from tests import bucket\nbucket.connect()")
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join([str(tmp_path), str(processes.ROOT)]))
    model = "model.dropout=0.1", "model.attention=reference", "mesh.fsdp=2", "mesh.data=1"
    return [*tiny, *model, "train.checkpoint_every=2", f"data.cache_dir={root}/prepared"]


def test_two_hosts_that_are_killed_fall_back_together_and_repeat_their_steps(pod, root, other):
    job = Job(other, root / "run", [*pod, "train.steps=8"])
    job.kill(6, 0)
    before, last = losses(root / "run"), job.saved()
    damage(other, f"{root}/run/checkpoints/{last}/weights/ocdbt.process_1")  # which only host 1 reads
    assert f"Falling back to step {last - 2}" in job.finish()
    assert len(before) >= 6
    assert losses(root / "run")[: len(before)] == before
    assert job.saved() == 8


@pytest.mark.slow
def test_two_hosts_that_are_killed_20_times_end_as_if_they_were_not(pod, root, other, tmp_path):
    job, rng, cut = Job(other, root / "run", [*pod, "train.steps=200"]), random.Random(0), 0
    for _ in range(20):
        goal = job.saved() + rng.choice([2, 4]) if rng.random() < 0.75 else 0
        cut += job.kill(goal, rng.uniform(0, 1 if goal else 4), rng.randrange(2))
        print(f"killed with step {job.saved()} saved; {cut} saves cut short so far")
    assert cut
    assert 0 < job.saved() < 200
    job.finish()
    job.finish(tmp_path / "unbroken")
    assert losses(root / "run") == processes.losses(tmp_path / "unbroken")
    np.testing.assert_equal(*map(processes.final_weights, (root / "run", tmp_path / "unbroken")))
