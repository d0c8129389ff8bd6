"""Input that could be read in two ways gets a message, and what is not read is named."""

import logging

import pytest

from pe_jax import storage
from pe_jax.config import files, loading
from pe_jax.data.readers import corpus, records, tables
from pe_jax.errors import UserError
from pe_jax.runs import metrics
from tests import toys


@pytest.fixture
def saved(tmp_path):
    def save(name, content):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return storage.path(tmp_path / name)

    return save


@pytest.fixture
def said(caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("pe_jax"), "propagate", True)
    caplog.set_level(logging.INFO, "pe_jax")
    return caplog


def test_an_open_quotation_mark_does_not_swallow_rows(saved):
    with pytest.raises(UserError, match=r"a\.csv, line 3: .*left open"):
        list(tables.rows(saved("a.csv", 'label,text\n0,tide\n1,"rock\n0,gull\n1,salt\n'), "text"))


def test_between_tabs_only_a_spreadsheets_doubled_quotation_marks_are_undone(saved):
    plain = ['"Ahoy", he said', '"Ahoy"', '"Ebb" or "flow"', '"open']
    path = saved("a.tsv", "label\ttext\n" + "".join(f"0\t{each}\n" for each in ['"a ""b"""', *plain]))
    assert [row["text"] for _, row in tables.rows(path, "text")] == ['a "b"', *plain]


def test_files_that_are_passed_over_are_named(saved, tmp_path, said):
    paths = [saved(name, "") for name in ("chr1.fa", "chr2.fsa")]
    assert records.files(f"{tmp_path}/chr*", ".fa") == paths[:1]
    assert "chr2.fsa" in said.text


def test_a_corpus_may_be_one_array(saved):
    assert list(corpus.documents([saved("a.json", '[{"text": "a"},\n{"text": "b"}]')], "text")) == [
        ["a"],
        ["b"],
    ]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("seed: 1\ntrain:\n  learning_rate: 0,001", r"a\.yaml, line 3: train.learning_rate must be a number"),
        ("train: {steps: 5}\ntrain.steps: 7", r"a\.yaml sets train.steps twice"),
        ("model:\n  encoding: rope(base=5,base=7)", "has an option twice"),
    ],
)
def test_a_config(saved, content, message):
    with pytest.raises(UserError, match=message):
        loading.load([str(saved("a.yaml", content))])


def test_a_stored_config_keeps_text_that_looks_like_numbers(saved):
    (config,) = loading.load(["task=classify", "task.classes=07,08,1e3,.5,no", "task.label=1_0"]).runs
    assert loading.build(files.read(saved("a.yaml", files.dump(config)))) == config


def test_only_a_row_of_metrics_that_was_cut_short_is_left_out(saved):
    assert len(metrics.read(saved("a.jsonl", '\ufeff{"step": 1}\r\n{"step": 2}'))) == 2
    assert len(metrics.read(saved("b.jsonl", '{"step": 1}\n{"step": 2'))) == 1


def test_a_prepared_set_serves_its_own_kind_of_task_with_the_keys_that_made_it(saved, tmp_path):
    for name in ("train.tsv", "dev.tsv"):
        saved(name, "sentence\tlabel\n" + "".join(f"{name}{n}\t0\n" for n in range(6)))
    for name in ("pairs.en", "pairs.de"):
        saved(name, "".join(f"tide {n}\n" for n in range(6)))
    keys = "data.tokenizer=bytes", "data.hold_out_every=3"
    for task, path in {"glue": "", "translation": "pairs", "language": "pairs.en"}.items():
        made = toys.task(f"task={task}", f"data.path={tmp_path / path}", *keys).dataset
        for given in (keys, ()):
            assert toys.task(f"task={task}", f"data.path={made.folder}", *given).dataset.hash == made.hash
        with pytest.raises(UserError, match="hold_out_every cannot apply"):
            toys.task(f"task={task}", f"data.path={made.folder}", "data.hold_out_every=4").size("train")
        with pytest.raises(UserError, match="was prepared as"):
            toys.task("task=classify", f"data.path={made.folder}").size("train")
