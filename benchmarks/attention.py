"""Times causal attention in bfloat16, forward and backward, on this machine's GPU or TPU.

    python benchmarks/attention.py [--encodings rope pope alibi] [--lengths 2048 65536] [--head-dim 64]

On a GPU the peers are the encoding in XLA followed by cuDNN, and torch's FlexAttention where it is installed.
On a TPU the peer is the encoding in XLA followed by splash attention.

TFLOP/s counts the same useful work for all: two products forward and five backward, over the causal half of
the pairs, at the unwidened width. Peak memory includes the inputs and the gradients. `error` is the largest
difference from the output of `xla`, as a share of its largest magnitude.
"""

import argparse
import functools
import importlib.util
import os
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

sys.path.append(str(Path(__file__).parents[1]))  # so that a checkout runs without being installed

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

import pe_jax as pe
from pe_jax.encodings import ENCODINGS, alibi
from pe_jax.encodings.base import Context, Encoding, Params
from pe_jax.errors import UserError, require


class Problem(NamedTuple):
    encoding: Encoding
    q: Array
    k: Array
    v: Array
    params: Params
    backward: bool
    segment_ids: np.ndarray | None = None  # of packed documents, which only `ours` keeps apart

    @property
    def flops(self) -> float:
        batch, length, heads, width = self.q.shape
        pairs = batch * length**2
        if self.segment_ids is not None:
            pairs = sum(int(np.square(np.bincount(row)).sum()) for row in self.segment_ids)
        return (7 if self.backward else 2) * pairs * heads * width


class Contender(NamedTuple):
    step: Callable[[], object]  # returns once the device has finished
    out: np.ndarray  # the last queries' outputs, which depend on the most keys
    peak_bytes: int | None


def in_jax(attention: Callable[..., Array], problem: Problem, **masks: Array | None) -> Contender:
    """`attention` takes q, k, v, the parameters and `masks`. Those are arguments, as in training, not constants."""

    def step(masks: dict[str, Array], d_out: Array, *inputs: Array) -> tuple:
        if not problem.backward:
            return (attention(*inputs, **masks),)
        out, pull_back = jax.vjp(functools.partial(attention, **masks), *inputs)
        return out, pull_back(d_out)

    arguments = jax.device_put(masks), problem.v, problem.q, problem.k, problem.v, problem.params
    compiled = jax.jit(step).lower(*arguments).compile()
    memory = compiled.memory_analysis()
    peak = memory.argument_size_in_bytes + memory.output_size_in_bytes + memory.temp_size_in_bytes
    out = np.asarray(compiled(*arguments)[0][:, -128:], np.float32)
    return Contender(lambda: jax.block_until_ready(compiled(*arguments)), out, peak)


def ours(implementation: str, problem: Problem) -> Contender:
    def attention(q: Array, k: Array, v: Array, params: Params, segment_ids: Array | None) -> Array:
        options = {"encoding": problem.encoding, "params": params, "implementation": implementation}
        return pe.attention(q, k, v, is_causal=True, segment_ids=segment_ids, **options)

    return in_jax(attention, problem, segment_ids=problem.segment_ids)


def then_cudnn(problem: Problem, *, smoke: bool) -> Contender:
    require(isinstance(problem.encoding, pe.NoPE | pe.RoPE | pe.PoPE), "it would need a dense bias")

    def attention(q: Array, k: Array, v: Array, params: Params) -> Array:
        positions, width = jnp.arange(q.shape[1]), q.shape[3]
        if isinstance(problem.encoding, pe.RoPE):
            q, k = pe.rope(q, positions), pe.rope(k, positions)
        elif isinstance(problem.encoding, pe.PoPE):
            q, k = pe.pope(q, positions, phase=-params["phase"]), pe.pope(k, positions)
            v = jnp.concatenate([v, jnp.zeros_like(v)], axis=3)
        options = {"scale": width**-0.5, "is_causal": True, "implementation": "xla" if smoke else "cudnn"}
        return jax.nn.dot_product_attention(q, k, v, **options)[..., :width]

    return in_jax(attention, problem)


def then_splash(problem: Problem, *, smoke: bool) -> Contender:
    from benchmarks import splash_peer

    require(isinstance(problem.encoding, pe.NoPE | pe.RoPE | pe.PoPE), "it takes no bias")
    blocks = splash_peer.Blocks(*[min(problem.q.shape[1], 1024)] * 3)
    return in_jax(splash_peer.causal_attention(problem.encoding, blocks, blocks, interpret=smoke), problem)


def by_lag(problem: Problem) -> Array:
    """Each head's bias at every lag up to the horizon, so that a peer need not work out buckets."""
    encoding, heads = problem.encoding, problem.q.shape[2]
    lags = jnp.arange(encoding.lag_horizon + 1)
    return jax.vmap(lambda head: encoding.lag_bias(problem.params, lags, Context(head, heads, 1.0, True)))(
        jnp.arange(heads)
    )


def flex(problem: Problem, *, smoke: bool) -> Contender:
    encoding = problem.encoding
    require(importlib.util.find_spec("torch"), "torch is not installed")
    require(
        isinstance(encoding, pe.NoPE | pe.RoPE | pe.PoPE | pe.ALiBi | pe.T5Bias),
        "not written for this encoding",
    )
    import torch
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    require(smoke or torch.cuda.is_available(), "torch was built without CUDA")
    require(not smoke or not problem.backward, "it has no backward pass on a CPU")
    device = "cpu" if smoke else "cuda"
    build = (lambda function: function) if smoke else functools.partial(torch.compile, dynamic=False)
    torch.compiler.reset()  # past a few shapes, torch would fall back to dense attention

    def tensor(x: Array | np.ndarray, dtype: torch.dtype = torch.float32) -> torch.Tensor:
        return torch.tensor(np.asarray(x, np.float32), dtype=dtype, device=device)

    (_, length, heads, width), kind = problem.q.shape, type(encoding)
    q, k, v, d_out = (tensor(x, torch.bfloat16) for x in (problem.q, problem.k, problem.v, problem.v))
    phase, slopes = tensor(problem.params.get("phase", 0)), tensor(alibi.slopes(heads))
    table = tensor(by_lag(problem) if isinstance(encoding, pe.T5Bias) else np.zeros((heads, 1)))
    inputs = [x.requires_grad_(problem.backward) for x in (q, k, v, phase, table)]
    count = width if isinstance(encoding, pe.PoPE) else width // 2
    angles = np.arange(length)[:, None, None] * 10_000.0 ** (-np.arange(count) / count)
    cos, sin = tensor(np.cos(angles)), tensor(np.sin(angles))
    mask = build(create_block_mask)(lambda b, h, i, j: i >= j, None, None, length, length, device=device)

    def rotate(x: torch.Tensor) -> torch.Tensor:
        a, b = x.float().chunk(2, dim=-1)
        return torch.cat([a * cos - b * sin, b * cos + a * sin], dim=-1).to(x.dtype)

    def polar(x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> torch.Tensor:
        magnitude = torch.nn.functional.softplus(x.float())
        return torch.cat([magnitude * cos, magnitude * sin], dim=-1).to(x.dtype)

    @build
    def attention(*inputs: torch.Tensor) -> torch.Tensor:
        q, k, v, phase, table = inputs
        if isinstance(encoding, pe.RoPE):
            q, k = rotate(q), rotate(k)
        elif isinstance(encoding, pe.PoPE):
            q = polar(q, cos * phase.cos() + sin * phase.sin(), sin * phase.cos() - cos * phase.sin())
            k = polar(k, cos, sin)
        bias = {
            pe.ALiBi: lambda x, b, h, i, j: x - slopes[h] * (i - j),
            pe.T5Bias: lambda x, b, h, i, j: x + table[h, (i - j).clamp(0, table.shape[1] - 1)],
        }.get(kind)
        q, k, v = (x.transpose(1, 2) for x in (q, k, v))
        return flex_attention(q, k, v, bias, mask, scale=width**-0.5).transpose(1, 2)

    def step() -> torch.Tensor:
        out = attention(*inputs)
        if problem.backward:
            torch.autograd.grad(out, inputs, d_out, allow_unused=True)
        if not smoke:
            torch.cuda.synchronize()
        return out

    out = step()[:, -128:].detach().float().cpu().numpy()
    if smoke:
        return Contender(step, out, None)
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    step()
    return Contender(step, out, torch.cuda.max_memory_allocated())


def contenders(platform: str, smoke: bool) -> dict[str, Callable[[Problem], Contender]]:
    peers = {"XLA + splash": then_splash} if platform == "tpu" else {"XLA + cuDNN": then_cudnn, "flex": flex}
    own = "xla" if smoke else platform
    return {f"pe_jax {own}": functools.partial(ours, own)} | {
        name: functools.partial(peer, smoke=smoke) for name, peer in peers.items()
    }


def seconds(step: Callable[[], object], rounds: int) -> float:
    """The median time of a step, after two that warm the device up."""
    times = []
    for _ in range(2 + rounds):
        start = time.perf_counter()
        step()
        times.append(time.perf_counter() - start)
    return statistics.median(times[2:])


def problem(
    name: str, length: int, *, tokens: int, heads: int, head_dim: int, backward: bool, documents: int = 1
) -> Problem:
    """With several `documents`, each row is cut into that many at random places."""
    encoding, keys = ENCODINGS[name]().at_length(length), jax.random.split(jax.random.key(0), 4)
    shape = max(tokens // length, 1), length, heads, head_dim
    q, k, v = (jax.random.normal(key, shape, jnp.bfloat16) for key in keys[:3])
    params = encoding.init(keys[3], num_heads=heads, head_dim=head_dim)
    params = encoding.project(jax.tree.map(lambda x: x - jax.random.uniform(keys[3], x.shape), params))
    if documents == 1:
        return Problem(encoding, q, k, v, params, backward)
    cuts = np.random.default_rng(0).integers(1, length, (shape[0], documents - 1, 1))
    segment_ids = 1 + (np.arange(length) >= cuts).sum(axis=1, dtype=np.int32)
    return Problem(encoding, q, k, v, params, backward, segment_ids)


def measure(problem: Problem, make: Callable[[Problem], Contender], rounds: int) -> dict[str, float]:
    encoding, q, k, v, params, _, segment_ids = problem
    options = {"encoding": encoding, "params": params, "is_causal": True, "kv_segment_ids": segment_ids}
    expected = pe.attention(q[:, -128:], k, v, implementation="xla", **options)
    expected = np.asarray(expected, np.float32)
    step, out, peak_bytes = make(problem)
    taken, error = seconds(step, rounds), float(np.abs(out - expected).max() / np.abs(expected).max())
    return {
        "ms": round(taken * 1e3, 2),
        "TFLOP/s": round(problem.flops / taken / 1e12, 1),
        "peak MiB": round((peak_bytes or 0) / 2**20),
        "error": round(error, 4),
    }


def rows(problem: Problem, makers: dict[str, Callable[[Problem], Contender]], rounds: int) -> Iterator[str]:
    for name, make in makers.items():
        try:
            yield f"{name:<14}" + "".join(f"{x:>10}" for x in measure(problem, make, rounds).values())
        except Exception as error:  # whatever stops one contender should not cost the others' results
            kind = "skipped" if isinstance(error, UserError) else f"FAILED, {type(error).__name__}"
            yield f"{name:<14}{kind}: {str(error).strip().partition(chr(10))[0]}"


def main(argv: list[str] | None = None) -> None:
    standalone = [name for name, kind in ENCODINGS.items() if not any(map(kind().has, ("input", "prepare")))]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--encodings", nargs="+", choices=standalone, default=["rope", "pope", "alibi"])
    parser.add_argument("--lengths", nargs="+", type=int, default=[2048, 16_384, 65_536])
    parser.add_argument(
        "--tokens", type=int, default=65_536, help="in a batch, which has one sequence or more"
    )
    parser.add_argument("--heads", type=int, default=16)
    parser.add_argument("--head-dim", type=int, default=128)
    parser.add_argument("--rounds", type=int, default=10)
    parser.add_argument("--forward", action="store_true", help="leave out the backward pass")
    parser.add_argument(
        "--smoke", choices=["gpu", "tpu"], help="try that chip's code on the CPU, at a tiny size"
    )
    args = parser.parse_args(argv)

    device = jax.devices()[0]
    if args.smoke:
        args.lengths, args.tokens, args.heads, args.rounds = [128], 128, 2, 1
        print("A smoke test with stand-ins for the kernels: its times mean nothing.")
    elif device.platform == "cpu":
        parser.exit(
            2, "There is no GPU or TPU here, so nothing was timed. For a CPU, see cpu_attention.py.\n"
        )
    makers = contenders(args.smoke or device.platform, bool(args.smoke))

    passes = "forward" if args.forward else "forward and backward"
    print(f"{device.device_kind}, jax {jax.__version__}, {args.heads} heads of {args.head_dim}, {passes}")
    print(f"{'encoding':<10}{'length':>7}  {'':<14}{'ms':>10}{'TFLOP/s':>10}{'peak MiB':>10}{'error':>10}")
    for name in args.encodings:
        for length in args.lengths:
            sizes = {"tokens": args.tokens, "heads": args.heads, "head_dim": args.head_dim}
            for row in rows(problem(name, length, backward=not args.forward, **sizes), makers, args.rounds):
                print(f"{name:<10}{length:>7}  {row}", flush=True)


if __name__ == "__main__":
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # leaves room for torch
    main()
