"""Compiles, in under half of the time, a program that is too brief to repay optimising."""

from collections.abc import Callable
from typing import Any

import jax

from pe_jax.kernels import chips


def jit(function: Callable, **options: Any) -> Callable:
    """`jax.jit`, without LLVM's optimisations on a CPU. The result cannot be called inside another `jit`."""
    is_cpu = chips.current().platform == "cpu"
    return jax.jit(
        function, compiler_options={"xla_backend_optimization_level": 0} if is_cpu else {}, **options
    )
