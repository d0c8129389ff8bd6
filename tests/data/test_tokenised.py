"""Ids, however they are stored, prepare to the very set that their text does."""

import gzip
import io
import json
import pickle
import random
import shutil
import struct
from pathlib import Path

import numpy as np
import pytest

from pe_jax import storage
from pe_jax.data import prepare, tokenizers
from pe_jax.data.config import DataConfig
from pe_jax.data.prepared import dataset, mixture, views
from pe_jax.data.readers import tokenised
from pe_jax.errors import RunError, UserError
from tests import bucket, toys
from tests.data.test_corpus import LFS_POINTER
from tests.data.test_splits import marked, texts

DOCUMENTS = [f"{each} é" for each in marked(24, random.Random(0))]
END = tokenizers.Bytes.separator


def ids(documents):
    return [list(each.encode()) for each in documents]


def flat(documents, dtype="<u2"):
    """As nanoGPT writes them: each with the separator after it."""
    return np.array([token for each in ids(documents) for token in [*each, END]], dtype).tobytes()


def lines(path, records):
    path.write_text("\n".join(map(json.dumps, records)))


def table(path, documents):
    arrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    rows = arrow.table({"id": list(range(len(documents))), "input_ids": ids(documents)})
    if path.suffix == ".parquet":
        return parquet.write_table(rows, path, row_group_size=5)
    with (arrow.ipc.new_stream if path.suffix == ".arrow" else arrow.ipc.new_file)(path, rows.schema) as file:
        return file.write_table(rows, max_chunksize=5)


def with_header(path, documents):
    """As llm.c writes them: the separator comes first."""
    tokens = np.array([token for each in ids(documents) for token in [END, *each]], "<u2")
    path.write_bytes(np.array([20240520, 1, len(tokens), *[0] * 253], "<i4").tobytes() + tokens.tobytes())


def megatron(path, documents, dtype="<u2", end=()):
    """As its IndexedDatasetBuilder writes them, here with two sequences to a document."""
    sequences = [part for each in ids(documents) for part in (each[:9], [*each[9:], *end])]
    path.write_bytes(b"".join(np.array(each, dtype).tobytes() for each in sequences))
    lengths, edges = np.array(list(map(len, sequences)), "<i4"), np.arange(0, len(sequences) + 1, 2)
    places = (np.cumsum(lengths) - lengths) * np.dtype(dtype).itemsize
    header = b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, {"<u2": 8, "<i4": 4}[dtype], len(lengths), len(edges))
    path.with_suffix(".idx").write_bytes(header + lengths.tobytes() + places.tobytes() + edges.tobytes())


def saved(array):
    np.save(file := io.BytesIO(), array)
    return file.getvalue()


FORMS = {
    "text_document.bin": megatron,
    "ended_text_document.bin": lambda path, own: megatron(path, own, "<i4", [END]),
    "saved.bin": lambda path, own: path.write_bytes(saved(np.frombuffer(flat(own), "<u2"))),
    "saved.npy": lambda path, own: path.write_bytes(saved(np.frombuffer(flat(own, ">i8"), ">i8"))),
    "labelled.jsonl": lambda path, own: lines(
        path,
        (
            {"input_ids": [*x, 0], "attention_mask": [*[1] * len(x), 0], "labels": [-100, *x[1:], -100]}
            for x in ids(own)
        ),
    ),
    "16.bin": lambda path, own: path.write_bytes(flat(own)),
    "32.BIN": lambda path, own: path.write_bytes(flat(own, "<u4")),
    "64.bin": lambda path, own: path.write_bytes(flat(own, "<i8")),
    "0.bin": with_header,
    "0.bin.gz": lambda path, own: path.write_bytes(gzip.compress(flat(own))),
    "rows.jsonl": lambda path, own: lines(path, ({"input_ids": each} for each in ids(own))),
    "packed.jsonl": lambda path, own: lines(path, [{"text": np.frombuffer(flat(own), "<u2").tolist()}]),
    "padded.jsonl": lambda path, own: lines(
        path, ({"input_ids": [0, *x, 0], "attention_mask": [0, *[1] * len(x), 0]} for x in ids(own))
    ),
    **dict.fromkeys(["0.parquet", "0.arrow", "0.feather"], table),
}


def prepared(path, **keys):
    return prepare.prepare(DataConfig(str(path), **{"tokenizer": "bytes"} | keys))


def raw(folder, **splits):
    (folder := folder / "raw").mkdir()
    for name, own in splits.items():
        lines(folder / f"{name}.jsonl", ({"text": each} for each in own))
    return prepared(folder)


def assert_same(found, expected):
    assert found.hash == expected.hash
    for name, split in expected.splits.items():
        np.testing.assert_array_equal(np.asarray(found.splits[name].tokens), split.tokens)
        assert bytes(found.splits[name].fingerprints()) == bytes(split.fingerprints())


@pytest.mark.parametrize("form", FORMS)
def test_each_form_gives_the_set_of_its_text(form, tmp_path):
    FORMS[form](tmp_path / form, DOCUMENTS)
    assert_same(prepared(tmp_path / form), raw(tmp_path, all=DOCUMENTS))


@pytest.mark.parametrize("block", [1 << 20, 700])
def test_nanogpts_folder_is_mapped_with_its_splits_and_no_copy(block, tmp_path, monkeypatch):
    monkeypatch.setattr(tokenised, "_BLOCK", block)
    (folder := tmp_path / "books").mkdir()
    train, val = [*DOCUMENTS[:9], DOCUMENTS[-1].upper(), *DOCUMENTS[9:20]], DOCUMENTS[20:]
    for name, content in {
        "train.bin": flat(train),
        "val.bin": flat(val),
        "input.txt": b"x",
        "prepare.py": b"y",
    }.items():
        (folder / name).write_bytes(content)
    found = prepared(folder)
    assert texts(found.splits["train"], found.tokenizer) == DOCUMENTS[:20]
    assert texts(found.splits["validation"], found.tokenizer) == val
    assert found.hash == raw(tmp_path, train=train, val=val).hash
    assert not list(found.folder.glob("*.tokens.bin"))


@pytest.mark.parametrize("block", [1 << 20, 700, len(ids(DOCUMENTS)[0])])
def test_megatrons_pairs_are_found_by_folder_or_prefix(block, tmp_path, monkeypatch):
    monkeypatch.setattr(tokenised, "_BLOCK", block)
    (folder := tmp_path / "pairs").mkdir()
    megatron(folder / "train_text_document.bin", DOCUMENTS[:20])
    megatron(folder / "valid_text_document.bin", DOCUMENTS[20:])
    found = prepared(folder)
    assert texts(found.splits["train"], found.tokenizer) == DOCUMENTS[:20]
    assert texts(found.splits["validation"], found.tokenizer) == DOCUMENTS[20:]
    alone = prepared(folder / "train_text_document")
    assert texts(alone.splits["validation"], alone.tokenizer) == DOCUMENTS[1:20:10]
    assert prepared(folder / "train_text_document.idx").hash == alone.hash


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda index: index[:-8], "its size is not what its header says"),
        (lambda index: b"TNTIDX\0\0" + index[8:], "not an index in Megatron's mmap format"),
        (lambda index: index[:17] + b"\7" + index[18:], "is not of token ids"),
        (lambda index: index[:34] + b"\1" + index[35:], "do not follow each other"),
        (lambda index: index[:-8] + b"\xff" * 8, "do not follow each other"),
        (lambda index: LFS_POINTER, r"a\.idx is a Git LFS pointer"),
    ],
)
def test_a_bad_megatron_index_is_refused(damage, message, tmp_path):
    megatron(tmp_path / "a.bin", DOCUMENTS)
    prepared(tmp_path)
    (tmp_path / "a.idx").write_bytes(damage((tmp_path / "a.idx").read_bytes()))
    with pytest.raises(UserError, match=message):
        prepared(tmp_path)


def test_each_row_of_a_saved_matrix_is_a_document(tmp_path):
    rows = [document[:500].encode("ascii", "replace").decode() for document in DOCUMENTS]
    np.save(tmp_path / "a.npy", np.array(ids(rows), np.int32))
    assert_same(prepared(tmp_path / "a.npy"), raw(tmp_path, all=rows))


@pytest.mark.parametrize("always_checked", [0, 1 << 28])
@pytest.mark.parametrize("change", ["one id", "shorter", "replaced", "touched"])
def test_an_open_set_never_gives_other_ids_than_it_began_with(change, always_checked, tmp_path, monkeypatch):
    monkeypatch.setattr(dataset, "_ALWAYS_CHECKED", always_checked)
    (path := tmp_path / "a.bin").write_bytes(content := flat(DOCUMENTS))
    before = np.asarray(prepared(path).splits["train"].tokens)
    tokens = prepared(path).splits["train"].tokens
    if change == "replaced":
        path.unlink()
    written = {"one id": content[:-9] + b"\1" + content[-8:], "touched": content}
    path.write_bytes(written.get(change, content[:100]))
    if change in ("replaced", "touched"):
        np.testing.assert_array_equal(np.asarray(tokens), before)
    else:
        with pytest.raises(RunError, match=r"a\.bin has changed"):
            np.asarray(tokens)


def test_one_document_gives_its_end(tmp_path):
    (tmp_path / "a.bin").write_bytes(flat(DOCUMENTS[:1])[:-2])
    found, whole = prepared(tmp_path / "a.bin").splits, ids(DOCUMENTS)[0]
    cut = len(whole) - len(whole) // 10
    assert [found[x].record(0).tolist() for x in ("train", "validation")] == [
        [END, *whole[:cut]],
        [END, *whole[cut:]],
    ]


def test_documents_may_end_with_another_token_than_opens_them(tmp_path):
    words = {"type": "WordLevel", "vocab": {"a": 0, "b": 1, "<s>": 2, "</s>": 3}, "unk_token": "a"}
    made = pytest.importorskip("tokenizers").Tokenizer.from_str(json.dumps({"model": words}))
    made.add_special_tokens(["<s>", "</s>"])
    made.save(str(tmp_path / "tokenizer.json"))
    np.array([1, 1, 3, 2, 0, 1, 3, 1, 0, 3], "<u2").tofile(tmp_path / "a.bin")
    found = prepared(tmp_path / "a.bin", tokenizer=str(tmp_path / "tokenizer.json")).splits
    assert [found[x].tokens[:].tolist() for x in ("train", "validation")] == [[2, 1, 1, 2, 1, 0], [2, 0, 1]]


def test_a_change_to_a_mapped_file_is_seen(tmp_path):
    (path := tmp_path / "a.bin").write_bytes(flat(DOCUMENTS))
    before = prepared(path)
    with path.open("r+b") as file:
        file.write(b"?")
    with pytest.raises(UserError, match=r"is damaged, as .*a\.bin does not match"):
        dataset.Dataset(before.folder)
    after = prepared(path)
    assert after.hash != before.hash
    (starts := Path(after.folder, "train.starts.bin")).write_bytes(starts.read_bytes()[::-1])
    with pytest.raises(UserError, match="is damaged"):
        prepared(path)
    path.unlink()
    with pytest.raises(UserError, match=r"a\.bin is missing"):
        dataset.Dataset(before.folder)


def test_a_stored_set_of_this_format_opens(tmp_path):
    found = dataset.Dataset(
        storage.path(shutil.copytree(Path(__file__).parent / "format-2", tmp_path / "set"))
    )
    assert found.manifest["format"] == dataset.MAPPED
    assert texts(found.splits["train"], found.tokenizer) == ["the tide", "a gull"]


def test_ids_and_the_sets_of_a_mixture_may_be_in_a_bucket(tmp_path, monkeypatch):
    """A set there holds its own tokens, as another machine does not have the local file."""
    pytest.importorskip("moto"), pytest.importorskip("s3fs")
    (tmp_path / "a.bin").write_bytes(flat(DOCUMENTS[:12]))
    with bucket.served(monkeypatch):
        storage.path("s3://ids").mkdir()
        storage.path("s3://ids/b.bin").write_bytes(flat(DOCUMENTS[12:]))
        paths = f"data.path=[{tmp_path}/a.bin,s3://ids/b.bin]"
        made = toys.task(paths, "data.tokenizer=bytes", "data.cache_dir=s3://ids/cache").dataset
        (tmp_path / "a.bin").unlink()
        found = mixture.reopened(made.prepared)
    assert texts(found.splits["validation"], found.tokenizer) == [DOCUMENTS[n] for n in (1, 11, 13, 23)]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        (
            "a.bin",
            np.array([5, 6, 257], "<u2").tobytes(),
            r"a\.bin: token 3 has the id 257, outside .* 0 to 256",
        ),
        ("a.bin", np.array([5, 300], "<u4").tobytes(), "token 2 has the id 300"),
        ("a.bin", b"a\0b\0c", "is cut short"),
        ("a.bin", b"", "the corpus is empty"),
        (
            "a.bin",
            np.array([20240520, 1, 9, *[0] * 254], "<i4").tobytes(),
            "has 2 ids, and its header says 9",
        ),
        ("a.jsonl", b'{"input_ids": [1]}\n{"input_ids": [1, -100]}', "line 2: token 2 has the id -100"),
        ("a.jsonl", b'{"input_ids": [1, 2.5]}', "line 1: expected a list of whole numbers"),
        ("a.jsonl", b'{"input_ids": [[1, 2]]}', "line 1: expected a list of whole numbers"),
        ("a.jsonl", b'{"input_ids": [1, 2], "attention_mask": [1]}', "another length"),
        ("a.jsonl", b'{"ids": [1]}', r"set data.text_field to one of \['ids'\]"),
        ("a.bin", LFS_POINTER, "is a Git LFS pointer"),
        ("a.bin", saved(np.ones(4)), "NumPy array of float64"),
        ("a.bin", saved(np.arange(9))[:-8], "has 8 ids, and its header says 9"),
        ("a.bin", saved(np.ones((2, 3), int).T), "Fortran order"),
        ("a.bin", saved(np.arange(9))[:20], "damaged NumPy header"),
        *(("a.bin", pickle.dumps([1] * 99, protocol), "it is a pickle") for protocol in (2, 3, 4, 5)),
        ("a.bin", b"PK\3\4" + bytes(60), "it is a zip archive"),
        ("a.bin", gzip.compress(b"a\0", mtime=0), "it is compressed"),
        ("a.bin", DOCUMENTS[0].encode(), "it is text"),
        ("a.jsonl", b'{"input_ids": [1, 2, 3], "labels": [-100, -100, 3]}', "line 1: 'labels' masks"),
        ("a.jsonl", b'{"input_ids": [1, 2, 3], "labels": [7, 8]}', "line 1: 'labels' masks or replaces"),
        ("a.jsonl", b'{"text": "a", "input_ids": [1, 2], "labels": [1, -100]}', "'labels' masks"),
        ("a.jsonl", b'{"input_ids": [1, 2], "completion_mask": [false, false]}', "'completion_mask' masks"),
        ("a.arrow", b"ARROW1 and no more", r"cannot read .*a\.arrow|needs pyarrow"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_ids_are_refused(name, content, message, tmp_path):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(UserError, match=message):
        prepared(tmp_path / name)


def test_16_bit_ids_are_not_those_of_a_larger_tokenizer(tmp_path):
    library = pytest.importorskip("tokenizers")
    made = library.Tokenizer(library.models.WordLevel({f"w{n}": n for n in range(70_000)}, "w0"))
    made.add_special_tokens(["<|endoftext|>"])
    made.save(tokenizer := str(tmp_path / "tokenizer.json"))
    np.arange(1000, 2000, dtype="<u2").tofile(tmp_path / "a.bin")
    with pytest.raises(UserError, match="16-bit ids, which cannot hold the tokenizer's 70,001"):
        prepared(tmp_path / "a.bin", tokenizer=tokenizer)


def test_a_saved_array_may_be_too_narrow_for_the_separator(tmp_path):
    np.save(tmp_path / "a.npy", np.array(ids(DOCUMENTS)[0], np.uint8))
    assert prepared(tmp_path / "a.npy").splits["train"].record(0)[:9].tolist() == [
        END,
        *ids(DOCUMENTS)[0][:8],
    ]


def test_ids_need_their_tokenizer(tmp_path):
    (tmp_path / "a.bin").write_bytes(flat(DOCUMENTS))
    with pytest.raises(UserError, match=r"token ids: set data\.tokenizer"):
        prepared(tmp_path / "a.bin", tokenizer="sentencepiece")


@pytest.mark.peer
def test_what_the_datasets_library_saves(tmp_path):
    library = pytest.importorskip("datasets")
    splits = {"train": DOCUMENTS[:20], "validation": DOCUMENTS[20:]}
    whole = library.DatasetDict(
        {name: library.Dataset.from_dict({"input_ids": ids(x)}) for name, x in splits.items()}
    )
    whole.save_to_disk(tmp_path / "saved")
    library.load_from_disk(tmp_path / "saved").map(
        lambda row: {"input_ids": [1]}
    )  # which leaves a cache there
    assert_same(prepared(tmp_path / "saved"), raw(tmp_path, **splits))


def test_the_hubs_pairs_are_those_of_aligned_files(tmp_path):
    pairs = {"train": [(f"one {n}", f"eins {n} ä") for n in range(9)], "validation": [("two", "zwei")]}
    for folder in ("hub", "flat"):
        (tmp_path / folder).mkdir()
    for split, own in pairs.items():
        for language, sides in zip(("en", "de"), zip(*own, strict=True), strict=True):
            (tmp_path / f"{split}.{language}").write_text("\n".join(sides))
        records = [{"de": de, "en": en} for en, de in [*own, ("blank", None)]]
        lines(tmp_path / f"hub/{split}.jsonl", ({"translation": each} for each in records))
        lines(tmp_path / f"flat/{split}.jsonl", records)

    def task(path, *settings):
        return toys.task(
            "task=translation", "data.tokenizer=bytes", f"data.path={tmp_path / path}", *settings
        )

    expected = task("train", f"data.validation_path={tmp_path}/validation").dataset
    assert task("hub").dataset.hash == task("flat/*.jsonl").dataset.hash == expected.hash
    assert task("hub", "task.source=de", "task.target=en").dataset.splits["validation"].written == ["two"]
    assert task("hub").held_out(str(tmp_path / "hub"), expected.tokenizer).written == ["zwei"]
    with pytest.raises(UserError, match=r"line 1: no 'fr' field; set task.target to one of \['de', 'en'\]"):
        _ = task("hub", "task.target=fr").dataset


def test_a_view_is_the_array_that_it_stands_for():
    rng = np.random.default_rng(0)
    parts = [rng.integers(9, size=size) for size in (7, 0, 1, 30)]
    source, starts, sizes = np.concatenate(parts), rng.integers(30, size=9), rng.integers(1, 8, size=9)
    offsets, runs = (
        np.append(0, np.cumsum(sizes)),
        [source[a : a + n] for a, n in zip(starts, sizes, strict=True)],
    )
    for view, array in [
        (chain := views.Chain(parts), source),
        (views.Records(chain, starts, offsets), np.concatenate(runs)),
        (views.Records(chain, starts, offsets, 99), np.concatenate([[99, *run[:-1]] for run in runs])),
    ]:
        for start, stop in rng.integers(-3, len(array) + 3, size=(200, 2)):
            np.testing.assert_array_equal(view[start:stop], array[start:stop])
        np.testing.assert_array_equal(view[places := np.arange(9, 90) % len(array)], array[places])
