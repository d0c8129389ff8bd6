"""The modelled cost of causal attention on a TPU, forward and backward, against splash attention.

    python benchmarks/tpu_cost.py                        # every row: about 10 minutes of compiling
    python benchmarks/tpu_cost.py --chips v5e --encodings t5 --lengths 8192 --widths 64

It needs libtpu (pip install 'jax[tpu]') and no chip. Both sides go through the real compiler and one
model, in cycles of one core for one head. A modelled cost is not a time: it leaves out stalls and waits.

    tiles      over the tiles visited, the larger of the tile's bundles and its products at the unit's peak
    edges      prologues and epilogues: the bundles that run once a block of rows or of keys
    steps      the bundles that run in each grid step; those that splash skips are not charged
    passes     what XLA reads and writes around the kernels, at peak bandwidth

Splash gets the best of `CANDIDATES` for each of its kernels, and as much VMEM as ours. Its RoPE and PoPE
are charged only the least traffic that XLA could fuse them into, and no arithmetic.
"""

import argparse
import functools
import importlib.metadata
import itertools
import json
import math
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

os.environ["JAX_PLATFORMS"] = "cpu"

import jax
import jax.numpy as jnp
import splash_peer
import tpu_listing
from splash_peer import Blocks
from tpu_listing import Listing, Region

import pe_jax as pe
from pe_jax.encodings import ENCODINGS
from pe_jax.encodings.base import Encoding
from pe_jax.kernels import arguments
from pe_jax.kernels.tpu.plan import Plan, lay_out
from pe_jax.kernels.tpu.sweep import Span

HEADS = 16
TARGETS = {"rope": 1.0, "pope": 0.95, "alibi": 1.05, "t5": 1.2}
CANDIDATES = [
    Blocks(512, 512, 512),
    Blocks(512, 1024, 512),
    Blocks(512, 2048, 512),
    Blocks(1024, 1024, 512),
    Blocks(1024, 1024, 1024),
    Blocks(1024, 2048, 512),
]
# The length and heads at which splash is compiled. Its tiles are the same at any size, and the traffic
# around its kernels is in proportion, but for the sum of dq's copies, which is counted apart.
SPLASH_SIZE = 8192, 2


class Chip(NamedTuple):
    """Peak rates, from JAX's table of TPUs. Both chips stream four rows a cycle through their matrix units."""

    flops: float
    bandwidth: float
    side: int  # of a matrix unit

    @property
    def bytes_a_cycle(self) -> float:
        return self.bandwidth / (self.flops / (ROWS_A_CYCLE * 2 * self.side**2))


ROWS_A_CYCLE = 4
CHIPS = {"v5e": Chip(197e12, 820e9, 128), "v6e": Chip(920e12, 1640e9, 256)}


class Cost(NamedTuple):
    """Cycles for one head."""

    tiles: float = 0
    edges: float = 0
    steps: float = 0
    passes: float = 0


def total(*costs: Cost) -> Cost:
    return Cost(*map(sum, zip(*costs, strict=True)))


def kernel_cost(regions: list[Region], visits: list[int], edges: int, steps: int) -> Cost:
    """`visits` counts the runs of each region that multiplies matrices, from the largest to the smallest."""
    bodies = sorted((r for r in regions if r.matrix_rows), key=lambda r: -r.matrix_rows)
    others = [r for r in regions if not r.matrix_rows]
    overhead = sum(r.bundles for r in others if r.in_tile_loop)
    cycles = [max(r.bundles + overhead, r.matrix_rows / ROWS_A_CYCLE) for r in bodies]
    return Cost(
        tiles=sum(count * each for count, each in zip(visits, cycles, strict=True)),
        edges=edges * sum(r.bundles for r in others if r.occasional),
        steps=steps * sum(r.bundles for r in others if not r.occasional and not r.in_tile_loop),
    )


def traffic(chip: str, size: float) -> Cost:
    return Cost(passes=size / CHIPS[chip].bytes_a_cycle)


def compile_both_passes(
    chip: str,
    attention: Callable[..., Any],
    size: tuple[int, int],
    widths: tuple[int, int],
    params: Any,
    with_dq: bool = True,
) -> Listing:
    def step(q: Any, k: Any, v: Any, params: Any, d_out: Any) -> Any:
        out, pull_back = jax.vjp(attention, q, k, v, params)
        return out, pull_back(d_out)[0 if with_dq else 1 :]

    q, v = (jax.ShapeDtypeStruct((1, *size, width), jnp.bfloat16) for width in widths)
    return tpu_listing.compile_for(chip, step, q, q, v, params, v)


def our_cost(chip: str, encoding: Encoding, length: int, width: int) -> tuple[Cost, str]:
    plans = []

    def attention(q: Any, k: Any, v: Any, params: Any) -> Any:
        options = {"encoding": encoding, "params": params, "is_causal": True}
        plans.append(lay_out(*arguments.resolve(q, k, v, **options))[0])
        return pe.attention(q, k, v, **options, implementation="tpu")

    params = jax.eval_shape(lambda: encoding.init(jax.random.key(0), num_heads=HEADS, head_dim=width))
    listing = compile_both_passes(chip, attention, (length, HEADS), (width, width), params)
    plan = plans[0]
    runs, singles, steps = walk(plan, length)
    kernels = (
        kernel_cost(k, [runs, singles], length // plan.block_k, steps) for k in listing.kernels.values()
    )
    cost = total(*kernels, traffic(chip, listing.hbm_bytes / HEADS))
    return cost, f"{plan.block_q}/{plan.block_k}, runs of {plan.run}, chunks of {plan.chunk}"


def walk(plan: Plan, length: int) -> tuple[int, int, int]:
    """The runs, single tiles and grid steps of one head of causal attention."""
    runs = singles = steps = 0
    for col in range(0, length, plan.chunk):
        for row in range(col // plan.block_q * plan.block_q, length, plan.block_q):
            stop = -(-min(row + plan.block_q - col, plan.chunk) // plan.block_k)
            span = Span(0, stop, 0, min(row + 1 - col, plan.chunk) // plan.block_k, row - col)
            tile, steps = 0, steps + 1
            while tile < stop:
                if span.starts_run(plan, tile):
                    tile, runs = tile + plan.run, runs + 1
                else:
                    tile, singles = tile + 1, singles + 1
    return runs, singles, steps


def splash_cost(
    chip: str, encoding: Encoding, length: int, width: int, candidates: list[Blocks], cache: Path | None
) -> tuple[Cost, str]:
    polar = isinstance(encoding, pe.PoPE)
    mapped = 2 * width if polar else width
    listings = {blocks: splash_listing(cache, chip, (mapped, width), blocks) for blocks in candidates}

    def passes(features: float) -> Cost:
        return traffic(chip, 2 * features * length)

    def one_kernel(blocks: Blocks, backward: bool) -> Cost:
        (regions,) = (r for name, r in listings[blocks].kernels.items() if ("dkv" in name) == backward)
        rows, cols = length // blocks.q, length // blocks.kv
        visits = sum(-(-(row + 1) * blocks.q // blocks.kv) for row in range(rows))
        cost = kernel_cost(regions, [visits], cols if backward else rows, visits)
        # The backward kernel leaves a copy of dq for each block of keys. XLA reads them, and writes their sum.
        return total(cost, passes(cols * mapped + width)) if backward else cost

    best = [min(candidates, key=lambda blocks: sum(one_kernel(blocks, way))) for way in (False, True)]
    costs = [one_kernel(best[0], False), one_kernel(best[1], True)]
    costs.append(traffic(chip, listings[best[1]].hbm_bytes / math.prod(SPLASH_SIZE) * length))
    if polar or isinstance(encoding, pe.RoPE):
        # q, k and dk are read and written mapped; dq's map joins its sum. PoPE's gradients read q and k.
        costs.append(passes(3 * (width + mapped) + 2 * width * polar))
    return total(*costs), f"forward {best[0]}, backward {best[1]}"


@functools.cache
def splash_listing(cache: Path | None, chip: str, widths: tuple[int, int], blocks: Blocks) -> Listing:
    """Splash with no encoding, and with its queries already scaled."""
    versions = map(importlib.metadata.version, ("jax", "libtpu"))
    name = "-".join(map(str, (*versions, chip, *widths, *blocks)))
    if cache is not None and (cache / name).exists():
        kernels, hbm_bytes = json.loads((cache / name).read_text())
        return Listing({kernel: [Region(*r) for r in found] for kernel, found in kernels.items()}, hbm_bytes)
    attention = splash_peer.causal_attention(pe.NoPE(), blocks, blocks, scale=1.0)
    listing = compile_both_passes(chip, attention, SPLASH_SIZE, widths, {}, with_dq=False)
    if cache is not None:
        cache.mkdir(parents=True, exist_ok=True)
        (cache / name).write_text(json.dumps(listing))
    return listing


def parse_blocks(text: str) -> Blocks:
    return Blocks(*map(int, text.split("/")))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--chips", nargs="+", choices=CHIPS, default=list(CHIPS))
    parser.add_argument("--encodings", nargs="+", choices=TARGETS, default=list(TARGETS))
    parser.add_argument("--lengths", nargs="+", type=int, choices=(8192, 16384, 32768), default=[8192, 32768])
    parser.add_argument("--widths", nargs="+", type=int, default=[64, 128])
    parser.add_argument(
        "--blocks", nargs="+", type=parse_blocks, default=[], help="more to try, as Q/KV/COMPUTE"
    )
    parser.add_argument("--cache", type=Path, help="a folder that keeps splash's listings between runs")
    args = parser.parse_args()

    versions = ", ".join(f"{name} {importlib.metadata.version(name)}" for name in ("jax", "libtpu"))
    print(f"Thousands of modelled cycles for one of {HEADS} heads; bfloat16, causal; {versions}")
    print(" " * 8 + "".join(f"{term:>8}" for term in (*Cost._fields, "total")) + "  blocks")
    for chip, name, length, width in itertools.product(args.chips, args.encodings, args.lengths, args.widths):
        encoding = ENCODINGS[name]()
        ours = our_cost(chip, encoding, length, width)
        theirs = splash_cost(chip, encoding, length, width, CANDIDATES + args.blocks, args.cache)
        ratio = sum(ours[0]) / sum(theirs[0])
        verdict = "met" if ratio <= TARGETS[name] else "MISSED"
        print(
            f"\n{chip}, {name}, length {length}, width {width}: {ratio:.3f} (target {TARGETS[name]}, {verdict})"
        )
        for side, (cost, blocks) in {"pe_jax": ours, "splash": theirs}.items():
            terms = "".join(f"{term / 1000:8.0f}" for term in (*cost, sum(cost)))
            print(f"{side:>8}{terms}  {blocks}", flush=True)


if __name__ == "__main__":
    main()
