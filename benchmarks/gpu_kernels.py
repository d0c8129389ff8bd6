"""Prints what the compilers say of the GPU kernels. It needs no card, and nothing in it is a time.

pip install 'jax[cuda13-local]' nvidia-cuda-nvdisasm      # and have ptxas on the PATH
JAX_PLATFORMS=cpu python -m benchmarks.gpu_kernels [instructions | maps | a100 | l4 | h100 | b200 | ...]
"""

import argparse
import functools
import re
from unittest import mock

import jax
import jax.numpy as jnp

import pe_jax as pe
from benchmarks import gpu_listing, tables
from pe_jax.errors import UserError
from pe_jax.kernels import chips, compat
from pe_jax.kernels.checks.parity import Case
from pe_jax.kernels.gpu.common import pipeline

plgpu = compat.mosaic_gpu()

ENCODINGS = pe.RoPE(), pe.PoPE(), pe.ALiBi(), pe.T5Bias(), pe.FoX(), pe.KERPLE()
LENGTH, WIDTHS = 2048, (64, 128)


def ours(card: str, encoding: pe.Encoding, width: int) -> gpu_listing.Program:
    case = Case(length=LENGTH, batch=1, heads=2, kv_heads=2, head_dim=width, dtype="float16")
    return gpu_listing.compile_attention(card, encoding, case)


def jaxs_own(width: int) -> gpu_listing.Kernel:
    """The causal forward kernel that JAX ships for Hopper, with tiles of the same size as ours."""
    from jax.experimental.pallas.ops.gpu import attention_mgpu

    tuning = attention_mgpu.TuningConfig(block_q=64, block_kv=128, max_concurrent_steps=2, causal=True)
    attention = functools.partial(attention_mgpu.attention, config=tuning)
    x = jax.ShapeDtypeStruct((1, LENGTH, 2, width), jnp.float16)
    with mock.patch.object(attention_mgpu, "cuda_versions") as versions:  # it asks a runtime that is not here
        versions.cuda_runtime_get_version.return_value = 13_000
        (kernel,) = gpu_listing.compile_for(gpu_listing.one("h100"), attention, x, x, x).kernels.values()
    return kernel


def fused_map(encoding: pe.Encoding, width: int) -> gpu_listing.Kernel:
    """The least that a kernel must do to map 64 keys itself: no phase, and no care for overflow."""
    is_polar = isinstance(encoding, pe.PoPE)

    def key_map(*refs: pipeline.Ref) -> None:
        x, cos, sin = (plgpu.load(ref, layout=pipeline.TILE, optimized=False) for ref in refs[:3])
        x = x.astype(jnp.float32)
        if is_polar:
            magnitude = jnp.log2(1 + jnp.exp2(x))
            mapped = jnp.concatenate([magnitude * cos, magnitude * sin], axis=1)
        else:
            mapped = x * cos + jnp.concatenate([x[:, width // 2 :], x[:, : width // 2]], axis=1) * sin
        compat.store(refs[3], mapped)

    out = jax.ShapeDtypeStruct((pipeline.OWN, 2 * width if is_polar else width), jnp.bfloat16)
    call = plgpu.kernel(key_map, out_type=out, compiler_params=pipeline.COMPILER_PARAMS)
    inputs = (
        jax.ShapeDtypeStruct((pipeline.OWN, width), dtype) for dtype in ("bfloat16", "float32", "float32")
    )
    (kernel,) = gpu_listing.compile_for(gpu_listing.one("h100"), call, *inputs).kernels.values()
    return kernel


def resources(card: str) -> list[tables.Row]:
    """Registers, spills and shared memory."""
    return [
        {
            "Encoding": type(encoding).__name__,
            "D": width,
            "Registers at launch": ", ".join(
                f"{name} {k.registers}" for name, k in sorted(program.kernels.items())
            ),
            "Spilled bytes": sum(kernel.spilled_bytes for kernel in program.kernels.values()),
            "Shared memory, bytes": program.shared_bytes,
        }
        for encoding in ENCODINGS
        for width in WIDTHS
        for program in [ours(card, encoding, width)]
    ]


def instructions() -> list[tables.Row]:
    """A warp's instructions for a tile of 64 queries and 128 keys, in Hopper's forward pass."""

    def count(kernel: gpu_listing.Kernel) -> int:
        return gpu_listing.tile_instructions(kernel).total()

    rows = []
    for width in WIDTHS:
        theirs = count(jaxs_own(width))
        rows.append({"D": width, "JAX's kernel": theirs})
        for encoding in (pe.RoPE(), pe.ALiBi(), pe.T5Bias(), pe.FoX()):
            mine = count(ours("h100", encoding, width).kernels["forward"])
            rows[-1][type(encoding).__name__] = f"{mine} ({mine / theirs:.2f})"
    return rows


def maps() -> list[tables.Row]:
    """What the key map of 64 keys costs in a causal forward pass, before the kernel or fused into it."""
    rows, visits = [], (LENGTH // 128 + 1) / 2  # the thread blocks that see an average key
    arithmetic = re.compile(r"^\s*(?:add|sub|mul|fma|neg|abs|max|min|ex2|lg2|rsqrt|cvt)\.\S*f(?:16|32)", re.M)
    for encoding in ENCODINGS[:2]:
        for width in WIDTHS:
            once, raw = (
                len(arithmetic.findall(fused_map(encoding, width).ptx)),
                pipeline.OWN * width * 2 / 1024,
            )
            mapped, angles = raw * (2 if isinstance(encoding, pe.PoPE) else 1), 4 * raw
            figures = {
                "Instructions, pre-pass": once,
                "Instructions, fused": once * visits,
                "KiB, pre-pass": raw + angles + mapped + visits * mapped,
                "KiB, fused": visits * (raw + angles),
            }
            rows.append(
                {"Encoding": type(encoding).__name__, "D": width} | {k: round(x) for k, x in figures.items()}
            )
    return rows


if __name__ == "__main__":
    makers = {"instructions": instructions, "maps": maps} | {
        x: functools.partial(resources, x) for x in chips.CARDS
    }
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("table", nargs="?", choices=makers, default="instructions")
    try:
        print(f"jax {jax.__version__}\n\n{tables.table(makers[parser.parse_args().table]())}")
    except UserError as error:
        parser.exit(2, f"{error}\n")
