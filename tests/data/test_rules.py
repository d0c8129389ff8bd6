"""A stored run gets the data that it began with. The hashes are those that the code of each release gave."""

import json
import random
import shutil

import numpy as np
import pytest
from PIL import Image

from pe_jax.cli import main
from pe_jax.data import rules
from tests import processes, toys


def _documents(count, seed):
    rng = random.Random(seed)
    return [" ".join(f"{rng.getrandbits(24):x}" for _ in range(200)) for _ in range(count)]


def _lines(documents):
    return "".join(json.dumps({"text": document}) + "\n" for document in documents).encode()


A, B = _documents(13, 0), _documents(4, 1)
CORPORA = {
    "named": {"train.jsonl": _lines(A), "eval.jsonl": _lines(B), "README.md": b"A card."},
    "overlap": {"a.jsonl": _lines([A[0], A[0][:600] + A[1][600:], *A[2:], A[11], A[5]])},
    "lone": {
        "a.txt": "\n".join([*A, *A[3:], *B, *_documents(12, 2), A[0], A[1], _documents(1, 3)[0]]).encode()
    },
    "czech": {"a.txt": "".join(f"Příliš mnoho lidí čeká na nádraží {x[:99]}\n" for x in A).encode("cp1250")},
}


def write(folder, name):
    folder.mkdir(exist_ok=True)
    for file, content in CORPORA[name].items():
        (folder / file).write_bytes(content)


@pytest.mark.parametrize(
    ("name", "digest", "scored"),
    [
        ("named", "1cfbcc9c0796620fc20aab3653ab32233b07ea309fb4247760e3f927e71f1d78", 2),  # release 2
        ("overlap", "c9953be0c1fdfb59dc52746381b8bb52b9193a2c597c7482266d9f952fa20709", 1),  # release 2
        ("lone", "089491a0352cb2712f723f1a8b6b044739007f3d1d05555d812f85de3cf8cb42", 0),  # release 2
        ("czech", "85cefc56d91ee6f66f1d32fb049028acd3551d06a5707317f5f1a4a00983c6e5", 1),  # release 2
        ("named", "2e255064a57c8b7d8c6b97d633653d1c86fe6f81445f2f1f3771da922721b681", 2),  # release 1
        ("overlap", "531e27ea3ef8fc7fcbe3bdd6ab87fb0d9d08ef1d302e01df5f799045e454b2c6", 0),  # release 1
    ],
)
def test_a_corpus_that_is_now_read_or_split_differently(tmp_path, name, digest, scored):
    write(tmp_path, name)
    task = toys.task(f"data.path={tmp_path}", "data.tokenizer=bytes")
    task.stored_data = {"hash": digest}
    assert task.dataset.hash == digest
    assert task.dataset.rules < rules.LATEST
    assert len(task.dataset.splits.get("validation", ())) == scored


@pytest.mark.system
@pytest.mark.parametrize("name", [pytest.param("named", marks=pytest.mark.slow), "lone"])
def test_a_run_resumes_by_its_rules_without_its_cache_but_not_on_another_corpus(tiny, tmp_path, name, capfd):
    write(corpus := tmp_path / "corpus", name)
    settings = [*tiny, f"data.path={corpus}", f"data.cache_dir={tmp_path}/cache", "train.checkpoint_every=2"]
    settings += ["train.steps=4", "train.log_every=1"]
    with rules.of_version(2):
        assert main(["train", *settings, f"run_dir={tmp_path}/whole"]) == 0
    run = shutil.copytree(tmp_path / "whole", tmp_path / "run")
    manifest = json.loads((run / "run.json").read_text())
    del manifest["data"]["rules"]  # which release 2 did not record
    (run / "run.json").write_text(json.dumps(manifest))
    shutil.rmtree(run / "checkpoints/4")
    shutil.rmtree(tmp_path / "cache")

    assert main(["train", *settings, f"run_dir={run}"]) == 0
    processes.assert_same_run(run, tmp_path / "whole")
    assert any("validation_loss" in key for key in processes.rows(run)[-1]) == (name != "lone")

    for path in corpus.iterdir():
        path.unlink()
    (corpus / "a.jsonl").write_bytes(_lines(A))
    assert main(["train", *settings, f"run_dir={run}"]) == 2
    assert "the corpus, the tokenizer or the parser has changed" in capfd.readouterr().err


def test_a_run_on_narrow_images_keeps_their_old_scale_at_every_size(tmp_path):
    for name, level in {"a": 1024, "b": 2048}.items():
        (tmp_path / name).mkdir()
        for number in range(2):
            Image.fromarray(np.full((8, 8), level + 256 * number, "u2")).save(
                tmp_path / name / f"{number}.png"
            )
    settings = "task=image", f"data.path={tmp_path}", "task.size=8", "train.length=4"
    with rules.of_version(2):
        stored = toys.task(*settings).dataset
    stored.folder.rmtree()
    task = toys.task(*settings)
    task.stored_data = {"hash": stored.hash}
    assert task.classes == ("a", "b")  # which training asks for first
    for size in (8, 16):
        assert task.batch("train", [0, 1], (size, size))[0][:, 0, 0, 0].tolist() == [1024 >> 8, 2048 >> 8]
