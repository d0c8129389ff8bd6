"""train.py through each GPU kernel, in the interpreter, and through the Ampere kernels' PTX, in the simulator."""

import gzip
import json

import jax
import numpy as np
import pytest

from pe_jax.kernels import gpu
from tests import processes
from tests.kernels.compilers import require_compilers

pytestmark = pytest.mark.skipif(jax.__version_info__ < gpu.MIN_JAX, reason="Mosaic GPU needs a later jax")


@pytest.fixture(scope="module")
def train(tmp_path_factory, data_dir):
    """On short passages of a real book, so that most rows hold two documents."""
    folder = tmp_path_factory.mktemp("kernels")
    text = gzip.decompress((data_dir / "books/1342-0.txt.gz").read_bytes()).decode()
    passages = (json.dumps({"text": text[start : start + 100]}) for start in range(5000, 15_000, 100))
    (folder / "book.jsonl").write_text("\n".join(passages))
    settings = [f"data.path={folder / 'book.jsonl'}", "data.tokenizer=bytes", "model.encoding=pope+alibi"]
    settings += [
        "model.layers=1",
        "model.width=32",
        "model.heads=1",
        "model.dtype=bfloat16",
        "model.init_scale=0.3",
    ]
    settings += ["train.length=127", "train.batch_size=1", "train.steps=4", "train.warmup_steps=1"]
    settings += ["train.learning_rate=0.02", "train.log_every=1", "eval.lengths=64", "eval.tokens=8"]

    def train(name, attention):
        run = folder / name
        processes.finish(
            processes.start("train", *settings, f"model.attention={attention}", f"run_dir={run}")
        )
        assert json.loads((run / "run.json").read_text())["attention"].startswith(attention)
        return [(row["loss"], row["gradient_norm"]) for row in processes.rows(run)]

    return train, train("xla", "xla")


@pytest.mark.parametrize("card", ["a100", "h100"])
def test_the_losses_are_those_of_xla(train, card, monkeypatch):
    run, expected = train
    monkeypatch.setenv("PE_JAX_CARD", card)
    actual = run(card, "gpu")
    assert expected[-1][0] < expected[0][0] - 0.5
    np.testing.assert_allclose(np.array(actual)[:, 0], np.array(expected)[:, 0], rtol=3e-3)
    np.testing.assert_allclose(actual, expected, rtol=3e-2)


@pytest.mark.slow
@pytest.mark.compiler
def test_the_losses_through_the_simulated_ptx_are_those_of_xla(tmp_path, data_dir):
    """A larger model for longer, on passages of three books. Each row holds two or three documents."""
    require_compilers()
    passages = []
    for name in ("1342-0", "345", "768"):
        text = gzip.decompress((data_dir / f"books/{name}.txt.gz").read_bytes()).decode()
        passages += [json.dumps({"text": text[start : start + 150]}) for start in range(9000, 39_000, 150)]
    (tmp_path / "books.jsonl").write_text("\n".join(passages))
    settings = [f"data.path={tmp_path / 'books.jsonl'}", "data.tokenizer=bytes", "model.encoding=pope"]
    settings += ["model.layers=2", "model.width=64", "model.heads=1", "model.dtype=bfloat16"]
    settings += ["model.init_scale=0.2", "train.length=256", "train.batch_size=2", "train.steps=20"]
    settings += ["train.warmup_steps=2", "train.learning_rate=0.01", "train.log_every=1"]
    settings += ["eval.lengths=128", "eval.tokens=128"]

    def train(attention, before=""):
        run = tmp_path / attention
        arguments = *settings, f"model.attention={attention}", f"run_dir={run}"
        processes.finish(processes.start("train", *arguments, before=before))
        assert json.loads((run / "run.json").read_text())["attention"].startswith(attention)
        print(attention, [round(loss, 4) for _, loss in processes.losses(run)])
        return np.array([(row["loss"], row["gradient_norm"]) for row in processes.rows(run)]).T

    expected_losses, expected_norms = train("xla")
    losses, norms = train("gpu", before="from tests.kernels.ptx import card; card.install()")
    assert expected_losses[-1] < expected_losses[0] - 2
    np.testing.assert_allclose(losses, expected_losses, rtol=3e-3)
    np.testing.assert_allclose(norms, expected_norms, rtol=3e-2)
