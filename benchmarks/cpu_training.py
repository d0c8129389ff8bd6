"""A whole training step on the CPU, against the same model in x-transformers, with each side at its best setting.

    pip install torch x-transformers
    python benchmarks/cpu_training.py

Both have RMSNorm, a GELU MLP, tied embeddings, fused attention, clipping and AdamW. Both are timed in each of
--dtypes, and the peer with and without torch.compile. Its bfloat16 is autocast, which keeps float32 weights as we do.
"""

import argparse
from collections.abc import Callable

import jax
import numpy as np
import timing
import torch
import x_transformers

from pe_jax.config import loading
from pe_jax.config.sections import Config
from pe_jax.models import cpu, sharding
from pe_jax.training.step import Program

DTYPES = ("float32", "bfloat16")
SIZES = {
    "1M": ["data.vocab_size=1024"],
    "20M": [
        *("model.layers=6", "model.width=512", "model.heads=8", "data.vocab_size=2048"),
        *("train.batch_size=4", "train.length=512"),
    ],
}


def ours(config: Config, tokens: np.ndarray) -> tuple[Callable[[], object], int]:
    program = Program(config, config.make_task(), sharding.make_mesh(config.mesh))
    step, state = program.lower()[0].compile(), program.initial_state()
    batch = {"tokens": tokens[:, :-1], "targets": tokens[:, 1:], "segment_ids": np.ones_like(tokens[:, 1:])}

    def run() -> object:
        nonlocal state
        state, metrics = step(state, batch, program.seed_and_step(0))
        return state, metrics

    return run, program.parameters


def theirs(config: Config, tokens: np.ndarray, *, compiled: bool) -> tuple[Callable[[], object], int]:
    shape = config.model
    rotary = {"rotary_pos_emb": True, "rotary_emb_dim": shape.head_width}
    layers = x_transformers.Decoder(
        dim=shape.width,
        depth=shape.layers,
        heads=shape.heads,
        attn_dim_head=shape.head_width,
        attn_flash=True,
        use_rmsnorm=True,
        ff_no_bias=True,
        **(rotary if shape.encoding == "rope" else {"polar_pos_emb": True}),
    )
    model = x_transformers.TransformerWrapper(
        num_tokens=config.data.vocab_size,
        max_seq_len=config.train.length,
        attn_layers=layers,
        tie_embedding=True,
    )
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4, fused=True)
    batch = torch.tensor(tokens, dtype=torch.long)

    def loss() -> torch.Tensor:
        with torch.autocast("cpu", torch.bfloat16, enabled=shape.dtype == "bfloat16"):
            logits = model(batch[:, :-1])
            return torch.nn.functional.cross_entropy(logits.flatten(0, 1), batch[:, 1:].flatten())

    forward = torch.compile(loss) if compiled else loss

    def run() -> None:
        optimizer.zero_grad()
        forward().backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()

    return run, sum(parameter.numel() for parameter in model.parameters())


def compare(size: str, encoding: str, dtypes: list[str], rounds: int) -> None:
    steps = {}
    for dtype in dtypes:
        (config,) = loading.load([*SIZES[size], f"model.encoding={encoding}", f"model.dtype={dtype}"]).runs
        batch, length = config.train.batch_size, config.train.length
        tokens = np.random.default_rng(0).integers(0, 1024, (batch, length + 1), np.int32)
        steps[f"ours, {dtype}"], count = ours(config, tokens)
        steps[f"peer, {dtype}"], peer_count = theirs(config, tokens, compiled=False)
        steps[f"peer, {dtype}, compiled"], _ = theirs(config, tokens, compiled=True)
    speeds = {name: batch * length / seconds for name, seconds in timing.race(steps, rounds).items()}
    our_best, peer_best = (
        max(speed for name, speed in speeds.items() if name.startswith(side)) for side in ("ours", "peer")
    )
    print(
        f"{count:,} and {peer_count:,} parameters, {batch} x {length}, {encoding}: {our_best / peer_best:.2f}"
    )
    for name, speed in speeds.items():
        print(f"    {name}: {speed:,.0f} tokens a second", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sizes", nargs="+", choices=SIZES, default=SIZES)
    parser.add_argument("--encodings", nargs="+", choices=("rope", "pope"), default=("rope", "pope"))
    parser.add_argument("--dtypes", nargs="+", choices=DTYPES, default=DTYPES)
    parser.add_argument("--rounds", type=int, default=9)
    arguments = parser.parse_args()
    cpu.keep_freed_memory()  # as `train.py` does. It acts on the whole process, so torch gains from it too.
    print(f"{timing.cpu()}; jax {jax.__version__}; torch {torch.__version__}; median of {arguments.rounds}\n")
    for size in arguments.sizes:
        for encoding in arguments.encodings:
            compare(size, encoding, arguments.dtypes, arguments.rounds)


if __name__ == "__main__":
    main()
