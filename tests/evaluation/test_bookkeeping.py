"""What stands beside the figures: their names, their budgets, their folds and the progress towards them."""

import jax
import numpy as np
import pytest

from pe_jax import storage
from pe_jax.api import reports
from pe_jax.data.readers.phenomena import Item
from pe_jax.evaluation import base
from pe_jax.evaluation.analyses import linguistics
from pe_jax.evaluation.measures import length, schedule
from pe_jax.models.config import ModelConfig
from pe_jax.runs import run
from tests import processes, toys
from tests.data.test_tagging import treebank

STORED = processes.ROOT / "tests/stored/format-1/run"


def test_each_part_fills_its_own_share_of_the_progress():
    shown = []
    for part in base.split_progress(shown.append, [1, 3]):
        part(0.5)
        part(1)
    assert shown == pytest.approx([0.125, 0.25, 0.625, 1])


def test_a_report_counts_the_tokens_that_a_run_was_trained_on():
    (member,) = reports._members([str(STORED)], [])
    train = run.Run(storage.path(STORED)).config.train
    assert member.training.tokens == 4 * train.batch_size * train.length


def test_no_sentence_is_on_both_sides_of_a_probes_folds(monkeypatch):
    items, found = [Item(f"text {n // 3}", ((0, 1),), str(n % 2), str(n // 3)) for n in range(60)], []
    monkeypatch.setattr(linguistics, "_features", lambda *_: {(x.text, (0, 1)): np.ones(2) for x in items})
    monkeypatch.setattr(
        linguistics, "scores", lambda x, labels, folds: found.append(folds) or [[0.5] * 5] * 2
    )
    linguistics.evaluate(toys.subject(), {"any": items})
    by_sentence = found[0].reshape(20, 3)
    assert (by_sentence == by_sentence[:, :1]).all()
    assert np.bincount(by_sentence[:, 0]).tolist() == [4] * 5


def test_a_loss_in_training_that_was_given_the_parse_says_so(tmp_path, monkeypatch):
    monkeypatch.setattr(length, "evaluate", lambda loaded, **_: [{"run": loaded.name}])
    monkeypatch.setattr(length.Length, "scalars", lambda rows: {})
    trees = {f"gulls see {n} boats": [2, 0, 4, 2] for n in range(20)}
    task = toys.task(
        f"data.path={treebank(tmp_path / 'a.conllu', trees)}",
        "data.tokenizer=bytes",
        "train.length=8",
        "task=masked",
    )
    config = ModelConfig("sipe", layers=1, width=16, heads=2, causal=False)
    model = jax.eval_shape(lambda: task.model(config, jax.random.key(0)))
    (evaluate,) = schedule.for_task(schedule.EvalConfig(lengths=(8,), tokens=8), task, model).values()
    rows, _ = evaluate("mine", model, 1)
    assert [(row["run"], row["variant"]) for row in rows] == [
        ("mine + conditional on the parse", "conditional on the parse")
    ]
