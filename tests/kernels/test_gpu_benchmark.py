"""The attention benchmark's own code, run on the CPU."""

import functools

import jax
import numpy as np
import pytest

from benchmarks import attention
from tests.kernels import cudnn_card


@pytest.mark.parametrize(
    ("peer", "arguments"),
    [
        ("XLA + cuDNN", "--smoke gpu --encodings pope"),
        pytest.param("XLA + splash", "--smoke tpu --encodings pope", marks=pytest.mark.slow),
        pytest.param("flex", "--smoke gpu --forward --encodings rope pope alibi t5", marks=pytest.mark.peer),
    ],
)
@pytest.mark.filterwarnings("ignore:flex_attention called without torch.compile")
def test_the_peer_computes_the_same_attention(capsys, peer, arguments):
    if peer == "flex":
        pytest.importorskip("torch")
    attention.main([*arguments.split(), "--head-dim=64"])
    printed = capsys.readouterr().out
    errors = [
        float(line.split()[-1]) for line in printed.splitlines() if peer in line and "skipped" not in line
    ]
    assert "FAILED" not in printed
    assert len(errors) == len(arguments.partition("--encodings")[2].split()) and max(errors) < 0.03


def test_without_an_accelerator_it_says_so_and_times_nothing(capsys):
    if jax.default_backend() != "cpu":
        pytest.skip("there is an accelerator")
    with pytest.raises(SystemExit, match="2"):
        attention.main([])
    printed = capsys.readouterr()
    assert "no GPU or TPU" in printed.err and not printed.out


def test_packed_rows_reach_cudnn_itself_and_count_only_the_pairs_within_a_document(monkeypatch):
    problem = attention.problem("rope", 160, tokens=320, heads=2, head_dim=16, backward=True, documents=4)
    same_document = problem.segment_ids[:, :, None] == problem.segment_ids[:, None, :]
    assert np.unique(problem.segment_ids).tolist() == [1, 2, 3, 4]
    assert problem.flops == 7 * same_document.sum() * 2 * 16

    cudnn_card.install(monkeypatch, "NVIDIA H100 PCIe", "9.0", cuda=12_080)  # a CUDA that `gpu` refuses
    monkeypatch.setattr(cudnn_card, "calls", [])
    assert attention.measure(problem, functools.partial(attention.ours, "cudnn"), rounds=1)["error"] < 0.03
    assert set(cudnn_card.calls) == {"forward", "backward"}
