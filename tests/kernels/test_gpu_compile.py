"""The GPU kernels under the real compilers, down to ptxas, without a card."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pe_jax as pe
from benchmarks import gpu_kernels, gpu_listing
from pe_jax.errors import UserError
from pe_jax.kernels import chips, dispatch
from pe_jax.kernels.checks import parity
from pe_jax.kernels.checks.parity import Case
from pe_jax.kernels.gpu import cards
from pe_jax.kernels.gpu.common import pairwise
from tests.kernels.compilers import require_compilers

pytestmark = pytest.mark.compiler

LONG = Case(length=1024, heads=4, kv_heads=2, head_dim=128, dtype="bfloat16")
EVERY_MASK = {
    "length": 1000,
    "packed": True,
    "window": 300,
    "offsets": True,
    "return_lse": True,
    "key_start": True,
    "key_stop": True,
}
EVERYTHING = EVERY_MASK | {"soft_cap": 50.0, "sinks": True, "dropout_rate": 0.1}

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
    "alibi, given positions": (pe.ALiBi(), {"scattered": True}),
    "axial alibi, every mask": (pe.AxialALiBi(), {"axes": 2, **EVERY_MASK}),
    "t5, 64 wide, unmasked": (pe.T5Bias(), {"head_dim": 64, "is_causal": False}),
    "t5, every mask": (pe.T5Bias(), EVERY_MASK),
    "fox, every mask": (pe.FoX(), EVERY_MASK),
    "kerple, every mask": (pe.KERPLE(), EVERY_MASK),
    "rope, everything": (pe.RoPE(), EVERYTHING),
    "pope, all but a cap": (pe.PoPE(), EVERYTHING | {"soft_cap": None}),
    "t5, everything": (pe.T5Bias(), EVERYTHING),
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
    require_compilers()


def fits(program, card):
    assert program.kernels.keys() in ({"forward", "dq", "dkv"}, {"forward", "dq", "dk", "dv"})
    assert 0 < program.shared_bytes <= cards.shared_memory(chips.CARDS[card].capability) - 512
    assert {
        name: kernel.spilled_bytes for name, kernel in program.kernels.items() if kernel.spilled_bytes
    } == {}
    return program.kernels.values()


@pytest.mark.parametrize(("encoding", "changes"), VARIANTS.values(), ids=VARIANTS)
def test_on_hopper_each_variant_uses_wgmma_and_tma_and_fits_without_spills(encoding, changes):
    for kernel in fits(
        gpu_listing.compile_attention("h100", encoding, dataclasses.replace(LONG, **changes)), "h100"
    ):
        assert kernel.architecture == "sm_90a"
        assert "wgmma.mma_async" in kernel.ptx and "cp.async.bulk.tensor" in kernel.ptx
        assert (kernel.name, kernel.serialized) == (kernel.name, False)
        assert kernel.registers == 168  # with any other count, the workers' request would wait for ever


@pytest.mark.slow
def test_on_hopper_a_cap_on_the_widest_keys_spills_a_few_registers_in_one_kernel():
    program = gpu_listing.compile_attention("h100", pe.PoPE(), dataclasses.replace(LONG, **EVERYTHING))
    assert program.kernels.pop("dk").spilled_bytes <= 32
    assert [kernel.spilled_bytes for kernel in program.kernels.values()] == [0, 0, 0]


# Each card has one variant in the short form, and each of those is the hardest in some way.
OTHER_CARDS = {
    "a100": ("sm_80", "rope, 64 wide, every mask"),
    "a10": ("sm_86", "t5, every mask"),
    "l4": ("sm_89", "pope, all but a cap"),
    "b200": ("sm_100a", "kerple, every mask"),
    "rtx5090": ("sm_120a", "alibi, every mask"),
}


@pytest.mark.parametrize(
    ("card", "variant"),
    [
        pytest.param(card, variant, marks=[pytest.mark.slow] * (variant != hardest))
        for card, (_, hardest) in OTHER_CARDS.items()
        for variant in VARIANTS
    ],
)
def test_on_other_cards_each_variant_uses_mma_and_fits_without_spills(elsewhere, card, variant):
    encoding, changes = VARIANTS[variant]
    job = elsewhere(card).submit(
        gpu_listing.compile_attention, card, encoding, dataclasses.replace(LONG, **changes)
    )
    copy = "cp.async.bulk.tensor" if chips.CARDS[card].capability > cards.HOPPER else "cp.async.cg"
    for kernel in fits(job.result(), card):
        assert kernel.architecture == OTHER_CARDS[card][0]
        assert "mma.sync.aligned.m16n8k16" in kernel.ptx and "ldmatrix" in kernel.ptx and copy in kernel.ptx


def test_a_second_kind_of_card_in_one_process_is_refused():
    with pytest.raises(UserError, match="start a new process"):
        cards.absent("l4")


@pytest.mark.parametrize("width", [64, pytest.param(128, marks=pytest.mark.slow)])
def test_alibis_loop_is_within_a_fifth_of_jaxs_own_kernel(width):
    ours = gpu_listing.tile_instructions(gpu_kernels.ours("h100", pe.ALiBi(), width).kernels["forward"])
    theirs = gpu_listing.tile_instructions(gpu_kernels.jaxs_own(width))
    assert ours["HGMMA"] == theirs["HGMMA"]
    assert ours.total() <= 1.2 * theirs.total()


def test_every_operation_that_a_hook_may_use_compiles(monkeypatch):
    used = set()

    def noting(name, operation):
        return lambda *args, **kwargs: used.add(name) or operation(*args, **kwargs)

    monkeypatch.setattr(
        pairwise, "OPERATIONS", {name: noting(name, op) for name, op in pairwise.OPERATIONS.items()}
    )
    program = gpu_listing.compile_attention("h100", EveryOperation(), dataclasses.replace(LONG, head_dim=64))
    assert len(program.kernels) == 3
    assert used == set(pairwise.OPERATIONS)


def test_memory_is_linear_in_the_length():
    def temporary_bytes(length):
        case = dataclasses.replace(LONG, length=length, batch=1, heads=2, head_dim=64)
        return gpu_listing.compile_attention("h100", pe.T5Bias(), case).temporary_bytes

    assert 1.5 < temporary_bytes(32_768) / temporary_bytes(16_384) < 2.2


def test_a_mesh_of_eight_chooses_the_kernels_for_ring_attention_under_vmap_and_checkpoint():
    mesh = jax.sharding.Mesh(np.reshape(cards.absent("h100", 8), (2, 2, 2)), ("data", "context", "tensor"))
    inputs, options = parity.example(pe.ALiBi(), dataclasses.replace(LONG, head_dim=64))

    @jax.checkpoint
    def loss(q, inputs):
        return jnp.square(pe.attention(**inputs | {"q": q}, **options).astype(jnp.float32)).sum()

    with dispatch.recording() as choices:
        step = jax.vmap(jax.grad(loss), (0, None))
        program = gpu_listing.compile_for(mesh, step, np.stack([inputs["q"]] * 3), inputs)
    assert {choice.implementation for choice in choices} == {"gpu"}
    assert {"forward", "dq"} <= program.kernels.keys()
