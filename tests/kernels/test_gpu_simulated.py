"""The Ampere kernels' compiled PTX in the simulator, and the simulator against faults that are planted in that PTX."""

import dataclasses
import functools
import re

import numpy as np
import pytest

import pe_jax as pe
from pe_jax.kernels.checks import parity
from tests.kernels.compilers import require_compilers
from tests.kernels.ptx import card, memory, threads
from tests.kernels.ptx.program import Fault, Race

pytestmark = [pytest.mark.compiler, pytest.mark.xdist_group("simulator")]  # these share their simulations

# Three blocks of 128 tokens, the last mostly padding. Float16 rounds less than bfloat16, and so hides less.
BASE = parity.Case(length=300, batch=1, heads=1, kv_heads=1, head_dim=64, dtype="float16")
MASKS = {"packed": True, "window": 150, "offsets": True, "key_start": True, "key_stop": True}
EVERYTHING = MASKS | {"return_lse": True, "soft_cap": 5.0, "sinks": True, "dropout_rate": 0.1}

SHORT_CASES = {
    "rope, packed": (pe.RoPE(), {"packed": True, "dtype": "bfloat16"}),
    "t5 and fox, everything": (pe.Compose(pe.T5Bias(), pe.FoX()), EVERYTHING | {"heads": 2}),
}
LONG_CASES = {
    "rope, grouped heads": (pe.RoPE(), {"batch": 2, "heads": 6, "kv_heads": 2, "length": 200}),
    "rope, 128 wide, unmasked": (pe.RoPE(), {"head_dim": 128, "is_causal": False}),
    "rope, fewer keys than queries": (pe.RoPE(), {"kv_length": 70, "head_dim": 40, "offsets": True}),
    "rope, values wider than keys": (pe.RoPE(), {"value_dim": 128, "packed": True}),
    "rope, 128 wide, everything": (pe.RoPE(), EVERYTHING | {"head_dim": 128}),
    "pope, packed": (pe.PoPE(), {"packed": True, "heads": 2, "dtype": "bfloat16"}),
    "pope, 96 wide, in a window": (pe.PoPE(), {"head_dim": 96, "window": 100}),
    "pope, 128 wide": (pe.PoPE(), {"head_dim": 128}),
    "pope, 128 wide, everything": (pe.PoPE(), EVERYTHING | {"head_dim": 128}),
    "pope and alibi, narrow values": (pe.Compose(pe.PoPE(), pe.ALiBi()), {"head_dim": 96, "value_dim": 64}),
    "alibi": (pe.ALiBi(), {"heads": 2, "dtype": "bfloat16"}),
    "alibi, one query": (pe.ALiBi(), {"length": 1, "kv_length": 500}),
    "alibi, 128 wide, given positions": (pe.ALiBi(), {"head_dim": 128, "scattered": True}),
    "axial alibi, values wider than keys": (pe.AxialALiBi(), {"axes": 2, "value_dim": 128}),
    "t5, unmasked": (pe.T5Bias(), {"length": 500, "is_causal": False}),
    "t5, 128 wide, everything": (pe.T5Bias(), EVERYTHING | {"head_dim": 128, "batch": 2}),
    "fox, 128 wide, every mask": (pe.FoX(), MASKS | {"head_dim": 128}),
    # The gradient of KERPLE's `p` adds up the rounding of every output, which at some sizes passes the tolerance.
    "kerple": (pe.KERPLE(), {"length": 256, "heads": 2, "kv_heads": 2}),
}


@pytest.fixture(scope="module")
def simulate(elsewhere):
    """A function from a case's name to the case, its errors against the reference, and its kernels' runs."""
    require_compilers()

    @functools.cache
    def simulate(name):
        encoding, changes = (SHORT_CASES | LONG_CASES)[name]
        case = dataclasses.replace(BASE, **changes)
        return case, *elsewhere("a100").submit(card.compare_with_reference, encoding, case).result()

    return simulate


@pytest.fixture(scope="module")
def runs(simulate):
    return {run.name: run for run in simulate("rope, packed")[2]}


def rerun(run, ptx):
    assert ptx != run.ptx
    return threads.execute(ptx, run.launch, run.inputs, run.outputs)


@pytest.mark.parametrize(
    "name", [*SHORT_CASES, *(pytest.param(x, marks=pytest.mark.slow) for x in LONG_CASES)]
)
def test_values_and_gradients_match_the_reference_with_no_race_and_no_waste(simulate, name):
    case, errors, runs = simulate(name)
    assert max(errors.values()) < parity.TOLERANCE[case.dtype], errors
    assert {run.name for run in runs} in ({"forward", "dq", "dkv"}, {"forward", "dq", "dk", "dv"})
    for run in runs:
        assert run.counts.bank_conflicts == 0
        if (case.value_dim or 0) <= case.head_dim:
            assert run.counts.stored_words == memory.SECTOR * run.counts.stored_sectors


@pytest.mark.parametrize("kernel", ["forward", "dq", "dkv"])
def test_removing_any_of_our_barriers_makes_a_race(runs, kernel):
    """So none is needless. Mosaic opens each kernel with one of its own, `bar.sync 0`, which this leaves alone."""
    run = runs[kernel]
    barriers = list(re.finditer(r"bar\.sync %r\d+, 128;", run.ptx))
    assert len(barriers) == run.ptx.count("bar.sync") - 1 >= 3
    for barrier in barriers:
        with pytest.raises(Race, match="no barrier"):
            rerun(run, run.ptx[: barrier.start()] + run.ptx[barrier.end() :])


@pytest.mark.parametrize(
    ("pattern", "replacement", "message"),
    [
        (r"cp\.async\.wait_group\s+0;", "", "no wait"),
        (r"(cp\.async\.wait_group\s+)0", r"\g<1>1", "no wait"),
        (r"cp\.async\.commit_group;", "", "no wait"),
        (r"cp\.async\.cg\S+ \[%rd\d+\+4096\].*;", "", "shared memory that was never written"),
        (r"st\.v4\.b32\s+\[%rd\d+\].*;", "", "output was never written"),
        (r"(st\.v4\.b32\s+\[%rd\d+)\+\d+", r"\1+16", "different values"),
        (r"\+4096\]", "+4104]", "misaligned"),
        (r"\+4096\]", "+409600]", "out of bounds"),
        (r"%ctaid\.x", "%tid.x", "out of bounds|diverge"),
        (r"ex2\.", "cos.", "unknown instruction"),
    ],
)
def test_a_planted_fault_is_named(runs, pattern, replacement, message):
    with pytest.raises(Fault, match=message):
        rerun(runs["forward"], re.sub(pattern, replacement, runs["forward"].ptx))


@pytest.mark.parametrize(
    ("pattern", "replacement"),
    [(r"\.x4\.trans", ".x4"), (r"(mma\.sync.*?\}, \{%r\d+),(%r\d+),(%r\d+)", r"\1,\3,\2")],
    ids=["a matrix is not transposed", "two registers of a product change places"],
)
def test_one_wrong_instruction_changes_the_output(runs, pattern, replacement):
    run = runs["forward"]
    outputs, _ = rerun(run, re.sub(pattern, replacement, run.ptx, count=1))
    actual, expected = (x[-1].astype(np.float32) for x in (outputs, run.outputs))
    assert np.abs(actual - expected).max() > parity.TOLERANCE["bfloat16"] * np.abs(expected).max()


@pytest.mark.parametrize(("stride", "conflicts"), [(1, 0), (2, 1), (32, 31), (33, 0)])
def test_bank_conflicts_are_counted(stride, conflicts):
    counts = memory.Counts()
    memory.SharedMemory(8192, counts).store(4 * stride * np.arange(32), np.zeros((32, 1), np.uint32))
    assert counts.bank_conflicts == conflicts


def test_half_empty_sectors_are_counted():
    counts, lanes = memory.Counts(), np.arange(32)
    output = memory.GlobalMemory([], [np.zeros((8, 32), np.float32)], counts)
    output.store(
        output.address_of(0) + 128 * (lanes // 4) + 4 * (lanes % 4), np.ones((32, 1), np.uint32), lanes
    )
    assert (counts.stored_words, counts.stored_sectors) == (32, 8)
