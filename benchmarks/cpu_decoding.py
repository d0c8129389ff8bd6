"""Greedy decoding on the CPU, in float32, against the same public model in transformers.

    pip install '.[hf]' torch transformers
    python benchmarks/cpu_decoding.py

Both are first checked to give the same logits after a short prompt. For the timing, both caches are filled with
the same random keys and values, since reading the long prompts would take minutes.
"""

import argparse
from collections.abc import Callable

import decoding
import jax
import numpy as np
import timing
import torch
import transformers

from pe_jax.models import sharding
from pe_jax.models.generation import Reader
from pe_jax.models.hf.public import PublicModel
from pe_jax.models.language import LanguageModel

STEPS = 4  # tokens in a round


def theirs(peer: torch.nn.Module, reader: Reader) -> Callable[[], torch.Tensor]:
    """Takes a step after the same context, and gives its logits."""
    cache, tokens = transformers.DynamicCache(config=peer.config), torch.ones(len(reader.lengths), 1).long()
    for layer, (own,) in enumerate(reader.caches):
        cache.update(
            *(torch.tensor(np.asarray(x)[0, :, :, : reader.filled]) for x in own.mixer.keys[:2]), layer
        )

    @torch.inference_mode()
    def step() -> torch.Tensor:
        nonlocal tokens
        logits = peer(tokens, cache=cache).logits
        tokens = logits.argmax(-1)
        return logits

    return step


def check(model: LanguageModel, peer: torch.nn.Module, prompt: list[int]) -> None:
    reader = Reader(model.body, 1, len(prompt) + 1)
    reader.read(np.array([prompt]))
    wanted = theirs(peer, reader)()
    logits = jax.jit(LanguageModel.logits)(model, reader.read(np.ones((1, 1), np.int32)))
    with torch.inference_mode():
        whole = peer(torch.tensor([[*prompt, 1]])).logits[:, -1:]
    for expected in (wanted, whole):
        np.testing.assert_allclose(logits, expected, atol=1e-3)


def compare(model: LanguageModel, peer: torch.nn.Module, batch: int, context: int, rounds: int) -> None:
    reader = decoding.after_context(model, batch, context, room=STEPS * (rounds + 1))
    steps = {
        "ours": decoding.stepper(model, reader),
        "peer": theirs(peer, reader),
        "read": decoding.reading(model, reader),
    }
    mine, other, read = (1e3 * seconds for seconds in timing.race(steps, rounds, STEPS).values())
    print(
        f"| {context:,} | {batch} | {mine:.0f} | {other:.0f} | {mine / other:.2f} | {read:.0f} |", flush=True
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="of Llama's family")
    parser.add_argument("--contexts", nargs="+", type=int, default=(1024, 4096))
    parser.add_argument("--batches", nargs="+", type=int, default=(1, 8))
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    model = PublicModel(f"hf:{arguments.model}").model(sharding.make_mesh(sharding.MeshConfig()))
    peer = transformers.AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.float32)
    check(model, peer, transformers.AutoTokenizer.from_pretrained(arguments.model).encode(__doc__))
    versions = "; ".join(f"{x.__name__} {x.__version__}" for x in (jax, torch, transformers))
    print(f"{timing.cpu()}; {versions}; median of {arguments.rounds}\n")
    print("| Context | Batch | Ours (ms a step) | transformers | Ratio | Reading weights and cache once |")
    print("|--:|--:|--:|--:|--:|--:|")
    for context in arguments.contexts:
        for batch in arguments.batches:
            compare(model, peer, batch, context, arguments.rounds)


if __name__ == "__main__":
    main()
