"""Keeps XLA from a known miscompilation. It must run before JAX computes anything, so it does not import JAX."""

import functools
import importlib.metadata
import os
import sys
import warnings

_FUSIONS = "--xla_cpu_experimental_ynn_fusion_type"

came_too_late = False  # whether this process computes with the faulty fusion


def avoid_miscompilation() -> None:
    """On a CPU, jaxlib 0.10.2 can give wrong numbers where it fuses a product with a reduction, as in a softmax.

    That is the last version for Python 3.11. See also jax-ml/jax#39103. XLA reads its flags once, when JAX starts.
    """
    global came_too_late
    flags = os.environ.get("XLA_FLAGS", "")
    if _FUSIONS in flags or _jaxlib() != "0.10.2":
        return
    os.environ["XLA_FLAGS"] = f"{flags} {_FUSIONS}=-reduce".lstrip()
    if _has_started_on_a_cpu():
        came_too_late = True
        warnings.warn(
            "JAX has started, and XLA_FLAGS did not turn off a fusion with which jaxlib 0.10.2 gives wrong numbers "
            "on a CPU, as in a softmax. Start Python again, and import pe_jax after you set XLA_FLAGS and before JAX "
            f"first computes. Or add {_FUSIONS}=-reduce to XLA_FLAGS, or upgrade jax, which needs Python 3.12.",
            RuntimeWarning,
            stacklevel=3,
        )


@functools.cache
def _jaxlib() -> str:
    return importlib.metadata.version("jaxlib")


def _has_started_on_a_cpu() -> bool:
    bridge = sys.modules.get("jax._src.xla_bridge")
    return bridge is not None and bridge.backends_are_initialized() and bridge.default_backend() == "cpu"
