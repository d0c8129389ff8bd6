"""Counts what one of eight H100s does in a training step, from the real compiler's output. Nothing is run.

    JAX_PLATFORMS=cpu python -m benchmarks.step_counts [PRESET ...]

It needs jax 0.11.2 or later with its CUDA plug-in, and ptxas on the PATH.
"""

import argparse
from typing import Any

from pe_jax.config import loading
from pe_jax.training import planning

ENCODINGS = {"RoPE": "rope", "PoPE": "pope", "pope_hybrid": "3*pope+window(32), nope"}
COLUMNS = (
    "Memory traffic, GB",
    "Sent, GB",
    "Sent beside products",
    "Peak memory, GB",
    "Products over the model's",
)


def counts(report: dict[str, Any]) -> dict[str, Any]:
    """The counts in a plan, in the table's units."""
    return {
        "traffic": report["memory_traffic"] / 1e9,
        "sent": report["bytes_sent"] / 1e9,
        "overlapped": report["bytes_overlapped"] / report["bytes_sent"],
        "memory": report["memory_per_chip"] / 1e9,
        "products": report["executed_flops"] / report["model_flops_outside_attention"],
        "kernels": report["kernels"],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("presets", nargs="*", default=["lm_124m", "lm_774m"])
    presets = parser.parse_args().presets
    print("| Preset | Encoding |", " | ".join(COLUMNS), "|")
    print("|---|---|" + "--:|" * len(COLUMNS))
    for preset in presets:
        for name, encoding in ENCODINGS.items():
            (config,) = loading.load([preset, f"model.encoding={encoding}"]).runs
            row = counts(planning.plan(config, "h100:8"))
            cells = "{traffic:.1f} | {sent:.3f} | {overlapped:.0%} | {memory:.2f} | {products:.2f}".format(
                **row
            )
            print(f"| `{preset}` | {name} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
