"""Mixtures, a budget in tokens, and a schedule of lengths."""

import collections
import json
import random
import shutil
import signal

import jax
import numpy as np
import pytest

from pe_jax.cli import main
from pe_jax.config import loading
from pe_jax.data.prepared import mixture, shards
from pe_jax.errors import UserError
from pe_jax.kernels.checks import preflight
from pe_jax.models import sharding
from pe_jax.runs import checkpoints, sources
from pe_jax.training import batches, planning, stages, trainer
from tests import processes, toys
from tests.data.test_splits import marked, save, texts
from tests.data.test_tokenised import flat

SMALL = (
    *(
        "data.tokenizer=bytes",
        "model.layers=1",
        "model.width=16",
        "model.heads=2",
        "model.attention=reference",
    ),
    *("train.length=8", "train.batch_size=8", "train.log_every=1", "eval.lengths=16", "eval.tokens=16"),
)
RECIPE = (
    *SMALL,
    *("model.encoding=learned", "data.weights=[3,1]", "train.tokens=640", "train.length_schedule={6: 32}"),
    *("train.checkpoint_every=1", "train.keep_checkpoints=10"),
)
ALPHABETS = {"web": "abcdefgh", "books": "ABCDEFGH", "code": "01234567"}


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    """Each corpus has its own letters. `web.bin` is `web`, tokenised."""
    folder, rng = tmp_path_factory.mktemp("corpora"), random.Random(0)
    for size, (name, letters) in zip((200, 90, 50), ALPHABETS.items(), strict=True):
        save(folder / name / "a", documents := ["".join(rng.choices(letters, k=size)) for _ in range(12)])
        (folder / f"{name}.bin").write_bytes(flat(documents))
    return folder


def config(*settings):
    return loading.load(list(map(str, settings))).runs[0]


def rows_by_stage(*settings):
    """The targets of every example of a run."""
    own, found = config(*SMALL, *settings), []
    task = own.make_task()
    for stage, program in zip(
        own.train.stages, stages.programs(own, task, sharding.make_mesh(own.mesh)), strict=True
    ):
        with batches.stream(task, own.seed, program.batch, stage.steps, stage) as stream:
            found.append(np.concatenate([batch["targets"] for batch in stream]))
    return task, found


@pytest.mark.parametrize("weights", [(0.7, 0.25, 0.05), (1, 1.019, 3), None])
def test_token_shares_and_epochs(root, weights):
    paths = f"data.path=[{root}/web,{root}/books,{root}/code.bin]"
    task, (targets,) = rows_by_stage(
        paths, f"data.weights={list(weights) if weights else None}", "train.batch_size=400", "train.steps=10"
    )
    sizes = np.array([len(part.splits["train"].tokens) for part in task.dataset.parts.values()])
    counts = np.array([np.isin(targets, list(x.encode())).any(axis=1).sum() * 8 for x in ALPHABETS.values()])
    wanted = np.array(weights or sizes)
    np.testing.assert_allclose(counts / targets.size, wanted / wanted.sum(), rtol=0.01)
    epochs = batches.epochs(task, len(targets))
    assert list(epochs) == ["epochs/web", "epochs/books", "epochs/code.bin"]
    np.testing.assert_allclose(list(epochs.values()), counts / sizes, rtol=0.02)


def test_a_change_of_length_repeats_no_text_and_skips_none(root):
    both = f"data.path=[{root}/web,{root}/books]", "train.steps=30"
    _, (short, middle, long) = rows_by_stage(*both, "train.length_schedule={11: 16, 21: 32}")
    _, (whole,) = rows_by_stage(*both, "train.length=32", "train.batch_size=2")
    assert (short.shape, middle.shape) == ((80, 8), (40, 16))
    for found, expected in [(short, whole[:20].reshape(-1, 8)), (middle, whole[20:40].reshape(-1, 16))]:
        assert collections.Counter(map(bytes, found)) == collections.Counter(map(bytes, expected))
        assert not np.array_equal(found, expected)
    np.testing.assert_array_equal(long, whole[40:])


def test_nothing_that_one_corpus_trains_on_is_held_out_in_another(tmp_path):
    documents = marked(9, random.Random(0))
    save(tmp_path / "a/a", documents[:4])
    (tmp_path / "b.bin").write_bytes(flat([documents[1].upper(), *documents[4:8], documents[0]]))
    settings = "data.tokenizer=bytes", f"data.path=[{tmp_path}/a,{tmp_path}/b.bin]", "data.hold_out_every=2"
    data = toys.task(*settings).dataset
    held = {name: texts(part.splits["validation"], data.tokenizer) for name, part in data.parts.items()}
    assert held == {"a": [documents[3]], "b.bin": [documents[4], documents[6]]}
    assert texts(data.splits["validation"], data.tokenizer) == [documents[n] for n in (3, 4, 6)]
    with pytest.raises(UserError, match="validation split of a is not held out: the rest of the mixture was"):
        _ = toys.task(*settings, "data.hold_out_every=10").dataset


@pytest.fixture(scope="module")
def whole(root):
    assert main(["train", *RECIPE, f"data.path=[{root}/web,{root}/books]", f"run_dir={root}/whole"]) == 0
    return root / "whole"


def test_a_run_reports_each_corpus_and_each_length(whole):
    rows = processes.rows(whole)
    assert [row["length"] for row in rows] == [8] * 5 + [32] * 5
    assert rows[-1]["epochs/web"] == pytest.approx(480 / (201 * 10), rel=0.02)
    assert rows[-1]["validation_loss/16/web"] != rows[-1]["validation_loss/16/books"]
    assert all(0 < row["data_wait"] < 1 for row in rows)
    rates = [row["learning_rate"] for row in rows[1:]]
    assert rates == sorted(set(rates), reverse=True)
    stored = json.loads((whole / "results/length.json").read_text())
    assert [row.get("corpus") for row in stored] == [None, "web", "books"]
    source = sources.one(str(whole))
    assert (source.train_length, len(source.held_out(None))) == (32, 4)


@pytest.mark.parametrize(
    "step", [3, pytest.param(5, marks=pytest.mark.slow), pytest.param(7, marks=pytest.mark.slow)]
)
def test_it_resumes_exactly_even_from_the_same_text_as_ids(root, whole, step, tmp_path):
    folder = shutil.copytree(whole, tmp_path / "run")
    for later in range(step + 1, 11):
        shutil.rmtree(folder / f"checkpoints/{later}")
    assert main(["train", *RECIPE, f"data.path=[{root}/web.bin,{root}/books]", f"run_dir={folder}"]) == 0
    processes.assert_same_run(folder, whole)


@pytest.mark.slow
def test_text_and_its_ids_give_the_same_losses(root, whole, tmp_path):
    assert (
        main(["train", *RECIPE, f"data.path=[{root}/web.bin,{root}/books.bin]", f"run_dir={tmp_path}"]) == 0
    )
    processes.assert_same_run(tmp_path, whole)
    assert (
        processes.rows(tmp_path)[-1]["validation_loss/16"] == processes.rows(whole)[-1]["validation_loss/16"]
    )


@pytest.mark.slow
def test_it_is_killed_on_each_side_of_a_change_and_resumes_on_other_hosts(root, tmp_path):
    settings = (
        *RECIPE,
        f"data.path=[{root}/web,{root}/books.bin]",
        "train.tokens=2560",
        "train.length_schedule={20: 32}",
    )
    folder, saved = tmp_path / "killed", []
    for hosts, wanted in [(1, 3), (2, 23)]:
        command = "train", *settings, f"run_dir={folder}"
        job = processes.start_hosts(2, *command) if hosts == 2 else [processes.start(*command)]
        try:
            assert processes.wait_until((folder / f"checkpoints/{wanted}").exists, job[0]), job[
                0
            ].communicate()
        finally:
            for process in job:
                process.send_signal(signal.SIGKILL)
                process.communicate()
        saved.append(max(checkpoints.steps(trainer.storage.path(folder / "checkpoints"))))
    assert saved[0] < 19 < saved[1] < 40
    for each in (folder, tmp_path / "whole"):
        assert main(["train", *settings, f"run_dir={each}"]) == 0
    found, expected = processes.losses(folder), processes.losses(tmp_path / "whole")
    assert found[: saved[0]] == expected[: saved[0]]
    np.testing.assert_allclose(found, expected, atol=1e-5)  # two hosts add their gradients in another order


@pytest.mark.parametrize("task", ["task=masked model.causal=false", "task=retrieval task.kinds=passkey"])
def test_other_tasks_mix_and_change_length_alike_from_text_and_from_ids(root, task):
    settings = *task.split(), "train.length=160", "train.steps=4", "train.length_schedule={3: 320}"
    found = [rows_by_stage(f"data.path=[{root}/web{x},{root}/books{x}]", *settings)[1] for x in ("", ".bin")]
    np.testing.assert_equal(*found)
    assert [x.shape for x in found[0]] == [(16, 160), (8, 320)]


def test_prepared_sets_mix_with_text_and_lend_it_their_tokenizer(root):
    web = toys.task(f"data.path={root}/web", "data.vocab_size=290").dataset
    mixed = toys.task(f"data.path=[{web.folder},{root}/books]")
    assert (mixed.vocab_size, mixed.dataset.tokenizer) == (290, web.tokenizer)
    assert mixture.reopened(mixed.dataset.prepared).hash == mixed.dataset.hash
    with pytest.raises(UserError, match="was prepared with another tokenizer"):
        _ = toys.task(f"data.path=[{web.folder},{root}/books]", "data.tokenizer=bytes").dataset


def test_the_preflight_and_the_plan_cover_every_length(root, tmp_path, monkeypatch):
    own, checked = config(*RECIPE, f"data.path=[{root}/web,{root}/books]", f"run_dir={tmp_path}"), []
    monkeypatch.setattr(preflight, "passes", lambda choices: checked.extend(choices) or True)
    trainer.Trainer(own)._check_kernels()
    assert {choice.operands.q.shape[1] for choice in checked} == {8, 32}
    monkeypatch.setattr(planning, "devices", lambda topology: jax.devices())
    monkeypatch.setattr(planning.chips, "specification", lambda kind: planning.chips.CHIPS[0])
    report = planning.plan(own, "here")
    assert [(x["length"], x["batch_size"]) for x in report["stages"]] == [(8, 8), (32, 2)]
    assert report["memory_per_chip"] == max(x["memory_per_chip"] for x in report["stages"])


@pytest.mark.parametrize("path", ["ROOT/web", "[ROOT/web,ROOT/books]"])
def test_init_from_tokenises_nothing_again(root, path, tmp_path, monkeypatch):
    parent = config(
        f"data.path={path.replace('ROOT', str(root))}",
        "data.vocab_size=290",
        "train.length_schedule={6: 256}",
        f"run_dir={tmp_path}",
    )
    data = parent.make_task().dataset
    trainer.run.describe(
        trainer.storage.path(tmp_path), trainer.run.resolve(parent, data), data, {"parameters": 1}, 0
    )
    monkeypatch.setattr(shards, "scan", None)
    child = config(f"init_from={tmp_path}")
    assert (child.make_task().dataset.hash, child.train.length, child.train.length_schedule) == (
        data.hash,
        256,
        None,
    )


@pytest.mark.parametrize(
    ("written", "steps"), [("10B", 4_882_813), ("2.5m", 1221), ("64k", 32), ("1e6", 489)]
)
def test_a_budget_is_rounded_up_to_whole_steps(written, steps):
    assert config(f"train.tokens={written}").train.steps == steps


def test_steps_tokens_and_schedules_replace_those_of_a_config_below(tmp_path):
    (path := tmp_path / "a.yaml").write_text(
        "extends: lm_124m\ntrain: {tokens: 1B, length_schedule: {9000: 8k, 5: 2k}}\ndata: {path: [a, 1.10]}"
    )
    assert config(path).train.length_schedule == {5: 2048, 9000: 8192}
    assert (config(path).train.steps, config(path).data.path) == (15_259, ("a", "1.10"))
    own = config(path, "train.steps=70", "train.length_schedule={7:4k}").train
    assert (own.steps, own.warmup_steps, own.length_schedule) == (70, 7, {7: 4096})
    swept = (
        "sweep.train.tokens=[1M,2M]",
        "sweep.train.length_schedule=[null,{2:2k,3:4k}]",
        "sweep.data.path=[[a,b],[ab]]",
    )
    runs = loading.load(["lm_124m", *swept]).runs
    assert {(x.train.steps, x.train.length_at(), x.data.path) for x in runs} == {
        (steps, length, path)
        for steps in (16, 31)
        for length in (1024, 4096)
        for path in (("a", "b"), "[ab]")
    }
    assert config("lm_small", "arms.A.train.tokens=4k").train.steps == 4


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ("data.weights=[1,0]", "must be positive"),
        ("data.path=[ROOT/web,ROOT/web/]", "lists a corpus twice"),
        ("data.validation_path=ROOT/code", "its own validation split"),
        ("data.text_field=body", "no corpus of the mixture has a use for it"),
        ("task=translation", "only task=language, masked and retrieval mix"),
        ("train.length=1k", "books: the train split has 910 tokens"),
        ("train.length_schedule=32", "must map steps to lengths"),
        ("train.length_schedule={9,000:32}", "no comma in a number"),
        ("train.length_schedule={3:4}", "must be longer"),
        ("train.length_schedule={3:24}", "does not divide the 64 tokens"),
        (
            "train.length_schedule={3:32} train.accumulate=4",
            "leaves 2 sequences of 32 tokens .*train.accumulate",
        ),
        ("train.length_schedule={3:32} task=copy", "cannot apply: task=copy"),
    ],
)
def test_what_cannot_be_meant_is_refused(root, settings, message, tmp_path, monkeypatch):
    monkeypatch.setattr(trainer.Trainer, "_lower", lambda self: None)
    given = f"data.path=[ROOT/web,ROOT/books] {settings}".replace("ROOT", str(root)).split()
    with pytest.raises(UserError, match=message):
        trainer.Trainer(config(*SMALL, *given, f"run_dir={tmp_path}"))
