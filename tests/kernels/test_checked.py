"""A trained model checks each kernel before it trusts it. Plain XLA stands in for the chip's kernels."""

import logging
import types

import numpy as np
import pytest

import pe_jax as pe
from pe_jax.encodings import ENCODINGS, EXTENSIONS
from pe_jax.kernels import dispatch, reference
from pe_jax.kernels.checks import parity, preflight
from pe_jax.models.heads.tagged import TaggedDecoder
from pe_jax.models.language import LanguageModel
from pe_jax.runs import Trained, sources
from tests import toys
from tests.evaluation.test_rows import Toy


@pytest.fixture
def kernels(monkeypatch, caplog):
    """Installs kernels that scale the keys by these factors. It gives the names of those that are traced."""

    def install(**factors):
        def kernel(name):
            def attend(options, operands):
                served.append((name, operands.q.shape[2]))
                return reference.attend(options, operands._replace(k=factors[name] * operands.k))

            def refusal(options, operands):
                return "it walks" if options.encoding.has("visit") else None

            return types.SimpleNamespace(attend=attend, refusal=refusal, extravagance=lambda *call: None)

        served, real = [], dispatch.load
        monkeypatch.setitem(dispatch._PREFERRED, "cpu", tuple(factors))
        monkeypatch.setattr(dispatch, "load", lambda name: kernel(name) if name in factors else real(name))
        return served

    monkeypatch.setattr(logging.getLogger("pe_jax"), "propagate", True)
    yield install
    for remembers_by_name in (parity._results, preflight._matches):
        remembers_by_name.cache_clear()
    dispatch._compiled.clear_cache()


class Source(Toy):
    def __init__(self, **options):
        self.name, self._model = "toy", toys.model(**{"heads": 6, "kv_heads": 6, "head_dim": 8} | options)

    def abstract_model(self):
        return self._model

    def model(self, mesh):
        return self._model


def users(served):
    """The kernels that served the model, which has six heads, and not its checks, which have two."""
    return {name for name, heads in served if heads == 6}


def outputs(run):
    (row,) = pe.evaluate("perplexity", run, length=16, tokens=16)
    return run.logits(toys.document("a tide")[None]), row["loss"], run.generate(["the tide is"], tokens=3)


def test_logits_evaluation_and_generation_avoid_a_faulty_kernel(kernels, caplog):
    logits, loss, texts = outputs(Trained(Source()))
    served = kernels(tpu=1.5)
    checked = outputs(Trained(Source()))
    np.testing.assert_allclose(checked[0], logits, atol=1e-5)
    assert checked[1:] == (pytest.approx(loss), texts)
    assert (bool(served), users(served)) == (True, set())
    assert "'tpu' ATTENTION KERNEL FAILED ITS CHECK" in caplog.text


def test_the_module_itself_falls_back_from_cudnn_to_the_kernel_that_passes(kernels):
    served = kernels(cudnn=1.5, gpu=1)
    toys.logits(Trained(Source()).module, toys.document("a tide")[None])
    assert users(served) == {"gpu"}


@pytest.mark.slow
def test_an_evaluation_in_training_checks_the_kernels_of_its_own_lengths(
    kernels, tiny, tmp_path, monkeypatch
):
    lengths = set()
    kernels(tpu=1)
    monkeypatch.setattr(parity, "mismatches", lambda encoding, name, case: lengths.add(case.length))
    settings = {"train.steps": 1, "eval.lengths": 64, "run_dir": tmp_path}
    pe.train(None, dict(each.split("=") for each in tiny) | settings)
    assert max(lengths) >= 64


WITH_CACHE = [
    "fox",
    *(pytest.param(x, marks=pytest.mark.slow) for x in [*ENCODINGS, *EXTENSIONS] if x != "fox"),
]


@pytest.mark.parametrize("name", WITH_CACHE)
def test_a_sound_kernel_is_not_accused_in_one_pass_or_from_a_cache(kernels, caplog, name):
    kernels(tpu=1)
    kind = TaggedDecoder if name == "sipe" else LanguageModel
    source = sources.Scaled(Source(), name) if name in EXTENSIONS else Source(encoding=name, kind=kind)
    run = Trained(source)
    run.logits(toys.document("a tide")[None])
    run.generate(["the tide is", "in"], tokens=2)
    assert "FAILED ITS CHECK" not in caplog.text
