"""`pe.attention` on the CPU at the shapes of everyday models, against torch's SDPA.

    pip install torch
    python benchmarks/cpu_shapes.py

Each side gets its inputs in its own layout, and both are first checked to give the same output.
"""

import argparse
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import timing
import torch
from torch.nn.functional import scaled_dot_product_attention as sdpa

import pe_jax as pe
from pe_jax.models import cpu

WIDTH = 64
REPEATS = 4  # calls in a row, as a model makes them


class Shape(NamedTuple):
    batch: int
    length: int
    kv_length: int
    heads: int
    kv_heads: int
    is_causal: bool = False
    dtype: str = "float32"


SHAPES = {
    "short": Shape(64, 48, 48, 8, 8, is_causal=True),
    "bert": Shape(8, 384, 384, 12, 12),
    "vit": Shape(16, 197, 197, 12, 12),
    "one_query": Shape(8, 1, 4096, 16, 4),
    "bfloat16": Shape(1, 2048, 2048, 8, 8, is_causal=True, dtype="bfloat16"),
}


def compare(name: str, rounds: int) -> None:
    shape = SHAPES[name]
    rows = shape.batch, shape.length, shape.heads, WIDTH
    columns = shape.batch, shape.kv_length, shape.kv_heads, WIDTH
    random = np.random.default_rng(0)
    arrays = [random.standard_normal(size, np.float32) for size in (rows, columns, columns, rows)]
    *qkv, d_out = (jnp.asarray(x, shape.dtype) for x in arrays)
    dtype = getattr(torch, shape.dtype)
    *peer_qkv, peer_d_out = (torch.tensor(x, dtype=dtype).transpose(1, 2).contiguous() for x in arrays)

    ours = jax.jit(functools.partial(pe.attention, is_causal=shape.is_causal))
    peer = functools.partial(sdpa, is_causal=shape.is_causal, enable_gqa=True)
    expected = peer(*peer_qkv).transpose(1, 2).float()
    np.testing.assert_allclose(ours(*qkv).astype(jnp.float32), expected, atol=0.03)

    @jax.jit
    def our_passes(qkv: list, d_out: jax.Array) -> tuple:
        out, pull_back = jax.vjp(ours, *qkv)
        return out, pull_back(d_out)

    def peer_passes() -> None:
        peer(*(x.detach().requires_grad_() for x in peer_qkv)).backward(peer_d_out)

    races = {"forward": {"ours": lambda: ours(*qkv), "peer": lambda: peer(*peer_qkv)}}
    if shape.length > 1:
        races["both"] = {"ours": lambda: our_passes(qkv, d_out), "peer": peer_passes}
    for passes, contenders in races.items():
        mine, theirs = timing.race(contenders, rounds, REPEATS).values()
        print(
            f"| {name} | {passes} | {mine * 1e3:.1f} | {theirs * 1e3:.1f} | {mine / theirs:.2f} |", flush=True
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=SHAPES)
    parser.add_argument("--rounds", type=int, default=9)
    arguments = parser.parse_args()
    cpu.keep_freed_memory()  # It acts on the whole process, so torch gains from it too.
    print(f"{timing.cpu()}; jax {jax.__version__}; torch {torch.__version__}; median of {arguments.rounds}\n")
    print("| Shape | Passes | Ours (ms) | SDPA (ms) | Ratio |\n|---|---|--:|--:|--:|")
    for name in arguments.shapes:
        compare(name, arguments.rounds)


if __name__ == "__main__":
    main()
