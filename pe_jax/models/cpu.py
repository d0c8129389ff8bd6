"""What XLA needs on one CPU device to train and decode at full speed. Elsewhere none of it applies."""

import ctypes
import functools
import importlib.util
import mmap
import os
import platform
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, PyTree

from pe_jax.kernels import chips

_FEW_ROWS, _BAND = 8, 16
_HUGE_PAGES = 14  # Linux's MADV_HUGEPAGE


def is_target() -> bool:
    return chips.current().platform == "cpu" and jax.sharding.get_abstract_mesh().size <= 1


def stages(stacks: PyTree) -> list[PyTree]:
    """The stacks of weights, cut into the parts that decoding runs one after another.

    XLA copies a layer's weights out of a stack, which takes longer than using them for one token. So each repeat
    is a stage, whose weights are views of the stacks' memory.
    """
    if not is_target():
        return [stacks]

    def view(repeat: int, x: Array) -> Array:
        return jax.device_put(np.asarray(x)[repeat : repeat + 1], x.sharding, may_alias=True)

    return [jax.tree.map(functools.partial(view, n), stacks) for n in range(len(jax.tree.leaves(stacks)[0]))]


def unfused(update: Callable[[PyTree], PyTree], state: PyTree, unknown: Array) -> PyTree:
    """`update(state)`, which XLA would repeat on a copy of the state for each reader of the result.

    A CPU drops barriers too early. It cannot see through a loop of one turn, counted from an `unknown` integer.
    """
    if chips.current().platform != "cpu":
        return lax.optimization_barrier(update(state))
    return lax.fori_loop(unknown, unknown + 1, lambda _, state: update(state), state)


def keep_freed_memory() -> None:
    """Has glibc reuse large blocks, on huge pages, for the rest of the process, unless JAX may use an accelerator.

    By default it maps each step's working memory afresh, and every page of it then faults. Call this before
    JAX's first use of a device: a thread that has started keeps its own arena, which never holds large blocks.
    """
    has_plugin = any(map(importlib.util.find_spec, ("libtpu", "jax_plugins")))
    if (jax.config.jax_platforms != "cpu" and has_plugin) or platform.libc_ver()[0] != "glibc":  # type: ignore[attr-defined]
        return
    libc, (trim_threshold, mmap_max, arena_max) = ctypes.CDLL(None), (-1, -4, -8)
    for option, value in {trim_threshold: -1, mmap_max: 0, arena_max: 1}.items():
        libc.mallopt(option, value)
    # The heap is stretched now, since advice holds only for addresses that it has. They cost nothing until used.
    libc.malloc.restype = ctypes.c_void_p
    size = ctypes.c_size_t(os.sysconf("SC_PHYS_PAGES") // 4 * mmap.PAGESIZE)
    if start := libc.malloc(size):
        libc.madvise(ctypes.c_void_p(start - start % mmap.PAGESIZE), size, _HUGE_PAGES)
        libc.free(ctypes.c_void_p(start))


def linear(x: Float[Array, "... inputs"], kernel: Float[Array, "inputs outputs"]) -> Array:
    """A linear layer's product, in the dtype of its operands."""
    if not is_target():
        return jnp.dot(x, kernel)
    multiply = _linear if x.dtype == jnp.float32 else _narrow_linear
    return multiply(x.reshape(-1, x.shape[-1]), kernel).reshape(*x.shape[:-1], -1)


def unembed(x: Float[Array, "B T width"], table: Float[Array, "tokens width"]) -> Float[Array, "B T tokens"]:
    """The product of each state with each row of a table, in float32."""
    if not is_target() or x.dtype != "float32":
        return product(x, table.T)
    if x.size > _FEW_ROWS * x.shape[-1]:
        return linear(x, table.T)
    # XLA repacks the right operand, and reads the left as it lies. It gives a single column to one thread.
    rows = x.reshape(-1, x.shape[-1])
    columns = lax.optimization_barrier(jnp.pad(rows, [(0, int(len(rows) == 1)), (0, 0)]).T)
    return lax.optimization_barrier(table @ columns).T[: len(rows)].reshape(*x.shape[:-1], -1)


def product(left: Float[Array, "... N K"], right: Float[Array, "... K M"]) -> Float[Array, "... N M"]:
    """`left @ right`, summed in float32. Only with that result does jax 0.10 use a CPU's bfloat16 instructions."""
    if is_target() and not chips.multiplies_quickly(left.dtype):
        left, right = left.astype(jnp.float32), right.astype(jnp.float32)
    multiply = jnp.dot if right.ndim == 2 else jnp.matmul
    return multiply(left, right, preferred_element_type=jnp.float32)


def transposed_product(
    small: Float[Array, "... N a"], large: Float[Array, "... N b"]
) -> Float[Array, "... a b"]:
    """`small.mT @ large`, in float32. Left alone, XLA may transpose the larger operand."""
    keep = lax.optimization_barrier if is_target() else lambda x: x
    return keep(product(keep(small.mT), large))


@jax.custom_vjp
def _linear(x: Float[Array, "N inputs"], kernel: Float[Array, "inputs outputs"]) -> Float[Array, "N outputs"]:
    if len(x) <= _FEW_ROWS and len(kernel) % _BAND == 0:
        return _product_by_bands(x, kernel)
    return x @ kernel


def _product_by_bands(x: Float[Array, "N inputs"], kernel: Float[Array, "inputs outputs"]) -> Array:
    """XLA gives one row to one thread, and repacks the kernel for a few. Written out for bands of the kernel, the
    product is a loop that all threads share. A `sum` over the bands would draw it into a slower library.
    """
    x = lax.optimization_barrier(x.reshape(len(x), -1, _BAND).swapaxes(0, 1))
    bands = kernel.reshape(-1, 1, _BAND, kernel.shape[1])
    parts = functools.reduce(jnp.add, (x[:, :, row, None] * bands[:, :, row] for row in range(_BAND)))
    ones, parts = lax.optimization_barrier((jnp.ones(len(parts), parts.dtype), parts))
    return (ones @ lax.collapse(parts, 1)).reshape(parts.shape[1:])


def _backward(saved: tuple[Array, Array], d_y: Array) -> tuple[Array, Array]:
    x, kernel = saved
    if x.shape[1] <= d_y.shape[1]:
        return d_y @ kernel.T, transposed_product(x, d_y)
    return d_y @ kernel.T, transposed_product(d_y, x).T


_linear.defvjp(lambda x, kernel: (x @ kernel, (x, kernel)), _backward)


@jax.custom_jvp
def _narrow_linear(x: Float[Array, "N inputs"], kernel: Float[Array, "inputs outputs"]) -> Array:
    return product(x, kernel).astype(x.dtype)


@_narrow_linear.defjvp
def _narrow_linear_jvp(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[Array, Array]:
    """The derivative of `product` would multiply by float32 gradients. It is called here so that `remat` sees it."""
    (x, kernel), (d_x, d_kernel) = primals, tangents
    return product(x, kernel).astype(x.dtype), d_x @ kernel + x @ d_kernel
