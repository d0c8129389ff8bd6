"""The adapter, driven by the real lm-evaluation-harness on tasks that are made here."""

import argparse
import json

import numpy as np
import pytest
import yaml
from scipy import special

import pe_jax as pe
from pe_jax import runs
from pe_jax.cli import main
from pe_jax.errors import UserError
from pe_jax.evaluation.benchmarks import harness as command
from tests import processes, toys
from tests.evaluation.test_rows import toy_models

pytestmark = pytest.mark.peer

SUBJECT = toys.subject(toys.model(encoding="learned"), train_length=toys.WIDEST)
DOCUMENTS = [
    {"text": "The tide is", "options": ["high", "low"]},
    {"text": "Gulls", "options": ["fly", "swim"]},
]
TASKS = {
    "pick": {"output_type": "multiple_choice", "doc_to_choice": "options", "doc_to_target": 0},
    "roll": {"output_type": "loglikelihood_rolling", "doc_to_target": "text"},
    "write": {
        "output_type": "generate_until",
        "doc_to_target": "text",
        "generation_kwargs": {"until": ["\n\n"], "max_gen_toks": 4},
    },
}


@pytest.fixture(scope="module")
def lm_eval():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HF_UPDATE_DOWNLOAD_COUNTS", "0")  # or `datasets` reports each load over the network
        yield pytest.importorskip("lm_eval")


@pytest.fixture(scope="module")
def manager(lm_eval, tmp_path_factory):
    folder = tmp_path_factory.mktemp("tasks")
    (folder / "data.jsonl").write_text("\n".join(map(json.dumps, DOCUMENTS)))
    data = {"data_files": {"test": str(folder / "data.jsonl")}, "cache_dir": str(folder / "cache")}
    for name, task in TASKS.items():
        common = {
            "task": name,
            "dataset_path": "json",
            "dataset_kwargs": data,
            "test_split": "test",
            "doc_to_text": "text",
        }
        (folder / f"{name}.yaml").write_text(yaml.safe_dump(common | task))
    return pytest.importorskip("lm_eval.tasks").TaskManager(include_path=str(folder), include_defaults=False)


def adapter(**options):
    from pe_jax.evaluation.benchmarks.harness_model import HarnessModel

    return HarnessModel(SUBJECT, **options)


def request(*arguments):
    return argparse.Namespace(args=arguments, task_name="task")


def test_each_kind_of_request_matches_a_plain_pass(lm_eval, manager):
    samples = lm_eval.simple_evaluate(adapter(), tasks=list(TASKS), task_manager=manager, bootstrap_iters=0)[
        "samples"
    ]
    for index, (text, options) in enumerate(map(dict.values, DOCUMENTS)):
        picked, (rolled,), (written,) = (samples[name][index]["filtered_resps"] for name in TASKS)
        expected = [
            -toys.losses(SUBJECT.model, toys.document(f"{text} {o}"))[len(text) :].sum() for o in options
        ]
        np.testing.assert_allclose([likelihood for likelihood, _ in picked], expected, rtol=1e-5)
        assert rolled == pytest.approx(-toys.losses(SUBJECT.model, toys.document(text)).sum(), rel=1e-5)
        assert written == SUBJECT.tokenizer.decode(toys.greedy(SUBJECT.model, toys.document(text), 4))


def test_the_commands_rows_count_what_was_cut(manager):
    rows = command.evaluate(SUBJECT, ["pick"], context=12, task_manager=manager)
    assert [(row["measure"], row["items"], row["cut"]) for row in rows] == [
        ("pick acc", 2, 2),
        ("pick acc_norm", 2, 2),
    ]
    fewer = command.evaluate(SUBJECT, ["pick"], context=12, task_manager=manager, limit=1)
    assert rows[0]["targets"] == rows[1]["targets"] != fewer[0]["targets"]


def test_python_and_the_command_give_the_same_rows(lm_eval, manager, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(
        "lm_eval.tasks.TaskManager", lambda include_path: manager
    )  # without the built-in tasks
    with toy_models(tmp_path):
        assert main(["eval", "harness", "solver", "--tasks=pick", "--shots=0", "--json"]) == 0
        printed = json.loads(capsys.readouterr().out)
        assert pe.evaluate("harness", "solver", tasks=["pick"], shots=0) == printed
    assert [row["measure"] for row in printed] == ["pick acc", "pick acc_norm"]


def test_it_never_truncates_silently(lm_eval):
    long = "abcdefg" * 9
    with pytest.raises(UserError, match="holds only 64"):
        adapter().loglikelihood([request(long, " end")])
    with pytest.raises(UserError, match="the encoding holds 64"):
        adapter().generate_until([request(long, {"max_gen_toks": 4})])
    with pytest.raises(UserError, match="not supported: num_beams"):
        adapter().generate_until([request("a", {"num_beams": 4})])
    cutting = adapter(context=15)
    (written,) = cutting.generate_until([request(long, {"max_gen_toks": 4})])
    assert written == SUBJECT.tokenizer.decode(toys.greedy(SUBJECT.model, toys.document(long)[-12:], 4))
    assert cutting.cut == {"task": 1}


def test_a_stored_run_serves_the_harness_with_its_options(lm_eval, manager):
    run = runs.load(processes.ROOT / "tests/stored/format-1/run")
    outcome = lm_eval.simple_evaluate(
        run.for_harness(), tasks=["pick"], task_manager=manager, bootstrap_iters=0
    )
    tokens, start = run.encode("Gulls fly"), len(run.encode("Gulls"))
    scores = special.log_softmax(np.asarray(run.logits(tokens[None]))[0], axis=-1)
    expected = scores[np.arange(start - 1, len(tokens) - 1), tokens[start:]].sum()
    assert outcome["samples"]["pick"][1]["filtered_resps"][0][0] == pytest.approx(expected, rel=1e-4)

    def sample(seed):
        model = run.for_harness(context=8, seed=seed)
        (text,) = model.generate_until(
            [request("The tide is high at noon", {"max_gen_toks": 4, "temperature": 9})]
        )
        assert model.cut == {"task": 1}
        return text

    assert sample(1) == sample(1) != sample(2)


def test_the_harnesss_own_ruler_starts_with_a_tokenizer_of_ours(lm_eval, monkeypatch, tmp_path):
    from pe_jax.evaluation.benchmarks.harness_model import HarnessModel

    def generate_until(self, requests):
        sizes.extend(len(each.args[0].encode()) for each in requests)
        return [" ".join(each.doc["outputs"]) for each in requests]

    sizes = []
    monkeypatch.setattr(HarnessModel, "generate_until", generate_until)
    monkeypatch.setattr(pytest.importorskip("nltk"), "download", lambda name: None)  # which its import calls
    with toy_models(tmp_path):
        rows = pe.evaluate("harness", "solver", tasks=["ruler_fwe"], lengths=[8192], limit=2)
    assert [(row["measure"], row["value"]) for row in rows] == [("ruler_fwe 8192", 1.0)]
    assert 7000 < min(sizes) <= max(sizes) < 8600
