"""Causal attention on the CPU, forward and backward, in float32, against its peers.

    pip install torch PoPE-pytorch
    python benchmarks/cpu_attention.py

Every pair is first checked to give the same output.
"""

import argparse
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
import PoPE_pytorch
import timing
import torch
from torch.nn.functional import scaled_dot_product_attention as sdpa

import pe_jax as pe
from pe_jax.encodings import alibi

SHAPES = {1024: (2, 8), 2048: (1, 8), 4096: (1, 4), 8192: (1, 2)}  # length: batch and heads
WIDTH = 64

Contender = Callable[[], object]  # returns the output, in our layout, after computing all gradients


def in_jax(attend: Callable, params: dict, arrays: list[np.ndarray]) -> Contender:
    @jax.jit
    def both_ways(inputs: tuple, d_out: jax.Array) -> tuple:
        out, pull_back = jax.vjp(attend, *inputs)
        return out, pull_back(d_out)

    *qkv, d_out = map(jnp.asarray, arrays)
    return lambda: jax.block_until_ready(both_ways((*qkv, params), d_out))[0]


def in_torch(attend: Callable, arrays: list[np.ndarray]) -> Contender:
    *qkv, d_out = (torch.tensor(x).transpose(1, 2).contiguous() for x in arrays)

    def both_ways() -> torch.Tensor:
        out = attend(*(x.detach().requires_grad_() for x in qkv))
        out.backward(d_out)
        return out.detach().transpose(1, 2)

    return both_ways


def peers(
    encoding: pe.Encoding, params: dict, arrays: list[np.ndarray]
) -> dict[str, tuple[Contender, float]]:
    """Each peer of this encoding, with the share of its time that we aim for."""
    _, length, heads, _ = arrays[0].shape
    if encoding == pe.NoPE():
        found = {"torch SDPA": (in_torch(lambda *qkv: sdpa(*qkv, is_causal=True), arrays), 1.1)}
        if length == 4096:
            dense = in_jax(
                lambda q, k, v, _: jax.nn.dot_product_attention(q, k, v, is_causal=True), {}, arrays
            )
            found["dense XLA"] = dense, 0.5
        return found
    if encoding == pe.PoPE():
        module = PoPE_pytorch.PoPE(WIDTH, heads=heads)

        def attend(*qkv: torch.Tensor) -> torch.Tensor:
            return PoPE_pytorch.flash_attn_with_pope(*qkv, pos_emb=module(length), causal=True)

        return {"PoPE-pytorch": (in_torch(attend, arrays), 0.4)}
    if length != 4096:
        return {}

    lag = torch.arange(length)[:, None] - torch.arange(length)
    future = torch.zeros(length, length).masked_fill(lag < 0, -torch.inf)
    if encoding == pe.ALiBi():  # constant, so it is built once and not timed
        bias = future - torch.tensor(alibi.slopes(heads), dtype=torch.float32)[:, None, None] * lag
        return {"torch SDPA, dense bias": (in_torch(lambda *qkv: sdpa(*qkv, bias[None]), arrays), 0.5)}
    numbers = {"table": jnp.arange(encoding.num_buckets)[:, None]}  # a table whose values are its buckets
    buckets = torch.tensor(np.array(encoding.lag_bias(numbers, lag.numpy(), pe.Context(0, 1, 1.0, True))))
    table = torch.tensor(np.array(params["table"].T), requires_grad=True)
    learned = in_torch(lambda *qkv: sdpa(*qkv, (table[:, buckets] + future)[None]), arrays)
    return {"torch SDPA, dense bias": (learned, 0.5)}


def compare(encoding: pe.Encoding, length: int, rounds: int) -> None:
    batch, heads = SHAPES[length]
    arrays = list(np.random.default_rng(0).standard_normal((4, batch, length, heads, WIDTH), np.float32))
    params = encoding.init(jax.random.key(0), num_heads=heads, head_dim=WIDTH)

    def attend(q: jax.Array, k: jax.Array, v: jax.Array, params: dict) -> jax.Array:
        return pe.attention(q, k, v, encoding=encoding, params=params, is_causal=True)

    ours = in_jax(attend, params, arrays)
    for name, (peer, target) in peers(encoding, params, arrays).items():
        np.testing.assert_allclose(np.asarray(ours()), np.asarray(peer()), atol=5e-3)
        mine, theirs = timing.race({"ours": ours, "peer": peer}, rounds).values()
        cells = type(encoding).__name__, f"{batch}, {heads}, {length}", name, f"{mine * 1e3:.0f}"
        verdict = "met" if mine / theirs <= target else "missed"
        print(
            "|",
            " | ".join(cells),
            f"| {theirs * 1e3:.0f} | {mine / theirs:.2f} | {target} {verdict} |",
            flush=True,
        )


def main() -> None:
    encodings = {"nope": pe.NoPE(), "pope": pe.PoPE(), "alibi": pe.ALiBi(), "t5": pe.T5Bias()}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--encodings", nargs="+", choices=encodings, default=encodings)
    parser.add_argument("--lengths", nargs="+", type=int, choices=SHAPES, default=SHAPES)
    parser.add_argument("--rounds", type=int, default=9)
    arguments = parser.parse_args()
    print(f"{timing.cpu()}; jax {jax.__version__}; torch {torch.__version__}; median of {arguments.rounds}\n")
    print(
        "| Encoding | B, H, T | Peer | Ours (ms) | Peer (ms) | Ratio | Target |\n|---|---|---|--:|--:|--:|---|"
    )
    for name in arguments.encodings:
        for length in arguments.lengths:
            compare(encodings[name], length, arguments.rounds)


if __name__ == "__main__":
    main()
