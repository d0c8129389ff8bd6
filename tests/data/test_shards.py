"""A set does not depend on how its corpus is cut, or on who prepares it. The oracle is the same corpus, read whole."""

import gzip
import json
import random
import shutil
import threading
import time
from pathlib import Path

import numpy as np
import pytest

from pe_jax import storage
from pe_jax.data import prepare, tokenizers
from pe_jax.data.prepared import assembly, dataset, fingerprints, parts, shards, spool, turns, workers
from pe_jax.data.readers import tokenised
from pe_jax.errors import UserError
from tests import bucket, processes
from tests.data.test_splits import marked, texts
from tests.data.test_tokenised import assert_same, flat, megatron, with_header

DOCUMENTS = marked(40, random.Random(0))
DOCUMENTS[25] = DOCUMENTS[1].upper()  # a copy of a held-out document, in another shard

# Python that makes a few kilobytes as large as many megabytes are.
SMALL = """
from pe_jax.data.prepared import assembly, shards, workers
shards._SMALLEST, shards._LARGEST, assembly._PART, workers._BYTES_FOR_A_PROCESS = 3000, 9000, 20_000, 1000
"""


def make_small(monkeypatch):
    monkeypatch.setattr(shards, "_SMALLEST", 3000)
    monkeypatch.setattr(shards, "_LARGEST", 9000)
    monkeypatch.setattr(assembly, "_PART", 20_000)
    monkeypatch.setattr(assembly, "_AT_ONCE", 7000)
    monkeypatch.setattr(tokenised, "_BLOCK", 4000)


def prepared(path, cache, **keys):
    return prepare.prepare(
        prepare.DataConfig(str(path), cache_dir=str(cache), **{"tokenizer": "bytes"} | keys)
    )


def json_lines(documents, end="\n", encoding="utf-8"):
    return "".join(json.dumps({"text": x}, ensure_ascii=False) + end for x in documents).encode(encoding)


def parquet(path, documents, rows=3):
    table = pytest.importorskip("pyarrow").table({"text": documents})
    pytest.importorskip("pyarrow.parquet").write_table(table, path, row_group_size=rows)


def folder_of_texts(path, documents):
    path.mkdir()
    for number, document in enumerate(documents):
        (path / f"{number:02}.txt").write_text(document)


def finished(cache):
    return set(Path(cache, shards.FOLDER).glob("*.npz"))


FORMS = {
    "a.jsonl": lambda path, x: path.write_bytes(json_lines(x)),
    "windows.jsonl": lambda path, x: path.write_bytes(json_lines(x, "\r\n\r\n", "utf-8-sig")),
    "mac.jsonl": lambda path, x: path.write_bytes(json_lines(x, "\r")),
    "code-page.jsonl": lambda path, x: path.write_bytes(json_lines(x, encoding="cp1252")),
    "wide.jsonl": lambda path, x: path.write_bytes(json_lines(x, encoding="utf-16")),
    "array.json": lambda path, x: path.write_text(json.dumps([{"text": text} for text in x], indent=1)),
    "a.jsonl.gz": lambda path, x: path.write_bytes(gzip.compress(json_lines(x))),
    "a.parquet": parquet,
    "one-group.parquet": lambda path, x: parquet(path, x, 99),
    "texts": folder_of_texts,
    "a.bin": lambda path, x: path.write_bytes(flat(x)),
    "a.bin.gz": lambda path, x: path.write_bytes(gzip.compress(flat(x))),
    "llm-c.bin": with_header,
    "megatron.bin": megatron,
}


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    folder = tmp_path_factory.mktemp("whole")
    (folder / "a.jsonl").write_bytes(json_lines(DOCUMENTS))
    data = prepared(folder / "a.jsonl", folder / "cache")
    assert len(finished(folder / "cache")) == 2
    assert texts(data.splits["validation"], data.tokenizer)[0] == DOCUMENTS[1]
    assert DOCUMENTS[25] not in texts(data.splits["train"], data.tokenizer)
    return data


@pytest.mark.parametrize("form", FORMS)
def test_one_file_in_many_shards_gives_the_same_set(form, whole, tmp_path, monkeypatch):
    make_small(monkeypatch)
    FORMS[form](tmp_path / form, DOCUMENTS)
    assert_same(prepared(tmp_path / form, tmp_path / "cache"), whole)
    assert len(finished(tmp_path / "cache")) > 5


@pytest.mark.parametrize("name", ["a.txt", "a.bin", "a.bin.gz"])
def test_one_long_document_is_shards_too(name, tmp_path, monkeypatch):
    text = "\n".join(marked(120, random.Random(1))).encode("ascii", "ignore").decode()
    make_small(monkeypatch)
    content = {"a.txt": text.encode(), "a.bin": flat([text]), "a.bin.gz": gzip.compress(flat([text]))}
    (tmp_path / name).write_bytes(content[name])
    data, edge = prepared(tmp_path / name, tmp_path / "cache"), len(text) - len(text) // 10
    assert [texts(split, data.tokenizer) for split in data.splits.values()] == [[text[:edge]], [text[edge:]]]
    assert len(finished(tmp_path / "cache")) > 4


@pytest.mark.parametrize(
    ("row", "message"),
    [
        (b"{broken", "line 31: not valid JSON"),
        (b'{"text": "a", "split": "test"}', "line 31: its 'split' is 'test'"),
    ],
)
def test_a_fault_in_a_later_shard_is_given_its_line(row, message, tmp_path, monkeypatch):
    make_small(monkeypatch)
    rows = [b'{"text": "a", "split": "train"}', *json_lines(DOCUMENTS).splitlines()]
    (tmp_path / "a.jsonl").write_bytes(b"\n".join([*rows[:30], row, *rows[30:]]))
    with pytest.raises(UserError, match=message):
        prepared(tmp_path / "a.jsonl", tmp_path / "cache")


def test_a_corpus_that_gains_a_file_tokenises_only_that(whole, tmp_path, monkeypatch):
    make_small(monkeypatch)
    (corpus := tmp_path / "corpus").mkdir()
    for name, documents in {"a": DOCUMENTS[:10], "c": DOCUMENTS[20:]}.items():
        (corpus / f"{name}.jsonl").write_bytes(json_lines(documents))
    prepared(corpus, tmp_path / "cache")
    (corpus / "b.jsonl").write_bytes(json_lines(DOCUMENTS[10:20]))
    seen, encode = [], tokenizers.Bytes.encode_batch
    monkeypatch.setattr(tokenizers.Bytes, "encode_batch", lambda self, x: seen.extend(x) or encode(self, x))
    assert_same(prepared(corpus, tmp_path / "cache"), whole)
    assert [text for text in seen if "MARK" in text] == DOCUMENTS[10:20]


def test_a_corpus_is_fingerprinted_once_though_its_tokenizer_is_learned(tmp_path):
    (tmp_path / "a.jsonl").write_bytes(json_lines(DOCUMENTS))
    prepared(tmp_path / "a.jsonl", tmp_path / "cache", tokenizer="sentencepiece", vocab_size=300)
    assert len(finished(tmp_path / "cache")) == 2


def test_a_damaged_shard_does_not_reach_a_set(tmp_path):
    (tmp_path / "a.jsonl").write_bytes(json_lines(DOCUMENTS))
    shutil.rmtree(prepared(tmp_path / "a.jsonl", tmp_path / "cache").folder)
    tokens = max(tmp_path.glob("cache/shards/*.part"), key=lambda path: path.stat().st_size)
    tokens.write_bytes(b"?" + tokens.read_bytes()[1:])
    with pytest.raises(UserError, match=r"\.part is damaged: delete .*shards"):
        prepared(tmp_path / "a.jsonl", tmp_path / "cache")


@pytest.mark.parametrize("name", ["a.jsonl", "a.bin"])
def test_the_fingerprints_of_a_large_set_are_in_parts(name, whole, tmp_path, monkeypatch):
    make_small(monkeypatch)
    monkeypatch.setattr(fingerprints, "SUMMARY", 100)
    monkeypatch.setattr(spool, "_GROUP", 500)
    FORMS[name](tmp_path / name, DOCUMENTS)
    data = prepared(tmp_path / name, tmp_path / "cache")
    assert len(data.manifest["parts"]["files"]["train.hashes"]) > 2
    stored, expected = (
        np.concatenate(list(x.splits["train"].fingerprints().hashes())) for x in (data, whole)
    )
    np.testing.assert_array_equal(np.sort(stored), expected)


def test_parts_give_the_ranges_of_their_array(tmp_path, monkeypatch):
    monkeypatch.setattr(parts, "_LONGEST_REQUEST", 30_000)
    monkeypatch.setattr(parts, "_LONGEST_GAP", 5000)
    rng, folder = np.random.default_rng(0), storage.path(tmp_path)
    arrays = [rng.integers(2**16, size=size, dtype="<u2") for size in (4096, 0, 1, 50_001, 9000)]
    listed = [parts.write(folder, str(n), np.array_split(array, 3)) for n, array in enumerate(arrays)]
    files, array = parts.Files(folder, listed, np.dtype("<u2")), np.concatenate(arrays)
    for longest in (1, 300, 70_000):
        starts = np.sort(rng.integers(len(array), size=60))
        stops = np.minimum(starts + rng.integers(longest + 1, size=60), len(array))
        expected = [array[start:stop] for start, stop in zip(starts, stops, strict=True)]
        np.testing.assert_array_equal(files.gather(starts, stops), np.concatenate(expected))


def test_a_stored_set_in_parts_opens_and_is_checked_as_it_is_read(tmp_path):
    folder = shutil.copytree(Path(__file__).parent / "format-3", tmp_path / "set")
    data = dataset.Dataset(storage.path(folder))
    assert data.manifest["format"] == dataset.IN_PARTS
    assert texts(data.splits["train"], data.tokenizer) == ["the tide", "a gull"]
    assert len(np.concatenate(list(data.splits["train"].fingerprints().hashes()))) == 2

    for name, read in {
        "train.tokens.00001.part": lambda split: split.record(1),
        "train.tokens.00001.crc": lambda split: split.record(1),
        "train.prints": lambda split: split.fingerprints(),
    }.items():
        content = (folder / name).read_bytes()
        (folder / name).write_bytes(b"?" + content[1:])
        split = dataset.Dataset(storage.path(folder)).splits["train"]
        assert data.tokenizer.decode(split.record(0)) == "the tide"
        with pytest.raises(UserError, match=f"{name} is damaged"):
            read(split)
        (folder / name).unlink()
        with pytest.raises(UserError, match=f"{name} is missing"):
            dataset.Dataset(storage.path(folder))
        (folder / name).write_bytes(content)


@pytest.mark.parametrize("in_bucket", [False, pytest.param(True, marks=pytest.mark.system)])
def test_jobs_that_start_together_prepare_once(in_bucket, whole, tmp_path, monkeypatch):
    (tmp_path / "a.jsonl").write_bytes(json_lines(DOCUMENTS))
    calls, scan, hashes = [], shards.scan, []
    monkeypatch.setattr(shards, "scan", lambda *x: (calls.append(1), time.sleep(0.3), scan(*x))[-1])

    def run_three(cache):
        def job():
            hashes.append(prepared(tmp_path / "a.jsonl", cache).hash)

        threads = [threading.Thread(target=job) for _ in range(3)]
        for action in (threading.Thread.start, threading.Thread.join):
            list(map(action, threads))

    if in_bucket:
        pytest.importorskip("moto"), pytest.importorskip("s3fs")
        with bucket.served(monkeypatch):
            storage.path("s3://together").mkdir()
            run_three("s3://together/cache")
    else:
        run_three(tmp_path / "cache")
    assert (hashes, calls) == ([whole.hash] * 3, [1])


def test_a_lease_that_is_not_renewed_runs_out(tmp_path, monkeypatch):
    monkeypatch.setattr(turns, "_lock", lambda *_: False)  # as on a file system without locks
    monkeypatch.setattr(turns, "_LEASE_SECONDS", 0.3)
    (tmp_path / ".set.lock").write_text("a job that was killed")
    with turns.take(storage.path(tmp_path / "set")):
        assert "killed" not in (tmp_path / ".set.lock").read_text()
    assert not list(tmp_path.iterdir())


def test_progress_is_logged(tmp_path, monkeypatch):
    make_small(monkeypatch)
    monkeypatch.setattr(workers, "_REPORT_SECONDS", 0)
    lines = []
    monkeypatch.setattr(workers.log, "info", lambda message, *values: lines.append(message % values))
    (tmp_path / "a.jsonl").write_bytes(json_lines(DOCUMENTS))
    prepared(tmp_path / "a.jsonl", tmp_path / "cache")
    assert any(line.startswith("  Tokenising: 2 of ") and line.endswith(" s left.") for line in lines)


# The processes on each host, and the hosts.
LAYOUTS = {"one process": (1, 1), "two processes": (2, 1), "two hosts": (1, 2), "two hosts of two": (2, 2)}


def start(layout, corpus, cache, before=""):
    cores, hosts = LAYOUTS[layout]
    before = f"{SMALL}\nworkers.loky.cpu_count = lambda: {cores}\n{before}"
    command = "prepare", "--json", f"data.path={corpus}", f"data.cache_dir={cache}", "data.tokenizer=bytes"
    if hosts == 1:
        return [processes.start(*command, before=before)]
    return processes.start_hosts(hosts, *command, before=before)


@pytest.mark.system
@pytest.mark.parametrize(
    ("layout", "kills"),
    [
        ("two processes", 1),
        ("two hosts", 1),
        *(pytest.param(layout, 4, marks=pytest.mark.slow) for layout in LAYOUTS),
    ],
)
def test_workers_that_are_killed_go_on_to_the_same_set(layout, kills, tmp_path):
    """A kill comes a random time after a random number of files has been written."""
    rng, cache = random.Random(f"{layout} {kills}"), tmp_path / "cache"
    documents = marked(100 * kills, rng)
    documents[-1] = documents[1].upper()
    (corpus := tmp_path / "corpus").mkdir()
    (corpus / "a.jsonl").write_bytes(json_lines(documents[::2]))
    (corpus / "b.jsonl.gz").write_bytes(gzip.compress(json_lines(documents[1::2])))
    kept = {}
    for _ in range(kills):
        goal = len(kept) + rng.randint(1, 20)
        running = start(layout, corpus, cache)
        assert processes.wait_until(lambda goal=goal: len(finished(cache)) >= goal, running[0])
        time.sleep(rng.uniform(0, 0.005))
        for process in rng.sample(running, len(running)):
            process.kill()
        for process in running:
            processes.finish(process, -9)  # which also waits for its workers
        assert not list(cache.glob("*/dataset.json"))
        kept = {path: path.stat().st_mtime_ns for path in finished(cache)} | kept

    outputs = [processes.finish(process) for process in start(layout, corpus, cache)]
    assert "shards are done already" in outputs[0][1]
    assert {path: path.stat().st_mtime_ns for path in kept} == kept
    resumed = dataset.Dataset(storage.path(json.loads(outputs[0][0])[0]["path"]))
    assert_same(resumed, prepared(corpus, tmp_path / "other"))


@pytest.mark.system
@pytest.mark.parametrize("is_shared", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_two_hosts_divide_the_work_if_they_share_a_cache(is_shared, whole, tmp_path):
    (tmp_path / "a.jsonl").write_bytes(json_lines(DOCUMENTS))
    noting = f"""
import sys
from pe_jax import hosts
def noted(*arguments, tokenise=shards._tokenise):
    print("tokenised", arguments[-1], file=sys.stderr)
    return tokenise(*arguments)
shards._tokenise = noted
sys.argv += ["data.cache_dir={tmp_path}/own"] * (not {is_shared} and "--host-index=1" in sys.argv)
"""
    running = start("two hosts", tmp_path / "a.jsonl", tmp_path / "cache", noting)
    outputs = [processes.finish(process) for process in running]
    first, second = ({x for x in errors.splitlines() if x.startswith("tokenised")} for _, errors in outputs)
    assert min(len(first), len(second)) > 5
    assert not first & second if is_shared else first == second
    assert json.loads(outputs[0][0])[0]["hash"] == whole.hash


@pytest.mark.system
@pytest.mark.slow
def test_two_hosts_of_two_prepare_parquet_from_a_bucket_into_one(whole, tmp_path, monkeypatch):
    pytest.importorskip("moto"), pytest.importorskip("s3fs")
    parquet(tmp_path / "a.parquet", DOCUMENTS)
    with bucket.served(monkeypatch):
        storage.path("s3://pod").mkdir()
        storage.path("s3://pod/a.parquet").write_bytes((tmp_path / "a.parquet").read_bytes())
        running = start("two hosts of two", "s3://pod/*.parquet", "s3://pod/cache")
        outputs = [processes.finish(process) for process in running]
        folder = storage.path(json.loads(outputs[0][0])[0]["path"])
        assert_same(dataset.Dataset(folder), whole)
        assert storage.names(folder.parent) == {folder.name, shards.FOLDER}
        assert all("." in name for name in storage.names(folder.parent / shards.FOLDER))


@pytest.mark.system
def test_a_worker_that_is_killed_stops_the_job_with_a_message(tmp_path):
    (tmp_path / "a.jsonl").write_bytes(json_lines(DOCUMENTS))
    dying = "import os; shards._tokenise = lambda *_: os.kill(os.getpid(), 9)"
    (process,) = start("two processes", tmp_path / "a.jsonl", tmp_path / "cache", dying)
    assert "has been killed, perhaps for lack of memory. Run again" in processes.finish(process, 1)[1]
