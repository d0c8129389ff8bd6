"""Evaluations that a config lists, kept checkpoints that are scored later, their curves, and chosen profiles."""

import json
import shutil
import signal

import jax
import pytest
import yaml

import pe_jax as pe
from pe_jax.cli import main
from pe_jax.config import files, loading
from pe_jax.evaluation import plots
from pe_jax.evaluation.measures import perplexity
from tests import processes

TOKENS_PER_STEP = 8 * 16
CONFIG = """
model: {attention: reference, encoding: rope}
train: {keep_every: 4, profile: [2-3, 12]}
eval:
  every: 4
  also:
    perplexity: {every: 6, length: 16, tokens: 32}
    scaled: {name: length, lengths: 16, tokens: 32, scaling: [none, "linear(factor=4)"]}
"""


@pytest.fixture(scope="module")
def command(tiny, tmp_path_factory):
    config = tmp_path_factory.mktemp("config") / "watched.yaml"
    config.write_text(CONFIG)
    return ["train", str(config), *tiny]


@pytest.fixture(scope="module")
def watched(command, tmp_path_factory):
    folder = tmp_path_factory.mktemp("watched") / "run"
    assert main([*command, f"run_dir={folder}"]) == 0
    return folder


@pytest.fixture
def run(watched, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return shutil.copytree(watched, tmp_path / "run")


def logged(folder, field):
    return {row["step"]: row[field] for row in processes.rows(folder) if field in row}


def scores(folder):
    """Each step's figures, less those that are times."""
    timed = "seconds", "_per_second", "data_wait"
    return [{key: x for key, x in row.items() if not key.endswith(timed)} for row in processes.rows(folder)]


def test_each_listed_evaluation_runs_at_its_own_steps(watched):
    assert [row["step"] for row in processes.rows(watched)] == list(range(1, 13))
    assert list(logged(watched, "eval/perplexity/loss/validation/16")) == [6, 12]
    own = logged(watched, "validation_loss/16")
    assert list(own) == [4, 8, 12]
    assert logged(watched, "eval/scaled/loss/16") == pytest.approx(own, abs=1e-6)
    scaled = logged(watched, "eval/scaled/linear(factor=4)/loss/16")
    assert all(scaled[step] != own[step] for step in own)


def test_a_kept_checkpoint_scores_as_it_did_in_training(run, capsys):
    own, options = logged(run, "validation_loss/16"), {"lengths": 16, "tokens": 32}
    assert main(["eval", "length", str(run), "--lengths=16", "--tokens=32", "--step=4", "--json"]) == 0
    output, errors = capsys.readouterr()
    (row,) = json.loads(output)
    assert (row["run"], row["step"], row["loss"]) == (str(run), 4, pytest.approx(own[4], abs=1e-6))
    assert "unfinished" not in errors

    rows = pe.evaluate("length", run, step="all", scaling="linear(factor=4)", **options)
    assert [row["run"] for row in rows] == [f"{run} at step {step} + linear(factor=4)" for step in own]
    in_training = logged(run, "eval/scaled/linear(factor=4)/loss/16")
    assert {row["step"]: row["loss"] for row in rows} == pytest.approx(in_training, abs=1e-6)

    opened = pe.runs.load(run, step=8)
    assert pe.evaluate("length", opened, **options)[0]["loss"] == pytest.approx(own[8], abs=1e-6)
    assert pe.evaluate("length", opened, step=4, **options)[0]["step"] == 4
    with pytest.raises(pe.UserError, match="can start only from the newest checkpoint"):
        pe.list_runs(None, {"init_from": opened})


def test_no_other_step_stands_in_for_the_one_that_is_asked_for(run):
    with pytest.raises(pe.UserError, match="no checkpoint of step 5: it has 4, 8, 12"):
        pe.evaluate("length", run, step=5)
    (run / "checkpoints/8/_CHECKPOINT_METADATA").write_text("{")
    with pytest.raises(RuntimeError, match=r"checkpoint 8 in .* cannot be read"):
        pe.runs.load(run, step=8)


def test_a_report_plots_each_metric_against_the_tokens_trained(run, monkeypatch):
    figures = []
    monkeypatch.setattr(plots, "render", lambda figure, kind: figures.append(figure) or b"")
    lines = pe.report(run, "paper")

    def curve(evaluation, metric, group="rope"):
        chosen = (
            x for x in lines if (x["evaluation"], x["metric"], x["group"]) == (evaluation, metric, group)
        )
        return {line["tokens"] / TOKENS_PER_STEP: line["mean"] for line in chosen}

    assert curve("training", "scores by tokens") == logged(run, "validation_loss/16")
    assert curve("perplexity", "loss by tokens") == logged(run, "eval/perplexity/loss/validation/16")
    scaled = logged(run, "eval/scaled/linear(factor=4)/loss/16")
    assert curve("length", "loss by tokens", "rope + linear(factor=4)") == scaled
    assert [
        line["mean"] for line in lines if (line["evaluation"], line["metric"]) == ("perplexity", "loss")
    ] == [logged(run, "eval/perplexity/loss/validation/16")[12]]
    assert (run.parent / "paper/perplexity-loss-by-tokens.png").exists()
    drawn = [
        x.lines[0].get_xdata().tolist() for f in figures for x in f.axes if x.get_xlabel() == "tokens trained"
    ]
    assert [6 * TOKENS_PER_STEP, 12 * TOKENS_PER_STEP] in drawn
    assert "is left out" not in (run.parent / "paper/report.md").read_text()


@pytest.mark.system
def test_an_evaluation_that_is_stopped_or_fails_costs_no_training(command, watched, tmp_path, monkeypatch):
    """It is run again when the run resumes, even at the last step."""
    real, faults = perplexity.evaluate, [signal.SIGTERM, None, MemoryError(), None]

    def faulty(*arguments, **options):
        fault = faults.pop(0)
        if isinstance(fault, Exception):
            raise fault
        if fault:
            signal.raise_signal(fault)
        return real(*arguments, **options)

    monkeypatch.setattr(perplexity, "evaluate", faulty)
    again = [*command, f"run_dir={tmp_path}", "train.profile=false"]
    for exit_status, state, step in (143, "stopped", 6), (1, "stopped", 12), (0, "finished", 12):
        assert main(again) == exit_status
        (row,) = pe.status(tmp_path)
        assert (row["state"], row["step"], row["saved_step"]) == (state, step, step)
    assert not faults
    assert scores(tmp_path) == scores(watched)


@pytest.mark.system
def test_listed_evaluations_change_nothing_in_training(command, watched, tmp_path):
    assert main([*command, f"run_dir={tmp_path}", "eval.also=null", "train.profile=false"]) == 0
    assert not any(key.startswith("eval/") for row in processes.rows(tmp_path) for key in row)
    processes.assert_same_run(tmp_path, watched)


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("eval.also=rular", "did you mean 'ruler'"),
        ("eval.also.ruler.trails=2", "did you mean 'trials'"),
        ("eval.also.ruler.trials=0", "eval.also.ruler.trials must be positive"),
        ("eval.also.ruler.every=0", "eval.also.ruler.every must be positive"),
        ("eval.also.ruler.step=4", "eval.also.ruler.step cannot apply"),
        ("eval.also.ruler=100", "as in eval.also.ruler.every=1000"),
        ("eval.also={ruler: {trials: 2}}", "as in eval.also.ruler.trials=5"),
        ("eval.also=harness", "harness needs eval.also.harness.tasks"),
        ("eval.also=ranks", "ranks does not score a model's weights"),
        ("train.profile=5-2", "each range must rise"),
        ("train.profile=[1-5,5-6]", "overlap no other"),
        ("train.profile=12-13", "within steps 1 to 12"),
        ("train.profile=often", "steps such as 100-110"),
        ("train.profile=1,000", "could be one number or two"),
    ],
)
def test_mistakes_in_the_config(tiny, setting, message):
    with pytest.raises(pe.UserError, match=message):
        loading.load([*tiny, setting])


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (
            ["eval.also.lambada.data=nowhere.jsonl"],
            "eval.also.lambada: the corpus nowhere.jsonl does not exist",
        ),
        (["eval.also.temperature.length=32", "eval.also.temperature.out=o"], "trains a run of its own"),
        (["eval.also.scaled.lengths=4k", "sweep.seed=[0,1]"], "eval.also.scaled: "),
    ],
)
def test_an_evaluation_that_would_fail_is_refused_before_anything_is_stored(
    command, tmp_path, capsys, monkeypatch, settings, message
):
    monkeypatch.setattr("pe_jax.training.step.Program.lower", lambda _: (None, []))  # which is slow
    assert main([*command, f"run_dir={tmp_path}", *settings]) == 2
    assert message in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("text", "settings", "expected"),
    [
        ("eval: {also: [probes, ruler]}", [], {"probes": {}, "ruler": {}}),
        ("eval: {also: {probes: {}, ruler: }}", [], {"probes": {}, "ruler": {}}),
        ("eval: {also: {ruler: }}", ["eval.also.ruler.lengths=8k,4k"], {"ruler": {"lengths": (4096, 8192)}}),
        ("eval: {also: {probes: true, ruler: {trials: 2}}}", ["eval.also.ruler=false"], {"probes": {}}),
        (
            "eval: {also: {ruler: {new-tokens: 9, data: 1.10}}}",
            [],
            {"ruler": {"new_tokens": 9, "data": "1.10"}},
        ),
        ("arms: {A: {eval: {also: {ruler: {}}}}}", [], {"ruler": {}}),
    ],
)
def test_ways_to_write_the_list(tmp_path, text, settings, expected):
    (tmp_path / "c.yaml").write_text(text)
    (config,) = loading.load([str(tmp_path / "c.yaml"), *settings]).runs
    assert config.eval.also == {label: {"name": label} | keys for label, keys in expected.items()}
    (tmp_path / "stored.yaml").write_text(files.dump(config))
    assert loading.load([str(tmp_path / "stored.yaml")]).runs[0].eval == config.eval


def test_a_stored_config_cannot_make_an_evaluation_run_code(run):
    stored = yaml.safe_load((run / "config.yaml").read_text())
    stored["eval"]["also"] = {"harness": {"tasks": ["mine"], "include_path": "tasks"}}
    (run / "config.yaml").write_text(yaml.safe_dump(stored))
    with pytest.raises(pe.UserError, match=r"could run code: name that in eval\.also\.harness\.include_path"):
        loading.load([str(run / "config.yaml")])


def test_a_profile_has_the_chosen_steps_and_no_others(watched):
    def steps_in(folder):
        (path,) = folder.glob("**/*.xplane.pb")
        lines = [
            line for plane in jax.profiler.ProfileData.from_file(str(path)).planes for line in plane.lines
        ]
        return [
            int(dict(event.stats)["step_num"])
            for line in lines
            for event in line.events
            if event.name == "train"
        ]

    traced = {folder.name: steps_in(folder) for folder in (watched / "profile").iterdir()}
    assert traced == {"steps-2-3": [2, 3], "steps-12-12": [12]}


@pytest.mark.slow
def test_fine_tuning_is_evaluated_from_before_its_first_step(command, watched, tmp_path):
    tuning = f"init_from={watched}", "train.lora=2", "train.learning_rate=0.01", "train.profile=false"
    assert main([*command, f"run_dir={tmp_path}", *tuning]) == 0
    losses = logged(tmp_path, "eval/scaled/loss/16")
    assert losses.pop(0) == pytest.approx(logged(watched, "validation_loss/16")[12], abs=1e-6)
    assert losses[12] < losses[4]
    rows = pe.evaluate("length", tmp_path, step="all", lengths=16, tokens=32)
    assert {row["step"]: row["loss"] for row in rows} == pytest.approx(losses, abs=1e-6)


@pytest.mark.slow
@pytest.mark.peer
def test_ruler_and_the_harness_in_training(tiny, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_UPDATE_DOWNLOAD_COUNTS", "0")  # or `datasets` reports each load over the network
    pytest.importorskip("lm_eval")
    (tasks := tmp_path / "tasks").mkdir()
    (tasks / "data.jsonl").write_text('{"text": "tide rock gull salt"}\n{"text": "wind boat"}\n')
    data = {"data_files": {"test": str(tasks / "data.jsonl")}, "cache_dir": str(tmp_path / "cache")}
    task = {"task": "roll", "dataset_path": "json", "dataset_kwargs": data, "test_split": "test"}
    task |= {"output_type": "loglikelihood_rolling", "doc_to_text": "text", "doc_to_target": "text"}
    (tasks / "roll.yaml").write_text(yaml.safe_dump(task))
    harness = {"tasks": ["roll"], "include_path": tasks}
    ruler = {"tasks": ["niah_single_1"], "lengths": [1024], "trials": 1, "new_tokens": 12}
    settings = dict(setting.split("=", 1) for setting in tiny) | {"run_dir": tmp_path / "run"}
    also = {"ruler": ruler | {"every": 8}, "harness": harness | {"every": 8}}
    run = pe.train(None, settings | {"eval.also": also})

    assert list(logged(run.directory, "eval/ruler/score/mean/1024")) == [8, 12]
    in_training = logged(run.directory, "eval/harness/value/roll bits_per_byte")
    afterwards = pe.evaluate("harness", run, step=8, **harness)
    assert in_training[12] < in_training[8]
    assert [row["value"] for row in afterwards if "bits" in row["measure"]] == [pytest.approx(in_training[8])]


@pytest.mark.slow
@pytest.mark.system
def test_two_hosts_evaluate_together(command, watched, tmp_path):
    for process in processes.start_hosts(2, *command, f"run_dir={tmp_path}", "mesh.fsdp=2"):
        processes.finish(process)
    for field in "eval/perplexity/loss/validation/16", "eval/scaled/linear(factor=4)/loss/16":
        assert logged(tmp_path, field) == pytest.approx(logged(watched, field), abs=1e-4)
