"""The step wastes no work, memory or bytes, on the chips that it is given."""

import re
import shutil

import jax
import pytest

from benchmarks import step_counts
from pe_jax.config import loading
from pe_jax.kernels import chips
from pe_jax.models import remat, sharding
from pe_jax.training import compiler, planning, stages
from pe_jax.training.step import Program
from tests import jaxprs
from tests.training.test_planning import plan

H100 = chips.Chip("gpu", "NVIDIA H100 80GB HBM3")


def run(*settings):
    return loading.load(list(settings)).runs[0]


@pytest.mark.parametrize(
    ("settings", "devices", "expected"),
    [
        ("lm_774m", 8, "fsdp 8"),
        ("lm_774m", 256, "fsdp 64 x tensor 4"),
        ("lm_774m train.accumulate=2", 64, "fsdp 32 x tensor 2"),
        ("lm_774m mesh.tensor=4", 8, "fsdp 2 x tensor 4"),
        ("lm_124m mesh.fsdp=2", 8, "data 4 x fsdp 2"),
        ("lm_124m train.length_schedule={500:16k}", 8, "fsdp 4 x tensor 2"),
        ("lm_128k", 8, "fsdp 8"),
        ("lm_128k", 256, "fsdp 16 x context 16"),
    ],
)
def test_a_presets_mesh_suits_its_chips(settings, devices, expected, monkeypatch):
    monkeypatch.setattr(sharding, "make_mesh", lambda mesh, _, batch_size: mesh.resolved(devices, batch_size))
    assert sharding.describe(stages.make_mesh(run(*settings.split()))) == expected


def test_each_policy_trades_products_for_memory():
    def costs(policy):
        config = run("model.layers=9", "model.dtype=bfloat16", f"model.remat={policy}")
        program = Program(config, config.make_task(), stages.make_mesh(config))
        equations = jaxprs.equations(
            program._gradients, program.state.weights, program.batch, jax.random.key(0)
        )
        forward = next(equation for equation, _ in equations if equation.params.get("length") == 9)
        saved = sum(x.aval.size * x.aval.dtype.itemsize for x in forward.outvars)
        return saved, sum(times for equation, times in equations if equation.primitive.name == "dot_general")

    saved, products = zip(*map(costs, remat.POLICIES), strict=True)
    assert saved[0] > 2 * saved[1] > 4 * saved[2] > 4 * saved[3]
    assert products[0] == products[1] < products[2] < products[3]


def test_an_accelerator_saves_products_by_default(monkeypatch):
    assert (remat.resolve(False), remat.resolve(True)) == ("save_all", "save_attention")
    monkeypatch.setattr(chips, "current", lambda: H100)
    assert (remat.resolve(False), remat.resolve(True)) == ("save_products", "save_attention")


def test_this_jax_knows_each_gpu_option():
    lowered = jax.jit(lambda x: x + 1).lower(1)
    assert lowered.compile(dict(compiler.GPU))(1) == 2
    with pytest.raises(jax.errors.JaxRuntimeError, match="xla_gpu_no_such_option"):
        lowered.compile({"xla_gpu_no_such_option": True})


def test_a_users_own_flags_win(monkeypatch):
    monkeypatch.setenv("XLA_FLAGS", "--xla_gpu_enable_triton_gemm=true --xla_dump_to=x")
    monkeypatch.setenv("LIBTPU_INIT_ARGS", "--xla_enable_async_all_gather=false")
    assert compiler.GPU.keys() - compiler.wanted(H100).keys() == {"xla_gpu_enable_triton_gemm"}
    assert compiler.TPU.keys() - compiler.wanted(chips.Chip("tpu", "TPU v5p")).keys() == {
        "xla_enable_async_all_gather"
    }


def test_options_that_a_tpus_compiler_refuses_are_dropped_with_a_warning(monkeypatch, caplog):
    mesh = stages.make_mesh(run())  # of a CPU, whose compiler knows none of them
    monkeypatch.setattr(chips, "current", lambda: chips.Chip("tpu", "TPU v6e"))
    assert compiler.options(mesh) == {}
    assert "libtpu refuses" in caplog.text


EVERY_MIXER = "model.layers=4", "model.encoding=delta, kda, gated_conv, lag_profile+hope+canon"


@pytest.mark.parametrize("settings", [("model.layers=2",), EVERY_MIXER], ids=["pope", "every mixer"])
def test_the_step_lowers_for_a_tpu_pod(settings):
    config = run("lm_774m", *settings, "train.optimizer=muon")
    program = Program(config, config.make_task(), stages.make_mesh(config))
    sizes, chip = config.mesh.resolved(256, 64), jax.sharding.AbstractDevice("TPU v5e", 1, "tpu")
    mesh = jax.sharding.AbstractMesh(tuple(sizes.values()), tuple(sizes), abstract_device=chip)
    batch = {name: x.update(sharding=sharding.of_batch(x.shape, mesh)) for name, x in program.batch.items()}
    with jax.sharding.use_abstract_mesh(mesh):
        traced = jax.jit(program._step).trace(
            sharding.placed(program.state, mesh), batch, program.seed_and_step(0)
        )
        text = traced.lower(lowering_platforms=("tpu",)).as_text()
    assert set(re.findall(r'kernel_name = "(\w+)"', text)) == {
        "pe_attention_forward",
        "pe_attention_backward",
    }


@pytest.mark.slow
@pytest.mark.compiler
@pytest.mark.skipif(not shutil.which("ptxas"), reason="needs ptxas")
def test_a_step_with_every_mixer_compiles_for_an_h100():
    pytest.importorskip("jax_cuda13_plugin")
    report = plan("lm_124m", *EVERY_MIXER, "train.length=4k", "train.batch_size=4", "--topology=h100:1")
    assert report["fits"]
    assert sorted(line.split()[0] for line in report["attention"]) == [
        "gpu",
        "xla",
    ]  # the far region, and the band


def test_a_plan_keeps_to_jaxs_share_of_a_card(monkeypatch):
    assert planning._memory_limit(chips.CARDS["h100"]) == 60e9 - 2**30
    monkeypatch.setenv("XLA_PYTHON_CLIENT_MEM_FRACTION", ".9")
    assert planning._memory_limit(chips.CARDS["h100"]) == 72e9 - 2**30


@pytest.mark.compiler
@pytest.mark.skipif(not shutil.which("ptxas"), reason="needs ptxas")
@pytest.mark.parametrize(
    ("settings", "layers", "most"),
    [
        ("lm_124m model.encoding=rope", 12, {"traffic": 16.2, "sent": 0.45, "memory": 2.9}),
        pytest.param(
            "lm_774m model.encoding=rope",
            36,
            {"traffic": 62, "sent": 2.8, "memory": 11.4},
            marks=pytest.mark.slow,
        ),
    ],
)
def test_the_counts_on_eight_h100s(settings, layers, most):
    pytest.importorskip("jax_cuda13_plugin")
    counts = step_counts.counts(plan(*settings.split(), "--topology=h100:8"))
    assert {name: counts[name] for name, limit in most.items() if counts[name] > limit} == {}
    assert 0.99 < counts["products"] < 1.02
    assert counts["kernels"] == 3 * layers
    assert counts["overlapped"] > 0.4
