"""Times exports in transformers, in CPU seconds on one thread: a pass over a prompt, and each token after it.

    python -m benchmarks.export FOLDER [FOLDER ...] --length 2048

The folders take turns, and the least of each one's times is reported.
"""

import argparse
import time

import torch
import transformers

STEPS = 16


def seconds(model: torch.nn.Module, length: int) -> tuple[float, float]:
    tokens = torch.randint(256, (1, length + STEPS), generator=torch.Generator().manual_seed(0))
    start = time.process_time()
    cache = model(tokens[:, :length], use_cache=True).cache
    prompted = time.process_time()
    for token in tokens[:, length:].split(1, 1):
        model(token, cache=cache)
    return prompted - start, (time.process_time() - prompted) / STEPS


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folders", nargs="+")
    parser.add_argument("--length", type=int, nargs="+", default=[2048])
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    torch.set_grad_enabled(False)
    load = transformers.AutoModelForCausalLM.from_pretrained
    models = [load(folder, trust_remote_code=True) for folder in arguments.folders]
    for length in arguments.length:
        rounds = [[seconds(model, length) for model in models] for _ in range(arguments.repeats)]
        for folder, (prompt, token) in zip(arguments.folders, torch.tensor(rounds).amin(0), strict=True):
            print(
                f"{folder}: {1e3 * prompt:.0f} ms for {length} tokens, and {1e3 * token:.2f} ms for each after"
            )


if __name__ == "__main__":
    main()
