import json
import re
import shutil

import pytest

from pe_jax.errors import UserError
from pe_jax.kernels.tpu import topology
from pe_jax.training import counts, planning
from tests import processes

needs_libtpu = pytest.mark.skipif(not topology.has_compiler(), reason="needs jax[tpu]")


def plan(*arguments):
    return json.loads(processes.finish(processes.start("plan", *arguments, "--json"))[0])


def test_collectives_are_read_from_a_compiled_program():
    program = """
      %a = bf16[8,128]{1,0:T(8,128)(2,1)} all-gather(%x), channel_id=1, dimensions={0}
      %a.1 = bf16[8,128]{1,0} all-gather(%y), channel_id=1, dimensions={0}
      %b = (f32[4]{0}, f32[4]{0}, u32[], u32[]) collective-permute-start(%x), channel_id=2
      %c = f32[4]{0} collective-permute-done(%b)
      %d = (f32[], pred[3]{0}) all-reduce(%x, %y), channel_id=3
    """
    assert [tuple(row.values()) for row in counts.collectives(program)] == [
        ("all-gather", "bf16[8,128]", 2048, 1),
        ("collective-permute", "f32[4]", 16, 1),
        ("all-reduce", "f32[]", 4, 1),
        ("all-reduce", "pred[3]", 3, 1),
    ]


@needs_libtpu
@pytest.mark.compiler
@pytest.mark.parametrize(
    ("arguments", "parameters", "length"),
    [
        ("lm_774m", 774e6, 1024),
        ("lm_128k model.width=256 model.heads=4 data.vocab_size=1024 train.length=32k", 19.9e6, 32_768),
        pytest.param("lm_128k", 1.17e9, 131_072, marks=pytest.mark.slow),
    ],
)
def test_a_pod_runs_the_kernels_and_gathers_no_whole_sequence(arguments, parameters, length):
    report = plan(*arguments.split(), "data.path=/no/such/corpus", "--topology=v5e:16x16")
    assert (report["fits"], report["chips"]) == (True, 256)
    assert report["parameters"] == pytest.approx(parameters, rel=0.02)
    assert report["kernels"] >= 2
    assert report["attention"][0].startswith("tpu for PoPE")
    gathered = [row["array"] for row in report["collectives"] if row["kind"] == "all-gather"]
    assert gathered
    assert not [array for array in gathered if re.match(rf"b?f\d+\[(\d+,)+{length},", array)]


@needs_libtpu
@pytest.mark.compiler
def test_a_step_that_is_too_large_does_not_fit():
    report = plan("model.width=8192", "model.heads=64", "model.layers=8", "--topology=v5e:2x2")
    assert not report["fits"]
    assert report["memory_per_chip"] > report["memory_limit"]


@pytest.mark.compiler
@pytest.mark.skipif(not shutil.which("ptxas"), reason="needs ptxas")
def test_the_step_compiles_for_eight_h100s():
    pytest.importorskip("jax_cuda13_plugin")
    settings = "model.width=256", "model.heads=4", "data.vocab_size=1024", "mesh.tensor=2", "mesh.context=2"
    report = plan("lm_124m", *settings, "--topology=h100:8")
    assert (report["fits"], report["chips"]) == (True, 8)
    assert report["attention"][0].startswith("gpu for PoPE")
    assert report["kernels"] >= 2


ENCODINGS = ["rope", "pope", "3*pope+window(32), nope", "alibi", "t5", "fox"]


@pytest.mark.compiler
@pytest.mark.skipif(not shutil.which("ptxas"), reason="needs ptxas")
@pytest.mark.parametrize(
    ("topology", "encoding"),
    [
        pytest.param(
            topology, encoding, marks=[pytest.mark.slow] * ((topology, encoding) != ("a100:8", "pope"))
        )
        for topology in ("a100:8", "l4:1", "h100:8", "b200:8")
        for encoding in ENCODINGS
    ],
)
def test_lm_124m_as_shipped_compiles_with_a_fused_kernel(topology, encoding):
    pytest.importorskip("jax_cuda13_plugin")
    report = plan("lm_124m", f"model.encoding={encoding}", f"--topology={topology}")
    assert {line.split()[0] for line in report["attention"]} == {"gpu"}
    assert report["kernels"] >= 3


@pytest.mark.parametrize(
    ("topology", "cause"),
    [("a1000:8", "did you mean 'a100'"), ("l4", "as l4:8"), ("b200:99999999", "up to 4096")],
)
def test_a_wrong_topology_is_named(topology, cause):
    with pytest.raises(UserError, match=cause):
        planning.devices(topology)
