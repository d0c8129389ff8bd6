"""Which NVIDIA card the code being traced will run on, and cards to compile for where there is none."""

import functools
import os
from typing import Any, NamedTuple

import jax

from pe_jax.errors import UserError, require, require_choice
from pe_jax.kernels import chips, compat

Capability = tuple[int, ...]  # NVIDIA's compute capability, as (major, minor)

AMPERE, ADA, HOPPER = (8, 0), (8, 9), (9, 0)

NOT_FLOAT32 = "it needs bfloat16 or float16, not float32; cast q, k and v, or set model.dtype=bfloat16"

_compiled_for: set[Capability] = set()


class Card(NamedTuple):
    kind: str
    capability: Capability
    present: bool  # False for a card that is only compiled for


def shared_memory(capability: Capability) -> int:
    """The most that one thread block can have, in bytes."""
    return 166_912 if capability == AMPERE else 232_448 if capability[0] in (9, 10) else 101_376


def current() -> Card | None:
    """The card that `chips.current` names, or None if that is not an NVIDIA GPU."""
    chip = chips.current()
    if chip.platform != "gpu":
        return None
    for device in _installed():
        if device.device_kind == chip.kind:
            return Card(chip.kind, tuple(map(int, device.compute_capability.split("."))), present=True)
    known = chips.specification(chip.kind)
    return Card(chip.kind, known.capability, present=False) if known and known.capability else None


def imitated() -> Capability | None:
    """The card that PE_JAX_CARD names, whose kernels a CPU interprets and a Hopper card runs."""
    if not (name := os.environ.get("PE_JAX_CARD")):
        return None
    require_choice("PE_JAX_CARD", name, chips.CARDS)
    card = current()
    require(card is None or card.capability == HOPPER, "PE_JAX_CARD needs a CPU or a Hopper card")
    if card is not None:
        _lower_for_the_current_card()
    return chips.CARDS[name].capability


def absent(name: str, count: int = 1) -> list[Any]:
    """`count` cards such as "a100" in one host, for a mesh that programs can be compiled for but not run on.

    Compiling needs jax's CUDA plug-in and `ptxas`, but no card and no driver.
    """
    from jax.experimental import topologies

    require_choice("the card", name, chips.CARDS)
    card = chips.CARDS[name]
    require(
        _compiled_for <= {card.capability},
        f"jax keeps to the first kind of card that it compiles for: start a new process for the {name}",
    )
    jax.devices()  # loads the plug-ins
    try:
        host = topologies.get_topology_desc(
            name, "cuda", target_config=_target(card), topology=f"1x1x{count}"
        )
    except (NotImplementedError, RuntimeError) as error:
        raise UserError(
            f"compiling for an {card.kinds[0]} needs jax's CUDA plug-in: pip install '.[cuda]' on Python 3.12"
        ) from error
    _compiled_for.add(card.capability)
    _lower_for_the_current_card()
    return list(host.devices)


@functools.cache
def _lower_for_the_current_card() -> None:
    compat.tell_mosaic_the_capability(
        lambda: (card := current()) and min(card.capability, imitated() or card.capability)
    )


def _target(card: chips.Specification) -> str:
    """The card as XLA describes one. Clocks and caches only steer its cost model, and are an H100's."""
    (major, minor), shared = card.capability, shared_memory(card.capability)
    features = "feature_extension: ACCELERATED_FEATURES" if card.capability >= HOPPER else ""
    return f"""
        platform_name: "CUDA"
        device_description_str: "{card.kinds[0]}"
        dnn_version_info {{ major: 9 minor: 10 }}
        gpu_device_info {{
          cuda_compute_capability {{ major: {major} minor: {minor} {features} }}
          device_memory_size: {card.memory}
          shared_memory_per_core: {shared + 1024}
          shared_memory_per_block: 49152
          shared_memory_per_block_optin: {shared}
          core_count: 132
          fpus_per_core: 128
          clock_rate_ghz: 1.98
          memory_bandwidth: 3352320000000
          l2_cache_size: 52428800
          registers_per_core_limit: 65536
          registers_per_block_limit: 65536
          threads_per_warp: 32
          threads_per_block_limit: 1024
          threads_per_core_limit: {1536 if shared == shared_memory(ADA) else 2048}
          block_dim_limit_x: 2147483647
          block_dim_limit_y: 65535
          block_dim_limit_z: 65535
        }}
    """


def _installed() -> list[Any]:
    try:
        return jax.local_devices(backend="cuda")
    except RuntimeError:
        return []
