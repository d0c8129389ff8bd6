"""What is held out stays unseen at any size of corpus, by one rule. The oracle is the text itself."""

import json
import random
import shutil
import subprocess
import sys

import numpy as np
import pytest

from pe_jax.cli import main
from pe_jax.data import prepare
from pe_jax.data.config import DataConfig
from pe_jax.data.prepared import division, fingerprints, mixture, spool
from pe_jax.errors import UserError
from pe_jax.runs import sources
from tests import toys
from tests.data.test_splits import marked, marks, prepared, save, texts, words
from tests.data.test_tokenised import lines


def letters(rng, count):
    return rng.integers(97, 123, count, dtype="u1").tobytes().decode()


def pages(count):
    rng = np.random.default_rng(0)
    return [" ".join(letters(rng, 5) for _ in range(130)) for _ in range(count)]


def write(path, documents):
    path.parent.mkdir(exist_ok=True)
    with path.open("w") as file:
        file.writelines(f'{{"text": "{document}"}}\n' for document in documents)


def filler(megabytes, seed=1):
    rng = np.random.default_rng(seed)
    return (letters(rng, 20_000) for _ in range(round(50 * megabytes)))


def short_texts(split, tokenizer):
    """The pages of a split, without their dates."""
    return {tokenizer.decode(record)[:-5] for record in split.records() if len(record) < 999}


def crossing(data):
    return short_texts(data.splits["train"], data.tokenizer) & short_texts(
        data.splits["validation"], data.tokenizer
    )


@pytest.fixture
def small_bounds(monkeypatch):
    """Makes a megabyte as large, beside each bound, as several gigabytes are."""
    monkeypatch.setattr(fingerprints, "SUMMARY", 500)
    monkeypatch.setattr(spool, "_BLOCK", 2000)
    monkeypatch.setattr(division, "_POOL", 400_000)
    monkeypatch.setattr(division, "_LONGEST", 50_000)


# It runs in a process of its own, so that the peak of its memory is that of preparing.
_PREPARE = """
import sys
from pathlib import Path
from pe_jax.data import prepare
folder = prepare.prepare(prepare.DataConfig(sys.argv[1], tokenizer="bytes", cache_dir=sys.argv[2])).folder
print(folder, Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0])
"""


@pytest.mark.parametrize("is_published", [True, False], ids=["published", "drawn"])
@pytest.mark.parametrize("megabytes", [1, pytest.param(1000, marks=pytest.mark.slow)])
def test_near_copies_are_found_in_a_corpus_of_any_size(tmp_path, megabytes, is_published):
    corpus, copied = tmp_path / "corpus", pages(200 if is_published else 2000)
    write(corpus / "train-0.jsonl", (f"{page} 2019" for page in copied))
    for number in range(1, 5):
        write(corpus / f"train-{number}.jsonl", filler(megabytes / 4, number))
    if is_published:
        write(corpus / "val.jsonl", (f"{page} 2020" for page in copied))
    else:
        write(corpus / "train-5.jsonl", (f"{page} 2020" for page in random.Random(0).sample(copied, 2000)))
    try:
        if megabytes == 1:
            data = prepared(corpus)
        else:
            command = [sys.executable, "-c", _PREPARE, corpus, tmp_path / "cache"]
            folder, kibibytes = subprocess.run(command, capture_output=True, check=True).stdout.split()
            print(f"peak memory: {int(kibibytes) >> 10} MiB")
            assert int(kibibytes) < 1 << 20
            data = prepare.prepare(DataConfig(folder.decode()))
        held = short_texts(data.splits["validation"], data.tokenizer)
        print(f"{len(held)} pages are held out, of which {len(crossing(data))} are in training")
        assert len(held) == 200 if is_published else len(held) > 30
        assert not crossing(data)
        assert len(data.splits["validation"].tokens) < 16e6
    finally:
        shutil.rmtree(tmp_path)


def test_past_every_bound_no_copy_crosses_and_held_out_data_stays_small(tmp_path, small_bounds):
    copied = pages(600)
    write(tmp_path / "a.jsonl", [*(f"{page} 2019" for page in copied), *filler(1)])
    write(tmp_path / "b.jsonl", (f"{page} 2020" for page in random.Random(0).sample(copied, 600)))
    data = prepared(tmp_path)
    held, trained = (short_texts(data.splits[name], data.tokenizer) for name in ("validation", "train"))
    assert len(held) > 10
    assert (held & trained, held | trained) == (set(), set(copied))
    assert len(data.splits["validation"].tokens) < 70_000  # a tenth would be 190,000
    assert data.splits["train"].fingerprints().is_summary


def test_a_corpus_of_huge_documents_gives_a_bounded_end(tmp_path, small_bounds):
    rng = np.random.default_rng(0)
    documents = [letters(rng, size) for size in (600_000, 900_000, 100, 700_000)]
    write(tmp_path / "a.jsonl", documents)
    data = prepared(tmp_path)
    assert texts(data.splits["validation"], data.tokenizer) == [documents[1][-50_000:]]
    assert texts(data.splits["train"], data.tokenizer) == [
        documents[0],
        documents[1][:-50_000],
        *documents[2:],
    ]


@pytest.fixture
def large_and_other(tmp_path, small_bounds):
    """A corpus past every bound, and one of which it has the even pages."""
    copied = pages(60)
    write(tmp_path / "large/train.jsonl", [*filler(0.5), *(f"{page} 2019" for page in copied[::2])])
    write(tmp_path / "large/val.jsonl", filler(0.02, seed=2))
    write(tmp_path / "other/train.jsonl", filler(0.02, seed=3))
    write(tmp_path / "other/val.jsonl", (f"{page} 2020" for page in copied))
    return str(tmp_path / "large"), str(tmp_path / "other"), set(copied[1::2])


def test_a_mixture_holds_out_nothing_of_a_large_corpus(large_and_other):
    large, other, unseen = large_and_other
    data = mixture.prepared(DataConfig((large, other), tokenizer="bytes"))
    assert short_texts(data.splits["validation"], data.tokenizer) == unseen


def test_a_set_with_only_a_summary_is_fingerprinted_again(large_and_other):
    """As release 2 stored a large one."""
    large, other, unseen = large_and_other
    folder = prepared(large).folder
    manifest = json.loads((folder / "dataset.json").read_text())
    del manifest["extras"]["train.hashes"], manifest["rules"]
    (folder / "train.hashes").unlink()
    (folder / "dataset.json").write_text(json.dumps(manifest))
    data = mixture.prepared(DataConfig((str(folder), other), tokenizer="bytes"))
    assert short_texts(data.splits["validation"], data.tokenizer) == unseen


def test_a_run_on_a_large_corpus_and_its_child_score_nothing_of_it(large_and_other, tiny, tmp_path):
    large, other, unseen = large_and_other
    settings = [*tiny, "train.steps=1", f"data.cache_dir={tmp_path}/cache"]
    assert main(["train", *settings, f"data.path={large}", f"run_dir={tmp_path}/parent"]) == 0
    child = [f"data.path={other}", f"init_from={tmp_path}/parent", f"run_dir={tmp_path}/child"]
    assert main(["train", *settings, *child]) == 0
    shutil.rmtree(tmp_path / "cache")  # the sets are made again from their corpora
    for name, path in {"parent": f"{other}/val.jsonl", "child": None}.items():
        source = sources.one(str(tmp_path / name))
        assert short_texts(source.held_out(path), source.tokenizer()) == unseen


@pytest.mark.parametrize("layout", ["drawn", "validation", "test"])
@pytest.mark.parametrize(("shared", "is_scored"), [(0.05, True), (0.4, False), (0.6, False)])
def test_a_runs_own_splits_meet_the_rule_of_other_data(tmp_path, layout, shared, is_scored):
    documents = marked(13, rng := random.Random(0))
    passage = words(rng, int(len(documents[1].split()) * shared / (1 - shared)))
    documents[1] += f" {passage}"
    documents[0] += f" {passage} {words(rng, 500)}"
    held = [documents[1], documents[11]]
    if layout == "drawn":
        save(tmp_path / "a", documents)
    else:
        save(tmp_path / "train", [document for document in documents if document not in held])
        save(tmp_path / layout, held)
    scored = marks(prepared(tmp_path))["test" if layout == "test" else "validation"]
    assert scored == ({1, 11} if is_scored else {11})


def test_the_end_of_a_lone_document_meets_it_too(tmp_path):
    articles = marked(20, random.Random(0))
    (tmp_path / "a.txt").write_text("\n".join([*articles[:19], articles[0], articles[19]]))
    with pytest.raises(UserError, match="repeats what comes before, in a fifth"):
        prepared(tmp_path)


def test_if_no_document_whose_turn_it_is_will_do_another_is_held_out(tmp_path):
    documents, licence = marked(5, rng := random.Random(0)), words(rng, 200)
    save(tmp_path / "some/a", [x if n == 3 else f"{x} {licence}" for n, x in enumerate(documents)])
    assert marks(prepared(tmp_path / "some")) == {"train": {0, 1, 2, 4}, "validation": {3}}
    save(tmp_path / "all/a", [f"{document} {licence}" for document in documents])
    with pytest.raises(UserError, match=r"training has a fifth or more of each.*licence"):
        prepared(tmp_path / "all")


def test_a_region_of_a_genome_that_repeats_another_is_not_scored(tmp_path):
    rng = random.Random(0)
    regions = ["".join(rng.choices("ACGT", k=3000)) for _ in range(13)]
    regions[1] = regions[0][:1500] + regions[1][1500:]
    (tmp_path / "a.fa").write_text(">chr1\n" + "".join(regions))
    data = toys.task("task=genome", f"data.path={tmp_path}", "task.region=3000", "task.gap=0").dataset
    assert texts(data.splits["validation"], data.tokenizer) == [regions[11]]


def test_rows_that_name_several_splits_are_refused(tmp_path):
    rows = [{"text": text, "split": "train"} for text in marked(3, random.Random(0))]
    lines(tmp_path / "a.jsonl", rows)
    assert len(prepared(tmp_path).splits["train"]) == 2
    lines(tmp_path / "a.jsonl", [*rows, {"text": "unseen", "split": "test"}])
    with pytest.raises(UserError, match="line 4: its 'split' is 'test'"):
        prepared(tmp_path)
