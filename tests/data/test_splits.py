"""No document is on both sides of a split. The oracle is a mark that each document carries, read back from tokens."""

import gzip
import json
import random
import re
import shutil
import textwrap
import unicodedata

import numpy as np
import pytest
from etils import epath

from pe_jax.data import prepare
from pe_jax.data.config import DataConfig
from pe_jax.data.prepared import content, dataset, fingerprints
from pe_jax.data.prepared.writer import Piece, create
from pe_jax.data.readers import labelled, split_names
from pe_jax.errors import UserError
from tests import toys


def words(rng, count):
    return " ".join("".join(rng.choices("abcdefghij", k=rng.randint(2, 7))) for _ in range(count))


def marked(count, rng):
    """Each has its mark all through it, so that a part of it has the mark too."""
    return [
        " ".join(f"{words(rng, 10)} l'été {words(rng, 9)} MARK{n}X" for _ in range(rng.randint(12, 20)))
        for n in range(count)
    ]


def texts(split, tokenizer):
    return [tokenizer.decode(split.record(n)) for n in range(len(split))]


def marks(data):
    return {
        name: set(map(int, re.findall(r"(?i)MARK(\d+)X", " ".join(texts(split, data.tokenizer)))))
        for name, split in data.splits.items()
    }


def save(path, documents, rng=None):
    """As JSON Lines in one file, or each in a file of its own."""
    path.parent.mkdir(parents=True, exist_ok=True)
    if rng and rng.random() < 0.5:
        lines = "".join(json.dumps({"text": each}) + "\n" for each in documents)
        path.with_name(f"{path.name}.jsonl.gz").write_bytes(gzip.compress(lines.encode()))
        return
    for number, each in enumerate(documents):
        encoding = rng.choice(["utf-8", "utf-8-sig", "utf-16"]) if rng else "utf-8"
        path.with_name(f"{path.name}-{number:02}.txt").write_text(each, encoding)


def prepared(path, **keys):
    return prepare.prepare(DataConfig(str(path), tokenizer="bytes", **keys))


COPIES = [
    lambda text, rng: text,
    lambda text, rng: textwrap.fill(text, 60).replace("\n", "\r\n"),
    lambda text, rng: text.upper(),
    lambda text, rng: unicodedata.normalize("NFD", text).replace("'", "\u2019").replace(" ", "\xa0"),
    lambda text, rng: f"A new title\n\n{text}\n\nThe end",
    lambda text, rng: text[rng.randrange(300) : -rng.randint(1, 300)],
]
LAYOUTS = [
    ("wiki.train", "wiki.valid", "wiki.test"),
    ("train/a", "dev/a", "test/a"),
    ("data/train-00000-of-00002", "data/validation-00000-of-00001", "data/test-00000-of-00001"),
    ("en/Training_set/x", "en/Val/x", "en/Testing/x"),
    ("00", "val", "test"),
]


@pytest.mark.parametrize("seed", range(40))
def test_planted_copies_never_cross_the_split(tmp_path, seed):
    rng, root, keys = random.Random(seed), tmp_path / "corpus", {}
    documents, published = marked(rng.randint(9, 20), rng), seed % 2
    if published:
        names, groups = rng.choice(LAYOUTS), [documents[4:], documents[:2], documents[2:4]]
    elif seed % 4:
        names, groups = ("a", "../given/a"), [documents[2:], documents[:2]]
        keys = {"validation_path": str(tmp_path / "given")}
    else:
        names, groups, keys = ("a",), [documents], {"hold_out_every": rng.randint(2, 5)}
    root.mkdir()
    groups[0] = groups[0] + [rng.choice(COPIES)(each, rng) for each in rng.choices(documents, k=12)]
    rng.shuffle(groups[0])
    for name, own in zip(names, groups, strict=True):
        save(root / name, own, rng)
    (root / "README.md").write_text("MARK99X")

    found = marks(prepared(root, **keys))
    assert sorted(n for own in found.values() for n in own) == list(range(len(documents)))  # each in just one
    if "hold_out_every" not in keys:
        assert (found["validation"], found.get("test", {2, 3})) == ({0, 1}, {2, 3})


@pytest.mark.parametrize("seed", range(6))
def test_planted_rows_and_pairs_never_cross_it_either(tmp_path, seed):
    rng = random.Random(seed)
    rows = [f"{words(rng, 3)} MARK{n}X {words(rng, 3)}" for n in range(40)]
    copies = [
        " ".join(each.split()[rng.randint(0, 3) : rng.randint(4, 7)]) for each in rng.choices(rows[2:], k=60)
    ]
    train = rng.sample(every := [*rows, *copies, f"And {rows[1]}"], len(every))
    for name, own in {"train": train, "dev": rows[:2]}.items():
        (tmp_path / f"{name}.tsv").write_text("sentence\tlabel\n" + "".join(f"{each}\t1\n" for each in own))
    found = marks(toys.task("task=glue", f"data.path={tmp_path}", "data.tokenizer=bytes").dataset)
    assert sorted(n for own in found.values() for n in own) == list(range(40))
    assert found["dev"] == {0, 1}
    assert len(found["validation"]) in (3, 4)  # a tenth, less any that a dev row is in

    for name, own in {"train": rng.sample(rows * 3, 120), "val": rows[:2]}.items():
        for language in ("en", "de"):
            (tmp_path / f"{name}.{language}").write_text("\n".join(own))
    settings = [f"data.validation_path={tmp_path}/val"] * (seed % 2)
    found = marks(
        toys.task(
            "task=translation", f"data.path={tmp_path}/train", "data.tokenizer=bytes", *settings
        ).dataset
    )
    assert sorted([*found["train"], *found["validation"]]) == list(range(40))
    assert len(found["validation"]) == (2 if settings else 4)


def test_copies_that_do_not_cross_and_a_short_licence_leave_the_split_as_it_was(tmp_path):
    licence = words(rng := random.Random(0), 40)
    documents = [f"{each} {licence}" for each in marked(12, rng)]
    documents[3] = documents[0]
    save(tmp_path / "a", documents)
    data = prepared(tmp_path)
    assert texts(data.splits["validation"], data.tokenizer) == documents[1::10]
    assert len(data.splits["train"]) == 10


@pytest.mark.parametrize(
    ("settings", "digest"),
    [
        (("data.tokenizer=bytes", "data.path=books/1[03]*"), "578641178b"),
        (("genome", "data.path=genome"), "0795daf724"),
    ],
)
def test_a_clean_corpus_has_the_hash_that_release_1_gave_it(data_dir, monkeypatch, settings, digest):
    monkeypatch.chdir(data_dir)
    assert toys.task(*settings).dataset.hash.startswith(digest)


def test_one_chorale_of_the_published_test_split_has_a_fifth_in_training(data_dir):
    task = toys.task("task=jsb", f"data.path={data_dir}/jsb")
    assert [len(task.dataset.splits[name]) for name in ("train", "validation", "test")] == [229, 76, 76]
    resumed = toys.task("task=jsb", f"data.path={data_dir}/jsb")
    resumed.stored_data = {
        "hash": "573d0e5a676215f9420b7833fc48d5a989b734b788ab71c88c4b14f4f372f926"
    }  # as releases 1 and 2 gave it
    assert resumed.dataset.hash == resumed.stored_data["hash"]
    assert [len(resumed.dataset.splits[name]) for name in ("train", "validation", "test")] == [229, 76, 76]


def test_a_validation_path_that_is_partly_in_training_is_not_scored(tmp_path):
    first, second, third = marked(3, random.Random(0))
    save(tmp_path / "corpus/a", [first + second])
    save(tmp_path / "given/a", [first[:1000] + third])
    with pytest.raises(UserError, match="nothing for the validation split"):
        prepared(tmp_path / "corpus", validation_path=str(tmp_path / "given"))


def test_one_document_and_its_copies_are_a_lone_document(tmp_path):
    (document,) = marked(1, random.Random(0))
    save(tmp_path / "one/a", [document])
    save(tmp_path / "many/a", [document[100:], document, document])
    assert prepared(tmp_path / "many").hash == prepared(tmp_path / "one").hash
    save(tmp_path / "twice/a", [document * 2])
    with pytest.raises(UserError, match="cannot be held out: it repeats what comes before"):
        prepared(tmp_path / "twice")
    with pytest.raises(UserError, match="nothing for the train split"):
        prepared(tmp_path / "one", validation_path=str(tmp_path / "many"))


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        ("c4-train.00000-of-01024.json.gz c4-validation.00000-of-00008.json.gz", [0, 1]),
        ("en_ewt-ud-dev.conllu en_ewt-ud-test.conllu en_ewt-ud-train.conllu.gz", [1, 2, 0]),
        ("ptb.test ptb.train ptb.valid", [2, 0, 1]),
        ("train/00.jsonl.zst train/test-pilot.txt val.jsonl.zst", [0, 0, 1]),
        ("00.txt 01.txt test.txt", [0, 0, 2]),
        ("eval.jsonl train.jsonl", [1, 0]),
        ("evaluation/a.txt held-out/a.txt hold_out/a.txt train/a.txt", [1, 1, 1, 0]),
        ("dev.txt eval.txt train.txt", [1, 2, 0]),
        ("eval.txt test.txt train.txt", [1, 2, 0]),
        ("00.jsonl 01.jsonl holdout.jsonl", [0, 0, 1]),
        ("newsTest.txt newsTrain.txt", [2, 0]),
        ("testdata.json traindata.json", [2, 0]),
        ("eng.testa eng.train", [2, 0]),
        ("a-fair-evaluation.txt emma.txt medieval.txt", None),
        ("train-0.parquet train-1.parquet", None),
        ("emma.txt the-great-train-robbery.txt the-test-pilot.txt contest.txt", None),
        ("model.py test.py train.py tests/a.py", None),
    ],
)
def test_names_that_say_a_split(names, expected):
    assert split_names.published([epath.Path("/test/set", name) for name in names.split()]) == expected


@pytest.mark.parametrize(
    ("names", "keys", "message"),
    [
        ("wiki.train wiki.valid extra", {}, r"extra-00\.txt is in none"),
        ("train unseen", {}, r"unseen-00\.txt is in none"),
        ("wiki.train wiki.ood", {}, r"wiki\.ood-00\.txt is in none"),
        ("wiki.valid wiki.test", {}, "with no training split"),
        ("train valid", {"hold_out_every": 5}, "hold_out_every cannot apply: .* published validation split"),
    ],
)
def test_published_splits_that_are_ambiguous_are_refused(tmp_path, names, keys, message):
    for name in names.split():
        save(tmp_path / name, [name])
    with pytest.raises(UserError, match=message):
        prepared(tmp_path, **keys)


def test_a_file_in_no_split_may_be_given_for_validation(tmp_path):
    for name, document in zip(("train", "unseen"), marked(2, random.Random(0)), strict=True):
        (tmp_path / f"{name}.txt").write_text(document)
    data = prepared(tmp_path, validation_path=str(tmp_path / "unseen.txt"))
    assert marks(data) == {"train": {0}, "validation": {1}}


def test_with_only_a_published_test_split_validation_comes_from_training(tmp_path):
    documents = marked(5, random.Random(0))
    save(tmp_path / "train", documents[:4])
    save(tmp_path / "test", documents[4:])
    assert marks(data := prepared(tmp_path)) == {"train": {0, 2, 3}, "validation": {1}, "test": {4}}
    assert marks(prepare.prepare_held_out(DataConfig(str(tmp_path)), data.tokenizer)) == {"validation": {4}}


def test_a_set_of_release_1_trains_as_it_did_and_scores_no_copy(tmp_path):
    first, second = marked(2, random.Random(0))
    tokenizer, folder = prepare.tokenizers.Bytes(), epath.Path(tmp_path / "set")
    with create(folder, tokenizer) as writer:
        pieces = [("train", first), ("validation", first), ("validation", second)]
        writer.add_pieces((Piece(x, True, tokenizer.encode(own)) for x, own in pieces), tokenizer.separator)
    manifest = json.loads((folder / dataset.MANIFEST).read_text())
    del manifest["extras"], manifest["separated"]
    (folder / dataset.MANIFEST).write_text(json.dumps(manifest | {"origin": DataConfig().origin("text")}))
    data = prepare.prepare(DataConfig(str(folder)))
    assert (marks(data), data.hash) == ({"train": {0}, "validation": {1}}, manifest["hash"])


def test_fingerprints_do_not_depend_on_how_text_is_cut_and_a_summary_stays_small(monkeypatch):
    documents = marked(30, rng := random.Random(0))
    whole = content.of_texts([each] for each in documents)[0]
    monkeypatch.setattr(fingerprints, "_AT_ONCE", 100)
    assert bytes(content.of_texts(textwrap.wrap(x, rng.randint(9, 300)) for x in documents)[0]) == bytes(
        whole
    )
    monkeypatch.setattr(fingerprints, "SUMMARY", 800)
    few = fingerprints.collect(
        content.scan_texts([f"Title {each}"] for each in documents[:20]), summary=True
    )[0]
    assert len(few.entries) <= 820 < len(whole.entries) * 2 / 3
    assert whole.within(few).tolist() == [True] * 20 + [False] * 10


def test_sst_2s_validation_rows_are_in_no_training_row(data_dir, tmp_path):
    lines = (data_dir / "glue/SST-2/train.tsv").read_text().splitlines(keepends=True)
    (tmp_path / "train.tsv").write_text("".join(lines[:6000]))
    shutil.copy(data_dir / "glue/SST-2/dev.tsv", tmp_path)
    data = toys.task("task=glue", f"data.path={tmp_path}", "data.tokenizer=bytes").dataset
    train = " " + " \n ".join(texts(data.splits["train"], data.tokenizer)) + " "
    assert not [row for row in texts(data.splits["validation"], data.tokenizer) if f" {row} " in train]
    assert np.all(np.array([len(data.splits[x]) for x in ("train", "validation", "dev")]) >= [5000, 300, 872])


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        ("train.csv valid.csv test.csv", {"train": "train.csv", "valid": "valid.csv"}),
        ("train.csv validation.csv", {"train": "train.csv", "dev": "validation.csv"}),
        ("Train.csv Test.csv device.csv", {"train": "Train.csv", "test": "Test.csv"}),
        (
            "reviews_train.tsv reviews_eval.tsv",
            {"train": "reviews_train.tsv", "reviews_eval": "reviews_eval.tsv"},
        ),
        ("train/a.tsv val/a.tsv", {"train": "train/a.tsv", "val": "val/a.tsv"}),
        ("train.tsv dev.tsv dev_ids.tsv original/sts-dev.tsv", {"train": "train.tsv", "dev": "dev.tsv"}),
    ],
)
def test_the_splits_of_labelled_files(tmp_path, names, expected):
    for name in names.split():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    files = labelled.files(str(tmp_path))
    assert {split: str(path.relative_to(tmp_path)) for split, path in files.items()} == expected
