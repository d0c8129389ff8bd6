"""The Hopper kernels under the real compilers, down to ptxas, without a card."""

import dataclasses
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pe_jax as pe
from pe_jax.errors import UserError
from pe_jax.kernels import dispatch, gpu, parity
from pe_jax.kernels.gpu import cards, listing, pairwise
from pe_jax.kernels.parity import Case

pytestmark = pytest.mark.compiler

LONG = Case(length=1024, heads=4, kv_heads=2, head_dim=128, dtype="bfloat16")
EVERY_MASK = {"length": 1000, "packed": True, "window": 300, "offsets": True, "return_lse": True}

# A `query` or `key` hook changes only the kernels' widths, so RoPE stands for NoPE and XPos too.
VARIANTS = {
    "rope": (pe.RoPE(), {}),
    "rope, 64 wide, unmasked": (pe.RoPE(), {"head_dim": 64, "is_causal": False, "dtype": "float16"}),
    "rope, 64 wide, every mask": (pe.RoPE(), {"head_dim": 64, **EVERY_MASK}),
    "rope, every mask": (pe.RoPE(), EVERY_MASK),
    "pope, 64 wide": (pe.PoPE(), {"head_dim": 64, "dtype": "float16"}),
    "pope, 96 wide": (pe.PoPE(), {"head_dim": 96}),
    "pope, every mask": (pe.PoPE(), EVERY_MASK),
    "alibi, 64 wide": (pe.ALiBi(), {"head_dim": 64, "dtype": "float16"}),
    "alibi, every mask": (pe.ALiBi(), EVERY_MASK),
    "t5, 64 wide, unmasked": (pe.T5Bias(), {"head_dim": 64, "is_causal": False}),
    "t5, every mask": (pe.T5Bias(), EVERY_MASK),
    "fox, every mask": (pe.FoX(), EVERY_MASK),
    "kerple, every mask": (pe.KERPLE(), EVERY_MASK),
}


@dataclasses.dataclass(frozen=True)
class EveryOperation(pe.Encoding):
    def score(self, params, logits, rows, cols, context):
        lag = rows.positions - cols.positions
        odd, near = lag % 2 != 0, jnp.abs(lag) // 3 <= 4
        keep = (odd & near | ~(lag >= 0)) ^ (jnp.maximum(-lag * lag, jnp.minimum(lag, 5)) > 3)
        x = jnp.square(logits) + keep.astype(jnp.float32) + lag.astype(bool).astype(jnp.float32)
        y = (
            jnp.log1p(jnp.sqrt(x))
            + jax.lax.rsqrt(x) * jnp.exp2(-x)
            - jnp.exp(-x) / jnp.log(x)
            + x**-2
            + x**1.5
        )
        return jnp.where(keep | (x < 1) | (x == 2), jnp.tanh(y), jax.nn.sigmoid(jnp.clip(y, -4.0, 4.0)))


@pytest.fixture(autouse=True)
def compilers():
    if jax.__version_info__ < gpu.MIN_JAX:
        pytest.skip("Mosaic GPU needs a later jax")
    if not shutil.which("ptxas"):
        pytest.skip("ptxas is not on the PATH")
    try:
        cards.h100s()
    except UserError:
        pytest.skip("jax's CUDA plug-in is not installed")


@pytest.mark.parametrize(("encoding", "changes"), VARIANTS.values(), ids=VARIANTS)
def test_each_variant_uses_wgmma_and_tma_and_fits_without_spills(encoding, changes):
    program = listing.compile_attention(encoding, dataclasses.replace(LONG, **changes))
    names = {kernel.name.removeprefix("attention_") for kernel in program.kernels}
    assert names in ({"forward", "dq", "dkv"}, {"forward", "dq", "dk", "dv"})
    assert 0 < program.shared_bytes <= cards.SHARED_MEMORY
    for kernel in program.kernels:
        assert kernel.architecture == "sm_90a"
        assert "wgmma.mma_async" in kernel.ptx and "cp.async.bulk.tensor" in kernel.ptx
        assert (kernel.name, kernel.spilled_bytes, kernel.serialized) == (kernel.name, 0, False)
        assert kernel.registers == 168  # with any other count, the workers' request would wait for ever


def test_every_operation_that_a_hook_may_use_compiles(monkeypatch):
    used = set()

    def noting(name, operation):
        return lambda *args, **kwargs: used.add(name) or operation(*args, **kwargs)

    monkeypatch.setattr(
        pairwise, "OPERATIONS", {name: noting(name, op) for name, op in pairwise.OPERATIONS.items()}
    )
    program = listing.compile_attention(EveryOperation(), dataclasses.replace(LONG, head_dim=64))
    assert len(program.kernels) == 3
    assert used == set(pairwise.OPERATIONS)


def test_memory_is_linear_in_the_length():
    def temporary_bytes(length):
        case = dataclasses.replace(LONG, length=length, batch=1, heads=2, head_dim=64)
        return listing.compile_attention(pe.T5Bias(), case).compiled.memory_analysis().temp_size_in_bytes

    assert 1.5 < temporary_bytes(32_768) / temporary_bytes(16_384) < 2.2


def test_a_mesh_of_eight_chooses_the_kernels_for_ring_attention_under_vmap_and_checkpoint():
    mesh = jax.sharding.Mesh(np.reshape(cards.h100s(8), (2, 2, 2)), ("data", "context", "tensor"))
    inputs, options = parity.example(pe.ALiBi(), dataclasses.replace(LONG, head_dim=64))

    @jax.checkpoint
    def loss(q, inputs):
        return jnp.square(pe.attention(**inputs | {"q": q}, **options).astype(jnp.float32)).sum()

    with dispatch.recording() as choices:
        step = jax.vmap(jax.grad(loss), (0, None))
        program = listing.compile_for_h100(step, np.stack([inputs["q"]] * 3), inputs, mesh=mesh)
    assert {choice.implementation for choice in choices} == {"gpu"}
    assert {"attention_forward", "attention_dq"} <= {kernel.name for kernel in program.kernels}
