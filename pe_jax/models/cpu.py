"""What XLA needs on one CPU device to train at full speed. Elsewhere none of it applies."""

import ctypes
import importlib.util
import platform
from typing import Any

import jax
from jax import lax
from jaxtyping import Array, Float

from pe_jax.kernels import chips


def is_target() -> bool:
    return chips.current().platform == "cpu" and jax.sharding.get_abstract_mesh().size <= 1


def unrolls(layers: int) -> bool:
    """A scan copies each layer's activations, which costs more than compiling a few layers."""
    return is_target() and layers <= 8


def keep_freed_memory() -> None:
    """Has glibc reuse large blocks, for the rest of the process, unless JAX may use an accelerator.

    By default it maps each step's working memory afresh, and every page of it then faults. Call this before
    JAX's first use of a device: a thread that has started keeps its own arena, which never holds large blocks.
    """
    has_plugin = any(map(importlib.util.find_spec, ("libtpu", "jax_plugins")))
    if (jax.config.jax_platforms == "cpu" or not has_plugin) and platform.libc_ver()[0] == "glibc":  # type: ignore[attr-defined]
        trim_threshold, mmap_max, arena_max = -1, -4, -8
        for option, value in {trim_threshold: 2**31 - 1, mmap_max: 0, arena_max: 1}.items():
            ctypes.CDLL(None).mallopt(option, value)


def dot_general(x: Array, kernel: Array, *arguments: Any, **options: Any) -> Array:
    """A linear layer's product."""
    if not is_target() or x.dtype != "float32":
        return lax.dot_general(x, kernel, *arguments, **options)
    return _product(x.reshape(-1, x.shape[-1]), kernel).reshape(*x.shape[:-1], -1)


@jax.custom_vjp
def _product(
    x: Float[Array, "N inputs"], kernel: Float[Array, "inputs outputs"]
) -> Float[Array, "N outputs"]:
    return x @ kernel


def _backward(saved: tuple[Array, Array], d_y: Array) -> tuple[Array, Array]:
    """The kernel's gradient needs one operand transposed. Left alone, XLA may pick the larger."""
    x, kernel = saved
    if x.shape[1] <= d_y.shape[1]:
        return d_y @ kernel.T, lax.optimization_barrier(x.T) @ d_y
    return d_y @ kernel.T, lax.optimization_barrier(lax.optimization_barrier(d_y.T) @ x).T


_product.defvjp(lambda x, kernel: (x @ kernel, (x, kernel)), _backward)
