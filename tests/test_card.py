"""`make card`: its runner, its figures, and a rehearsal of every stage on the CPU."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time

import pytest

from benchmarks.card import __main__ as card
from benchmarks.card import figures, runner, stages, targets
from pe_jax.cli import main

MACHINE = {"card": "NVIDIA L4", "versions": "jax 1", "memory": 0, "is_hopper": True}


def test_the_docs_show_the_recorded_figures():
    assert figures.SECTION.findall(figures.PAGE.read_text()) == [figures.render(figures.FILE)]


@pytest.fixture
def stand_in(tmp_path, monkeypatch):
    """Jobs that start at once. Each notes its process, and then runs the Python that it has for a function."""
    (tmp_path / "benchmarks/card").mkdir(parents=True)
    (tmp_path / "benchmarks/card/__init__.py").touch()
    (tmp_path / "benchmarks/__init__.py").touch()
    (tmp_path / "benchmarks/card/jobs.py").write_text(
        "import os, signal, sys, time\n"
        "signal.signal(signal.SIGTERM, signal.SIG_IGN)\n"
        "open(sys.argv[3], 'w').write('{\"process\": %d}\\n' % os.getpid())\n"
        "exec(sys.argv[1])\n"
    )
    monkeypatch.setattr(runner, "ROOT", tmp_path)
    monkeypatch.setattr(runner, "GRACE", 0.1)


def is_alive(process):
    try:
        os.kill(process, 0)
    except ProcessLookupError:
        return False
    return True


def eventually(condition):
    deadline = time.monotonic() + 60
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.02)
    return condition()


def test_a_job_that_hangs_is_killed_and_keeps_its_rows_and_the_next_one_runs(tmp_path, stand_in):
    jobs = [stages.Job("hang", "time.sleep(600)", {}), stages.Job("end", "", {})]
    stage = stages.Stage(jobs, at_once=1, patience=3, meanwhile=stages.Job("aside", "os.mkdir('aside')", {}))
    (_, hung), (_, ended) = runner.run_stage(stage, stages.Setting(MACHINE, tmp_path, None, toy=True))
    assert (hung["status"], ended["status"]) == ("failed: no end in 3 s", "done")
    assert not is_alive(hung["rows"][0]["process"])
    assert (tmp_path / "aside").exists()


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT, signal.SIGKILL])
def test_a_stopped_runner_ends_its_job(tmp_path, stand_in, number):
    script = (
        "import pathlib, sys; from benchmarks.card import runner, stages\n"
        "runner.ROOT, runner.GRACE = pathlib.Path(sys.argv[1]), 0.1\n"
        "runner.run(stages.Job('long', 'time.sleep(90)', {}), runner.ROOT, 90)"
    )
    rows = tmp_path / "logs/long.jsonl"
    with subprocess.Popen([sys.executable, "-c", script, tmp_path], cwd=figures.ROOT) as process:
        assert eventually(lambda: rows.exists() and rows.read_text())
        process.send_signal(number)
    assert eventually(lambda: not is_alive(json.loads(rows.read_text())["process"]))


@pytest.mark.parametrize(
    ("code", "status"),
    [
        (
            "import jax; jax.eval_shape(lambda: jax.numpy.zeros(2).reshape(3))",
            "failed: TypeError: cannot reshape array of shape (2,) (size 2) into shape 3 (size 3)",
        ),
        (
            "import atexit; atexit.register(lambda: 1 / 0); raise ValueError('\\nthe cause,\\n  in two lines')",
            "failed: ValueError: the cause, in two lines",
        ),
        ("print('error: no torch'); sys.exit(3)", "skipped: no torch"),
        (
            "print('step 1', flush=True); os.kill(os.getpid(), 9)",
            f"failed: {signal.strsignal(9)}: exit status 137",
        ),
        (
            "print('F0102 10:00:00.1 7 launch.cc:9] Check failed: x', flush=True); os.kill(os.getpid(), 9)",
            f"failed: {signal.strsignal(9)}: Check failed: x",
        ),
    ],
    ids=["while tracing", "before noise at exit", "skipped", "killed", "in C++"],
)
def test_a_failed_job_gives_its_real_error(tmp_path, stand_in, code, status):
    assert runner.run(stages.Job("bad", code, {}), tmp_path, 200)["status"] == status


def test_a_run_that_train_py_refuses_is_a_failure_with_that_reason(tmp_path):
    job = stages.Job("bad", "train", {"settings": ["lm_124m", "train.stepz=1"]})
    assert runner.run(job, tmp_path, 200)["status"].startswith("failed: unknown key 'train.stepz'")


def test_what_matters_most_runs_first_and_what_may_time_out_runs_last(tmp_path):
    setting = stages.Setting(MACHINE, tmp_path, tmp_path, toy=False)
    order = stages.schedule([], setting)
    (_, checks), (_, training), (_, attention) = order[:3]
    assert {job.function for job in checks.jobs} == {"check", "repeat"}
    assert not any(job.imitate for job in checks.jobs)
    assert checks.seconds + training.patience < 8 * 60
    assert [training.jobs[0].name, training.jobs[-1].name] == ["RoPE", "RoPE in torch"]
    assert attention.jobs[-1].name == "t5, flex"
    assert training.at_once == attention.at_once == 1

    def jobs_of(schedule):
        return sorted((name, job.name) for name, stage in schedule for job in stage.jobs)

    assert jobs_of(order) == jobs_of(stages.schedule(list(stages.STAGES), setting))
    compared = {(x.stage, job) for x in targets.TARGETS for job in (x.job, x.peer)}
    assert compared <= set(jobs_of(order))


def test_a_slow_contender_is_not_given_a_longer_length(monkeypatch):
    from benchmarks import attention
    from benchmarks.card import jobs

    monkeypatch.setattr(attention, "problem", lambda _, length, **__: length)
    monkeypatch.setattr(attention, "measure", lambda length, *_, **__: {"ms": length / 8, "error": 0})
    rows = jobs.attend("t5", "flex", [2048, 16_384, 65_536], toy=False)
    assert [row.get("ms") or row["Status"][:7] for row in rows] == [256, 2048, "not run"]


def test_each_target_is_a_ratio_of_figures_from_the_same_code():
    def outcome(*rows, code="a"):
        return {"rows": rows, "code": code, "versions": "jax 1"}

    def times(*ms):
        return outcome(*({"Length": 1000 * 2**n, "ms": x} for n, x in enumerate(ms)))

    training = {"RoPE": outcome({"Tokens/s": 500}), "RoPE in torch": outcome({"Tokens/s": 400})}
    training["PoPE"] = outcome({"Tokens/s": 500}, code="b")
    attention = {"rope, pe_jax": times(1, 6), "rope, cudnn": times(1, 5), "alibi, pe_jax": times(1)}
    attention |= {"t5, pe_jax": times(1, 2), "t5, flex": times(4)}
    assert [row["Measured"] for row in targets.rows({"training": training, "attention": attention})] == [
        "met: 1.25",
        "not run",
        "missed: 1.00 at 1,000 tokens; 1.20 at 2,000 tokens",
        "not run",
        "met: 0.25 at 1,000 tokens",
    ]


def test_only_what_is_done_with_these_versions_is_skipped_and_running_out_of_time_loses_nothing(tmp_path):
    book = figures.Book(tmp_path / "figures.json", MACHINE)
    book.record("training", "RoPE", {"status": "done", "rows": [{"Tokens/s": 1000}]})
    book.record("training", "PoPE", {"status": "failed: a | b", "rows": []})
    assert book.has("training", "RoPE") and not book.has("training", "PoPE")
    later = figures.Book(book.file, MACHINE | {"versions": "jax 2"})
    assert not later.has("training", "RoPE")
    later.record("training", "RoPE", {"status": "not reached", "rows": []})
    assert figures.render(book.file).splitlines()[-2:] == [
        "| RoPE | 1,000 |  |",
        "| PoPE |  | failed: a \\| b |",
    ]


def test_the_full_stages_name_real_jobs_and_settings(tmp_path):
    from benchmarks.card import jobs
    from pe_jax.config import loading
    from pe_jax.kernels.checks.parity import Case
    from pe_jax.models.config import ModelConfig

    every = [
        job
        for stage in stages.STAGES.values()
        for job in stage(stages.Setting(MACHINE, tmp_path, tmp_path, False)).jobs
    ]
    assert len({job.name for job in every}) == len(every) and all(
        hasattr(jobs, job.function) for job in every
    )
    assert {job.imitate for job in every} == {"", "a100", "b200"}
    assert all(Case(**job.arguments["case"]) for job in every if "case" in job.arguments)
    assert all(ModelConfig(**job.arguments["model"]) for job in every if "model" in job.arguments)
    runs = [loading.load(job.arguments["settings"]).runs for job in every if "settings" in job.arguments]
    assert [(run.model.width, run.train.steps) for (run,) in runs] == [(768, 60)] * 4 + [(96, 24_000)] * 4
    (hybrid,) = loading.load(["pope_hybrid", "data.path=books"]).runs
    assert runs[2][0].model.encoding == hybrid.model.encoding


@pytest.fixture(scope="module")
def probe(tmp_path_factory):
    return runner.probe(tmp_path_factory.mktemp("probe"))


@pytest.fixture
def rehearse(tmp_path, data_dir, probe, monkeypatch):
    """A function from the command's arguments to the first row of each job that is done."""
    monkeypatch.setattr(runner, "probe", lambda _: probe)
    books = tmp_path / "books"
    books.mkdir()
    for book in sorted((data_dir / "books").glob("*.gz"), key=os.path.getsize)[:3]:
        shutil.copy(book, books)

    def rehearse(*arguments):
        status = card.main([*arguments, "--toy", f"--books={books}", f"--work={tmp_path}"])
        stages = json.loads((tmp_path / "toy/figures.json").read_text())["cards"]["cpu"]
        outcomes = {job: outcome for jobs in stages.values() for job, outcome in jobs.items()}
        assert status == 0, outcomes
        return {job: outcome["rows"][0] for job, outcome in outcomes.items() if outcome["status"] == "done"}

    return rehearse


@pytest.mark.slow
@pytest.mark.skipif(sys.version_info < (3, 12), reason="Mosaic GPU needs a later jax")
@pytest.mark.parametrize(
    ("stage", "jobs", "figure"),
    [
        (
            "kernels",
            {"gpu as h100: alibi", "gpu as a100: alibi", "gpu as h100: the same bits"},
            "Largest error",
        ),
        ("attention", {"pope, pe_jax", "pope, cudnn", "pope, packed, gpu"}, "TFLOP/s"),
        ("training", {"RoPE"}, "Tokens/s"),
        ("decoding", {"rope, decoding"}, "Step (ms)"),
        ("indexing", {"RoPE, seed 0"}, "test accuracy"),
        ("conversion", {"PoPE, matched first"}, "Loss at 64"),
    ],
)
def test_each_stage_at_toy_size(tmp_path, tiny, rehearse, stage, jobs, figure):
    model = tmp_path / "model"
    if stage == "conversion":
        assert main(["train", *tiny, "model.encoding=rope", "train.steps=1", f"run_dir={model}"]) == 0
    rows = rehearse(stage, f"--model={model}")
    assert jobs <= {job for job, row in rows.items() if figure in row}


@pytest.mark.peer
def test_the_model_in_torch_is_as_large_as_ours_and_learns(rehearse):
    pytest.importorskip("torch")
    assert rehearse("training", "--only=torch")["RoPE in torch"]["Last loss"] < 4
