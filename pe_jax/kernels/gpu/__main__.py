"""Prints what the compilers say of the Hopper kernels. It needs no card, and nothing in it is a time.

JAX_PLATFORMS=cpu python -m pe_jax.kernels.gpu
"""

import re
import sys

import jax
import jax.numpy as jnp

import pe_jax as pe
from pe_jax.errors import UserError
from pe_jax.kernels import compat
from pe_jax.kernels.gpu import listing, pipeline
from pe_jax.kernels.parity import Case

plgpu = compat.mosaic_gpu()

ENCODINGS = pe.RoPE(), pe.PoPE(), pe.ALiBi(), pe.T5Bias(), pe.FoX(), pe.KERPLE()
LENGTH = 2048


def arithmetic(ptx: str) -> int:
    """The floating-point instructions of one thread, outside the tensor cores."""
    return len(
        re.findall(r"^\s*(?:add|sub|mul|fma|neg|abs|max|min|ex2|lg2|rsqrt|cvt)\.\S*f(?:16|32)", ptx, re.M)
    )


def fused_map(encoding: pe.Encoding, width: int) -> listing.Kernel:
    """The least that a kernel must do to map 64 keys itself: no phase, and no care for overflow."""
    is_polar = isinstance(encoding, pe.PoPE)
    shape = pipeline.OWN, width

    def key_map(
        x_ref: pipeline.Ref, cos_ref: pipeline.Ref, sin_ref: pipeline.Ref, out_ref: pipeline.Ref
    ) -> None:
        x, cos, sin = (
            plgpu.load(ref, layout=pipeline.TILE, optimized=False) for ref in (x_ref, cos_ref, sin_ref)
        )
        x = x.astype(jnp.float32)
        if is_polar:
            magnitude = jnp.log2(1 + jnp.exp2(x))
            mapped = jnp.concatenate([magnitude * cos, magnitude * sin], axis=1)
        else:
            mapped = x * cos + jnp.concatenate([x[:, width // 2 :], x[:, : width // 2]], axis=1) * sin
        plgpu.store(out_ref, mapped.astype(out_ref.dtype), optimized=False)

    out = jax.ShapeDtypeStruct((pipeline.OWN, 2 * width if is_polar else width), jnp.bfloat16)
    call = plgpu.kernel(key_map, out_type=out, compiler_params=pipeline.COMPILER_PARAMS)
    inputs = (jax.ShapeDtypeStruct(shape, dtype) for dtype in (jnp.bfloat16, jnp.float32, jnp.float32))
    return listing.compile_for_h100(call, *inputs).kernels[0]


def print_kernels() -> None:
    print(f"jax {jax.__version__}, sm_90a, bfloat16, causal\n")
    print(
        "| encoding | D | kernels: wgmma instructions | shared memory, bytes | registers at launch | spills |"
    )
    print("|---|---|---|---|---|---|")
    for encoding in ENCODINGS:
        for width in (64, 128):
            case = Case(length=LENGTH, batch=1, heads=2, kv_heads=2, head_dim=width, dtype="bfloat16")
            _, kernels, shared_bytes = listing.compile_attention(encoding, case)
            counts = {k.name.removeprefix("attention_"): k.ptx.count("wgmma.mma_async") for k in kernels}
            cells = (
                type(encoding).__name__,
                width,
                ", ".join(f"{name} {count}" for name, count in sorted(counts.items())),
                f"{shared_bytes:,}",
                max(kernel.registers for kernel in kernels),
                sum(kernel.spilled_bytes for kernel in kernels),
            )
            print("|", " | ".join(map(str, cells)), "|", flush=True)


def print_maps() -> None:
    visits = (LENGTH // pipeline.BLOCK + 1) / 2  # the thread blocks that see an average key
    print(f"\nThe key map for 64 keys, in a causal forward pass over {LENGTH} tokens\n")
    print("| encoding | D | instructions, pre-pass | instructions, fused | KiB, pre-pass | KiB, fused |")
    print("|---|---|---|---|---|---|")
    for encoding in ENCODINGS[:2]:
        for width in (64, 128):
            once = arithmetic(fused_map(encoding, width).ptx)
            raw = pipeline.OWN * width * 2 / 1024
            mapped, tables = raw * (2 if isinstance(encoding, pe.PoPE) else 1), 4 * raw
            moved = raw + tables + mapped + visits * mapped, visits * (raw + tables)
            figures = (f"{x:,.0f}" for x in (width, once, once * visits, *moved))
            print(f"| {type(encoding).__name__} |", " | ".join(figures), "|", flush=True)


if __name__ == "__main__":
    try:
        print_kernels()
        print_maps()
    except UserError as error:
        print(error, file=sys.stderr)
        sys.exit(2)
