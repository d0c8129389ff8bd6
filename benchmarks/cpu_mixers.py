"""Times the delta rule against transformers' chunked form, and `lag_profile` against NoPE, forward and backward.

    python benchmarks/cpu_mixers.py [--length 4096] [--heads 8] [--width 64] [--only delta,lag_profile]

Both sides of each comparison get the same float32 inputs, and the delta rule's results are compared before it is timed.
"""

import argparse
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import timing

import pe_jax as pe
from pe_jax.models import cpu
from pe_jax.models.mixers import delta, delta_rule

Contenders = dict[str, Callable[[], Any]]  # the first is the one that the others are compared with


def delta_rules(length: int, heads: int, width: int, by_channel: bool = False) -> Contenders:
    import torch
    from transformers.models.kimi_linear.modeling_kimi_linear import chunk_kimi_delta_attention
    from transformers.models.olmo_hybrid.modeling_olmo_hybrid import torch_chunk_gated_delta_rule

    rng = np.random.default_rng(0)
    q, k, v, d_out = rng.standard_normal((4, 1, length, heads, width), np.float32)
    q, k = (x / np.linalg.norm(x, axis=-1, keepdims=True) for x in (q, k))
    log_decay = -0.2 * rng.random(q.shape if by_channel else q.shape[:3], np.float32)
    arrays = q, k, v, log_decay, rng.random(q.shape[:3], np.float32)

    def theirs() -> list[np.ndarray]:
        tensors = [torch.from_numpy(x).requires_grad_() for x in arrays]
        out, _ = (chunk_kimi_delta_attention if by_channel else torch_chunk_gated_delta_rule)(*tensors)
        gradients = torch.autograd.grad(out, tensors, torch.from_numpy(d_out))
        return [x.detach().numpy() for x in (out, *gradients)]

    def forward(q: jax.Array, k: jax.Array, v: jax.Array, log_decay: jax.Array, beta: jax.Array) -> jax.Array:
        log_decay, is_start = log_decay.reshape(*beta.shape, -1), jnp.zeros((1, length, 1, 1), bool)
        inputs = delta_rule.Inputs(q * width**-0.5, k, v, log_decay, beta[..., None], is_start)
        return delta_rule.chunked(inputs, jnp.zeros((1, heads, width, width)), delta.chunk_size())[0]

    ours = both_passes(forward, arrays, d_out)
    for actual, expected in zip(ours(), theirs(), strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-4 * np.abs(expected).max())
    return {"transformers": theirs, "kda" if by_channel else "delta": ours}


def lag_profiles(length: int, heads: int, width: int) -> Contenders:
    rng = np.random.default_rng(0)
    q, k, v, d_out = rng.standard_normal((4, 1, length, heads, width), np.float32)
    x = rng.standard_normal((1, length, heads * width), np.float32)

    def contender(encoding: pe.Encoding) -> Callable[[], Any]:
        def forward(params: Any, x: jax.Array, q: jax.Array, k: jax.Array, v: jax.Array) -> jax.Array:
            side, kv_side, _ = encoding.prepare(params, pe.Layer(x, q, k, v, jnp.arange(length)[None]))
            options = {"params": params, "side": side, "kv_side": kv_side, "is_causal": True}
            return pe.attention(q, k, v, encoding=encoding, **options)

        params = encoding.init(jax.random.key(0), num_heads=heads, head_dim=width, model_dim=heads * width)
        return both_passes(forward, (params, x, q, k, v), d_out)

    return {
        "nope": contender(pe.NoPE()),
        "lag_profile": contender(pe.LagProfile()),
        "lag_profile(extent=1024)": contender(pe.LagProfile(extent=1024)),
    }


def both_passes(forward: Callable[..., jax.Array], arguments: Any, d_out: Any) -> Callable[[], Any]:
    """A call that gives the output, and the gradient of each argument."""

    @jax.jit
    def run(arguments: Any, d_out: jax.Array) -> tuple:
        out, pull_back = jax.vjp(forward, *arguments)
        return out, *pull_back(d_out)

    on_device = jax.device_put((arguments, d_out))
    return lambda: run(*on_device)


COMPARISONS: dict[str, Callable[..., Contenders]] = {
    "delta": delta_rules,
    "kda": lambda *sizes: delta_rules(*sizes, by_channel=True),
    "lag_profile": lag_profiles,
}


def main(length: int, heads: int, width: int, rounds: int, only: str) -> None:
    print(f"{length:,} tokens and {heads} heads of {width}, on {timing.cpu()}, with jax {jax.__version__}")
    for name in only.split(","):
        seconds = timing.race(COMPARISONS[name](length, heads, width), rounds)
        baseline = next(iter(seconds.values()))
        for contender, time in seconds.items():
            print(f"{contender:<26}{1000 * time:8.0f} ms{time / baseline:8.2f}x", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--length", type=int, default=4096)
    parser.add_argument("--heads", type=int, default=8)
    parser.add_argument("--width", type=int, default=64)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", default="delta,lag_profile", help=f"any of {', '.join(COMPARISONS)}")
    cpu.keep_freed_memory()  # as `train.py` does. It serves torch too
    main(**vars(parser.parse_args()))
