"""A step of decoding changes the cache in place: as compiled for a CPU and a GPU, and as lowered for a TPU."""

import re
import shutil

import jax
import numpy as np
import pytest

from benchmarks import decoding
from pe_jax.errors import UserError
from pe_jax.kernels.gpu import cards
from pe_jax.models import cpu, weights
from pe_jax.models.config import ModelConfig
from tests import toys

BATCH, CAPACITY, WINDOW = 4, 4100, 2050
SHAPE = {"encoding": "rope, pope", "window": (WINDOW, None), "width": 256, "heads": 4, "kv_heads": 2}


def lowered(mesh, **changes):
    config = ModelConfig(**SHAPE | {"layers": 12, "dtype": "bfloat16"} | changes)
    return decoding.lowered_step(config, mesh, BATCH, CAPACITY)


def test_on_a_cpu_a_step_has_no_room_for_a_copy_of_any_keys_or_values():
    step, caches = lowered(jax.sharding.Mesh(jax.devices()[:1], ("data",)), layers=2, dtype="float32")
    memory = step.compile().memory_analysis()
    assert memory.alias_size_in_bytes >= decoding.size(caches)
    assert memory.temp_size_in_bytes < decoding.size(caches[0].mixer.keys.v)


def test_on_a_cpu_each_stage_reads_its_weights_where_they_lie_and_training_can_still_donate_them():
    arrays = weights.split(toys.model(layers=3, width=32).body.stacks)[1]
    stack = arrays["0.mlp.up.kernel"]
    starts = [stage["0.mlp.up.kernel"].unsafe_buffer_pointer() for stage in cpu.stages(arrays)]
    assert starts == [stack.unsafe_buffer_pointer() + n * stack[0].nbytes for n in range(3)]
    before = np.array(stack, copy=True)
    np.testing.assert_array_equal(jax.jit(lambda x: -x, donate_argnums=0)(stack), -before)


@pytest.mark.compiler
def test_for_a_tpu_the_cache_is_donated_and_is_written_one_token_at_a_time():
    device = jax.sharding.AbstractDevice("TPU v5 lite", 1, "tpu")
    step, caches = lowered(jax.sharding.AbstractMesh((1,), ("data",), abstract_device=device))
    text, stack = step.as_text(), rf"tensor<6x{BATCH}x2x(?:{WINDOW}|{CAPACITY})x\d+xbf16>"
    arguments = re.findall(rf"{stack}( {{[^%]*)?", next(x for x in text.splitlines() if "@main" in x))[:4]
    assert (
        all("tf.aliasing_output" in x or "jax.buffer_donor" in x for x in arguments) and len(arguments) == 4
    )
    makers = re.findall(rf"= (?:stablehlo\.)?(\w+)[^\n]*-> {stack}\n", text)
    writes = re.findall(rf"dynamic_update_slice[^\n]*\({stack}, tensor<1x{BATCH}x2x1x\d+xbf16>", text)
    assert makers == ["dynamic_update_slice"] * 4 and len(writes) == 2 * len(caches)
    assert "tpu_custom_call" not in text and "stablehlo.pad" not in text


@pytest.mark.compiler
@pytest.mark.skipif(not shutil.which("ptxas"), reason="ptxas is not on the PATH")
def test_for_a_gpu_the_cache_is_its_own_output_and_no_stack_is_copied():
    try:
        mesh = jax.sharding.Mesh(cards.absent("h100"), ("data",))
    except UserError:
        pytest.skip("jax's CUDA plug-in is not installed")
    step, caches = lowered(mesh)
    compiled = step.compile()
    memory = compiled.memory_analysis()
    assert memory.alias_size_in_bytes >= decoding.size(caches)
    assert memory.temp_size_in_bytes < decoding.size(caches[0].mixer.keys.v)
