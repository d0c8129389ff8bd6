import argparse
import dataclasses
import gzip
import json
import os
import random
from pathlib import Path

import numpy as np
import pytest

from pe_jax import storage
from pe_jax.data import prepare, tokenizers
from pe_jax.data.config import DataConfig
from pe_jax.data.prepared import dataset, shards
from pe_jax.data.prepared.writer import create
from pe_jax.errors import UserError
from tests import bucket, processes

SOURCE = Path(argparse.__file__).read_text()
DOCUMENTS = [SOURCE[start : start + 3000] for start in range(0, 45_000, 3000)]
DOCUMENTS[11] = SOURCE[-3000:]  # its own part has a fifth of its passages in the others


@pytest.fixture
def config(tmp_path):
    (tmp_path / "a.jsonl").write_text(
        "".join(json.dumps({"text": document}) + "\n" for document in DOCUMENTS)
    )
    return DataConfig(str(tmp_path / "a.jsonl"), vocab_size=400, cache_dir=str(tmp_path / "cache"))


def texts(data, split):
    split = data.splits[split]
    return [data.tokenizer.decode(record) for record in split.records()]


def left(config):
    """What is in the cache, but for finished shards."""
    cache = Path(config.cache_dir)
    return sorted({*cache.glob("*"), *cache.glob(f"{shards.FOLDER}/.*")} - {cache / shards.FOLDER})


def packed(documents):
    return gzip.compress("".join(json.dumps({"text": each}) + "\n" for each in documents).encode(), 0)


def byte_level_bpe():
    """A tokenizer.json in GPT-2's style, where each byte is written as a printable character."""
    pytest.importorskip("tokenizers")
    printable = [*range(33, 127), *range(161, 173), *range(174, 256), *range(256, 324)]
    vocab = {piece: number for number, piece in enumerate([*map(chr, printable), "se", "lf", "self"])}
    level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": True}
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    content = {
        "version": "1.0",
        "added_tokens": [{"id": len(vocab), "content": "<|endoftext|>", "special": True, **flags}],
        "pre_tokenizer": level,
        "decoder": level,
        "model": {"type": "BPE", "vocab": vocab, "merges": ["s e", "l f", "se lf"]},
    }
    return tokenizers.HuggingFace(json.dumps(content).encode())


@pytest.mark.parametrize(
    "make", [tokenizers.Bytes, lambda: tokenizers.SentencePiece.train([SOURCE], 400), byte_level_bpe]
)
def test_tokenizers_lose_nothing_and_count_bytes(make):
    tokenizer, rng = make(), random.Random(0)
    alphabet = [
        " ",
        "  ",
        "\n",
        "\t",
        "\r",
        "\0",
        "self",
        "\u2581",
        "\ufb01",
        "é",
        "😀",
        "<s>",
        "<0x41>",
        "<|endoftext|>",
    ]
    samples = ["".join(rng.choices(alphabet, k=rng.randrange(30))) for _ in range(200)]
    for sample, tokens in zip(samples, tokenizer.encode_batch(samples), strict=True):
        assert tokenizer.decode(tokens) == sample
        assert tokenizer.encode(sample).tolist() == tokens.tolist()  # alone, it needs no threads
        assert tokenizer.byte_lengths[tokens].sum() == len(sample.encode())
        assert tokenizer.separator not in tokens


@pytest.mark.parametrize("make", [lambda: tokenizers.SentencePiece.train([SOURCE], 400), byte_level_bpe])
def test_decoding_quickly_gives_the_text_that_the_library_does(make):
    tokenizer, rng = make(), np.random.default_rng(0)
    samples = [tokenizer.encode(" a\u2581é 😀\n<s>"), *np.arange(tokenizer.vocab_size)[:, None]]
    for tokens in [*samples, *rng.integers(tokenizer.vocab_size, size=(2000, 3))]:
        assert tokenizer.decode_quickly(tokens).lstrip() == tokenizer.decode(tokens).lstrip()


def test_sentencepiece_learns_from_a_text_that_is_one_long_line():
    tokenizer = tokenizers.SentencePiece.train([SOURCE.replace("\n", " ")], 400)
    assert len(tokenizer.encode(" self")) == 1


def test_documents_come_back_whole_and_in_one_split(config):
    data = prepare.prepare(config)
    assert texts(data, "validation") == DOCUMENTS[1::10]
    assert texts(data, "train") == [d for number, d in enumerate(DOCUMENTS) if number % 10 != 1]


def test_the_tokenizer_never_sees_held_out_text(config):
    before = prepare.prepare(config)
    Path(config.path).write_text(
        Path(config.path).read_text().replace(json.dumps(DOCUMENTS[1]), json.dumps("zq" * 9999))
    )
    after = prepare.prepare(config)
    assert after.hash != before.hash
    np.testing.assert_array_equal(after.splits["train"].tokens, before.splits["train"].tokens)


def test_the_work_is_done_once_and_gives_the_same_anywhere(config, tmp_path, monkeypatch):
    first = prepare.prepare(config)
    assert prepare.prepare(dataclasses.replace(config, cache_dir=str(tmp_path / "other"))).hash == first.hash
    monkeypatch.setattr(shards, "scan", None)
    assert (
        prepare.prepare(config).folder
        == prepare.prepare(DataConfig(str(first.folder))).folder
        == first.folder
    )


def test_a_lone_document_gives_up_its_end(tmp_path):
    (tmp_path / "a.txt").write_text(SOURCE)
    data = prepare.prepare(DataConfig(str(tmp_path / "a.txt"), tokenizer="bytes", hold_out_every=2))
    assert texts(data, "train")[0] + texts(data, "validation")[0] == SOURCE
    assert len(texts(data, "validation")[0]) == len(SOURCE) // 2


def test_a_supplied_tokenizer_and_validation_set(config, tmp_path):
    (tmp_path / "b.txt").write_text("held out")
    model = prepare.prepare(config).folder / "tokenizer.model"
    data = prepare.prepare(
        dataclasses.replace(config, tokenizer=str(model), validation_path=str(tmp_path / "b.txt"))
    )
    assert (texts(data, "train"), texts(data, "validation")) == (DOCUMENTS, ["held out"])
    assert data.tokenizer.content == model.read_bytes()


def test_a_corpus_and_its_cache_may_be_in_a_bucket(monkeypatch):
    pytest.importorskip("moto"), pytest.importorskip("s3fs")
    with bucket.served(monkeypatch):
        storage.path("s3://texts").mkdir()
        (corpus := storage.path("s3://texts/corpus/a.jsonl.gz")).write_bytes(packed(DOCUMENTS))
        config = DataConfig("s3://texts/corpus/*.gz", tokenizer="bytes", cache_dir="s3://texts/cache")
        data = prepare.prepare(config)
        assert texts(data, "validation") == DOCUMENTS[1::10]
        assert str(data.folder).startswith(config.cache_dir)
        assert texts(data, "train") == [d for number, d in enumerate(DOCUMENTS) if number % 10 != 1]
        assert prepare.prepare(config).folder == data.folder
        corpus.write_bytes(packed(DOCUMENTS[::-1]))  # of the same size, and within a second
        assert texts(prepare.prepare(config), "validation") == DOCUMENTS[::-1][1::10]


def test_offsets_pass_2_to_the_32(tmp_path, monkeypatch):
    monkeypatch.setattr(dataset.Dataset, "_check", lambda self: None)  # which would read 8 GB
    folder = storage.path(tmp_path / "set")
    with create(folder, tokenizers.Bytes()) as writer:
        writer.start_record("train")
        writer.sizes["train"]["tokens"] = 2**32 + 5  # as if written; the file gets a hole of that size below
        writer.start_record("train")
        writer.extend_record("train", tokens=np.array([7, 8, 9]))
    with (tmp_path / "set/train.tokens.bin").open("wb") as file:
        file.seek(2 * (2**32 + 5))
        file.write(np.array([7, 8, 9], "<u2").tobytes())
    split = dataset.Dataset(folder).splits["train"]
    assert split.tokens[split.offsets[1] : split.offsets[2]].tolist() == [7, 8, 9]


@pytest.mark.parametrize(
    ("content", "change", "message"),
    [
        (None, {"path": "no/such/*.txt"}, "does not exist"),
        ("", {}, "the corpus is empty"),
        ('{"text": " "}', {}, "the corpus is empty"),
        ('{"text": "too short for so many merges"}', {}, "cannot learn data.vocab_size=400"),
        ('{"text": "a"}\n{"text": "b"}\nbroken', {"tokenizer": "bytes", "vocab_size": None}, "line 3"),
        (None, {"tokenizer": "bytes"}, "the tokenizer has 257"),
        (None, {"tokenizer": "byte"}, "is not sentencepiece, bytes"),
        (None, {"tokenizer": __file__}, "not a SentencePiece tokenizer"),
    ],
)
def test_bad_input_is_explained_and_leaves_nothing_behind(config, content, change, message):
    if content is not None:
        Path(config.path).write_text(content)
    with pytest.raises(UserError, match=message):
        prepare.prepare(dataclasses.replace(config, **change))
    assert not left(config)


@pytest.mark.parametrize(
    "name", ["train.tokens.bin", "validation.offsets.bin", "train.prints", "tokenizer.model"]
)
@pytest.mark.parametrize("always_checked", [0, 1 << 28])
def test_one_changed_bit_is_seen(config, monkeypatch, name, always_checked):
    monkeypatch.setattr(dataset, "_ALWAYS_CHECKED", always_checked)
    path = Path(prepare.prepare(config).folder, name)
    before, content = path.stat(), bytearray(path.read_bytes())
    content[9] ^= 1
    path.write_bytes(content)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    with pytest.raises(UserError, match="is damaged"):
        prepare.prepare(config)


def test_a_cut_or_newer_set_is_refused(config):
    folder = prepare.prepare(config).folder
    (folder / "train.tokens.bin").write_bytes(b"ab")
    with pytest.raises(UserError, match="cut short"):
        dataset.Dataset(folder)
    (folder / dataset.MANIFEST).write_text('{"format": 99}')
    with pytest.raises(UserError, match="upgrade"):
        dataset.Dataset(folder)


@pytest.mark.parametrize("room", [100, 30_000], ids=["fingerprints", "tokens"])
def test_a_full_disk_gets_one_message_and_leaves_nothing(config, room):
    config = dataclasses.replace(config, tokenizer="bytes", vocab_size=None)
    message = f"^cannot write {config.cache_dir}.*: File too large. Make room, and try again$"
    with processes.no_room(room), pytest.raises(OSError, match=message):
        prepare.prepare(config)
    assert not left(config)
    assert texts(prepare.prepare(config), "validation") == DOCUMENTS[1::10]


@pytest.mark.system
def test_what_a_kill_leaves_is_removed_by_the_retry(config):
    kill = "import os, pe_jax.data.prepared.writer as w; w.Writer.finish = lambda *_: os.kill(os.getpid(), 9)"
    settings = f"data.path={config.path}", f"data.cache_dir={config.cache_dir}", "data.tokenizer=bytes"
    processes.finish(processes.start("prepare", *settings, before=kill), -9)
    assert list(Path(config.cache_dir).rglob("train.tokens.bin"))
    data = prepare.prepare(dataclasses.replace(config, tokenizer="bytes", vocab_size=None))
    assert left(config) == [Path(data.folder)]
    assert texts(data, "validation") == DOCUMENTS[1::10]


@pytest.mark.parametrize("stage", ["scan", "tokenise"])
def test_a_file_that_changes_while_it_is_prepared_is_refused(config, monkeypatch, stage):
    run = getattr(shards, stage)

    def and_then_edit(*arguments):
        results = run(*arguments)
        Path(config.path).write_text('{"text": "another"}')
        return results

    config = dataclasses.replace(config, tokenizer="bytes", vocab_size=None)
    monkeypatch.setattr(shards, stage, and_then_edit)
    with pytest.raises(UserError, match=r"a\.jsonl changed while it was being prepared"):
        prepare.prepare(config)
    assert not left(config)
