"""Two real processes on loopback."""

import json
import signal

import numpy as np

from pe_jax.cli import main
from tests import processes


def test_two_hosts_train_stop_and_evaluate_and_one_resumes(tiny, tmp_path, capsys):
    pod, laptop = tmp_path / "pod", tmp_path / "laptop"
    settings = [*tiny, "train.steps=60", "train.checkpoint_every=20", "eval.every=4", "eval.tokens=24"]
    leader, other = processes.start_hosts(
        2, "train", *settings, f"run_dir={pod}", "mesh.fsdp=2", "mesh.context=2", devices=2
    )
    try:
        assert processes.wait_until(lambda: len(processes.rows(pod)) >= 5, leader), leader.communicate()
        other.send_signal(signal.SIGTERM)  # one host hears it, and both stop at the same step
        assert "Training" in processes.finish(leader, 143)[1]
        assert "Training" not in processes.finish(other, 143)[1]
    finally:
        leader.kill()
        other.kill()

    evaluation = "eval", "length", str(pod), "--lengths=16,40", "--tokens=24", "--json"
    outputs = [
        processes.finish(host)[0] for host in processes.start_hosts(2, *evaluation, "--mesh=context=2")
    ]
    assert main(evaluation) == 0
    scores = [[row["loss"] for row in json.loads(text)] for text in (outputs[0], capsys.readouterr().out)]
    np.testing.assert_allclose(*scores, atol=1e-5)
    assert outputs[1] == ""

    for folder in (pod, laptop):
        assert main(["train", *settings, f"run_dir={folder}"]) == 0
    np.testing.assert_allclose(processes.losses(pod), processes.losses(laptop), atol=1e-4)
    scores = [[row["validation_loss/16"] for row in processes.rows(folder)[3::4]] for folder in (pod, laptop)]
    np.testing.assert_allclose(*scores, atol=1e-4)
