"""Compiles a program for an H100 that is not there, and reads what the compilers say of its kernels."""

import contextlib
import os
import re
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterator
from typing import IO, Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import PyTree

from pe_jax.encodings.base import Encoding
from pe_jax.errors import require
from pe_jax.kernels import parity
from pe_jax.kernels.attention import attention
from pe_jax.kernels.gpu import cards

_DUMPS = ("MOSAIC_GPU_DUMP_RESOURCES", "MOSAIC_GPU_DUMP_PTX", "MOSAIC_GPU_DUMP_PTXAS")


class Kernel(NamedTuple):
    """What is known of one compiled kernel."""

    name: str
    architecture: str
    ptx: str
    registers: int  # for each thread at launch, before the loader hands its share to the workers
    spilled_bytes: int
    serialized: bool  # whether ptxas had to wait for each wgmma before starting the next


class Program(NamedTuple):
    compiled: jax.stages.Compiled
    kernels: list[Kernel]
    shared_bytes: int  # the most that any of the kernels takes, leaving out its barriers


def compile_for_h100(function: Callable[..., Any], *arguments: PyTree, mesh: Any = None) -> Program:
    """Compiles a function of arrays that are shaped like `arguments`, for one H100 or for a mesh of them."""
    require(shutil.which("ptxas"), "compiling for an H100 needs ptxas, from the CUDA toolkit, on the PATH")
    mesh = mesh or jax.sharding.Mesh(cards.h100s(), ("device",))
    everywhere = jax.NamedSharding(mesh, jax.P())
    arguments = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=everywhere), arguments)
    with tempfile.TemporaryFile("w+") as log:
        with _dumping_to(log), jax.set_mesh(mesh):
            compiled = jax.jit(function).lower(*arguments).compile()
        log.seek(0)
        text = log.read()
    shared_bytes = max(map(int, re.findall(r"smem_scratch_bytes=(\d+)", text)), default=0)
    return Program(compiled, list(_kernels(text)), shared_bytes)


def compile_attention(encoding: Encoding, case: parity.Case, mesh: Any = None) -> Program:
    """Compiles the forward and backward passes of a case, on the implementation "gpu"."""
    inputs, options = parity.example(encoding, case)

    def loss(inputs: dict[str, Any]) -> jax.Array:
        results = jax.tree.leaves(attention(**inputs, **options, implementation="gpu"))
        return jnp.stack([x.astype(jnp.float32).sum() for x in results]).sum()

    return compile_for_h100(jax.grad(loss), inputs, mesh=mesh)


@contextlib.contextmanager
def _dumping_to(log: IO[str]) -> Iterator[None]:
    """The compilers print from C++. Given a directory instead, they add 100 MB of listings to it."""
    added = [name for name in _DUMPS if name not in os.environ]
    sys.stdout.flush()
    stdout = os.dup(1)
    os.environ.update(dict.fromkeys(added, "1"))
    os.dup2(log.fileno(), 1)
    try:
        with open(1, "w", closefd=False) as stream, contextlib.redirect_stdout(stream):
            yield
    finally:
        os.dup2(stdout, 1)
        os.close(stdout)
        for name in added:
            del os.environ[name]


def _kernels(text: str) -> Iterator[Kernel]:
    report = (
        r"function '(\w+)_mosaic_gpu_kernel' for '(\w+)'.*?(\d+) bytes spill stores.*?Used (\d+) registers"
    )
    for name, architecture, spilled, registers in re.findall(report, text, re.DOTALL):
        (ptx, *_) = re.findall(rf"\.entry {name}_mosaic_gpu_kernel\(.*?\n}}\n", text, re.DOTALL)
        serialized = re.search(rf"serialized.*'{name}_mosaic_gpu_kernel'", text) is not None
        yield Kernel(name, architecture, ptx, int(registers), int(spilled), serialized)
