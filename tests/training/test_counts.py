"""The counts of a compiled program, against XLA's own and against sums by hand."""

import jax
import jax.numpy as jnp
import pytest
from jax import lax

from pe_jax.training import counts

PROGRAM = """
%cast (p: f32[4,100], i: s32[]) -> bf16[1,100] {
  %p = f32[4,100]{1,0} parameter(0)
  %i = s32[] parameter(1)
  %row = f32[1,100]{1,0} dynamic-slice(%p, %i, %i), dynamic_slice_sizes={1,100}
  ROOT %narrow = bf16[1,100]{1,0} convert(%row)
}

%body (state: (f32[4,100], s32[])) -> (f32[4,100], s32[]) {
  %stack = f32[4,100]{1,0} get-tuple-element(%state), index=0
  %index = s32[] get-tuple-element(%state), index=1
  %shard = bf16[1,100]{1,0} fusion(%stack, %index), kind=kLoop, calls=%cast
  %start = (bf16[1,100], bf16[4,100]) all-gather-start(%shard), replica_groups=mesh['a'=2,'b'=4] {'b'}
  %kernel = bf16[8] custom-call(%shard), custom_call_target="mosaic_gpu_v2"
  %whole = bf16[4,100] all-gather-done(%start)
  %sum = bf16[4,100] all-reduce(%whole), replica_groups=[4,2]<=[8], to_apply=%add
}

%condition (state: (f32[4,100], s32[])) -> pred[] {
  %limit = s32[] constant(3)
}

ENTRY %main (x: f32[4,100]) -> f32[1,100] {
  %x = f32[4,100]{1,0} parameter(0)
  %loop = (f32[4,100], s32[]) while(%x), condition=%condition, body=%body
  %copied = f32[4,100]{0,1} copy(%x)
  ROOT %mine = f32[1,100]{1,0} reduce-scatter(%copied), replica_groups={{0,1,2,3},{4,5,6,7}}
}
"""


def test_collectives_traffic_and_kernels_are_counted_for_each_turn_of_a_loop():
    assert counts.count(PROGRAM, 8) == counts.Counts(
        flops=0,
        bytes_sent=3 * (3 * 200 + 800) + 1200,
        bytes_overlapped=3 * 3 * 200,
        memory_traffic=3 * (400 + 4 + 200) + 2 * 1600,
        kernel_calls=3,
    )


def test_collectives_that_share_a_channel_and_a_name_each_count():
    permute = 'f32[4] collective-permute-start(%x), channel_id=1, metadata={op_name="ring"}'
    program = f"ENTRY %main (x: f32[4]) -> f32[4] {{\n  %x = f32[4] parameter(0)\n  %a = {permute}\n  %b = {permute}"
    assert counts.count(program, 2).bytes_sent == 2 * 16


def test_a_scans_products_are_counted_for_each_layer():
    def layers(x, stack):
        return lax.scan(lambda x, kernel: (jnp.tanh(x @ kernel), None), x, stack)[0]

    compiled = jax.jit(layers).lower(jnp.ones((3, 7)), jnp.ones((5, 7, 7))).compile()
    assert counts.count(compiled.as_text(), 1).flops == 5 * 2 * 3 * 7 * 7


@pytest.mark.parametrize(("stride", "padding", "dilation"), [(1, 0, 1), (2, 3, 1), (3, 0, 4)])
def test_a_convolution_has_the_flops_that_xla_gives_it(stride, padding, dilation):
    def convolve(image, kernel):
        return lax.conv_general_dilated(image, kernel, [stride], [(padding, padding)], [dilation])

    lowered = jax.jit(convolve).lower(jnp.ones((2, 3, 9)), jnp.ones((5, 3, 4)))
    text = lowered.compiler_ir("hlo").as_hlo_module().to_string()
    assert counts.count(text, 1).flops == lowered.cost_analysis()["flops"]
