"""Compiles a program for a card that is not there, and reads what the compilers say of its kernels."""

import collections
import contextlib
import importlib.metadata
import os
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import PyTree

import pe_jax as pe
from pe_jax.errors import require
from pe_jax.kernels.checks import parity
from pe_jax.kernels.gpu import cards

_DUMPS = [f"MOSAIC_GPU_DUMP_{name}" for name in ("RESOURCES", "PTX", "PTXAS", "HOST_LLVM")]
_INSTRUCTION = re.compile(r"^(\.L_x_\d+):|^\s+/\*[0-9a-f]+\*/\s+(@\S+\s+)?(\w+)([^;]*);", re.MULTILINE)
_PRODUCTS = ("HMMA", "HGMMA")


class Kernel(NamedTuple):
    """What is known of one compiled kernel."""

    name: str
    architecture: str
    ptx: str
    host_code: str  # the LLVM function that launches it
    registers: int  # for each thread at launch; on Hopper the loader then hands its share to the workers
    spilled_bytes: int
    serialized: bool  # whether ptxas had to wait for each wgmma before starting the next


class Program(NamedTuple):
    kernels: dict[str, Kernel]
    shared_bytes: int  # the most that any of the kernels takes, leaving out its barriers
    temporary_bytes: int  # in global memory


def one(card: str) -> jax.sharding.Mesh:
    return jax.sharding.Mesh(cards.absent(card), ("device",))


def compile_for(mesh: jax.sharding.Mesh, function: Callable[..., Any], *arguments: PyTree) -> Program:
    """Compiles a function of arrays that are shaped like `arguments`."""
    require(shutil.which("ptxas"), "this needs ptxas, from the CUDA toolkit, on the PATH")
    everywhere = jax.NamedSharding(mesh, jax.P())
    arguments = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=everywhere), arguments)
    with tempfile.TemporaryFile("w+") as log:
        with _dumping_to(log), jax.set_mesh(mesh):
            compiled = jax.jit(function).lower(*arguments).compile()
        log.seek(0)
        text = log.read()
    shared_bytes = max(map(int, re.findall(r"smem_scratch_bytes=(\d+)", text)), default=0)
    kernels = {kernel.name: kernel for kernel in _kernels(text)}
    return Program(kernels, shared_bytes, compiled.memory_analysis().temp_size_in_bytes)


def compile_attention(card: str, encoding: pe.Encoding, case: parity.Case) -> Program:
    """Compiles the forward and backward passes of a case, on the implementation "gpu"."""
    inputs, options = parity.example(encoding, case)

    def loss(inputs: dict[str, Any]) -> jax.Array:
        results = jax.tree.leaves(pe.attention(**inputs, **options, implementation="gpu"))
        return jnp.stack([x.astype(jnp.float32).sum() for x in results]).sum()

    return compile_for(one(card), jax.grad(loss), inputs)


def tile_instructions(kernel: Kernel) -> collections.Counter[str]:
    """One warp's machine instructions for a tile that needs no mask and no waiting.

    That is the shortest way round the innermost loop that passes all of its matrix products.
    """
    operations, successors = _machine_code(kernel)

    def round_trip(head: int, tail: int) -> list[str]:
        ways: dict[int, list[str]] = {tail: [operations[tail]]}
        for place in reversed(range(head, tail)):
            if onward := [ways[after] for after in successors[place] if place < after and after in ways]:
                ways[place] = [operations[place], *min(onward, key=cost)]
        return ways.get(head, [])

    def cost(way: list[str]) -> tuple[int, int]:
        return -sum(map(way.count, _PRODUCTS)), len(way)

    loops = [
        round_trip(head, tail) for tail, heads in enumerate(successors) for head in heads if head <= tail
    ]
    return collections.Counter(min((way for way in loops if cost(way)[0]), key=len))


def _machine_code(kernel: Kernel) -> tuple[list[str], list[list[int]]]:
    """Each instruction's operation, and the instructions that may follow it."""
    wheel = importlib.metadata.files("nvidia-cuda-nvdisasm") or []
    (nvdisasm,) = (file.locate() for file in wheel if file.name == "nvdisasm")
    with tempfile.TemporaryDirectory() as folder:
        source, binary = Path(folder, "kernel.ptx"), Path(folder, "kernel.cubin")
        source.write_text(kernel.ptx)
        subprocess.run(["ptxas", f"--gpu-name={kernel.architecture}", "-w", "-o", binary, source], check=True)
        listing = subprocess.run(
            [nvdisasm, "--print-code", binary], check=True, capture_output=True, text=True
        )

    instructions, labels = [], {}
    for label, *instruction in _INSTRUCTION.findall(listing.stdout):
        if label:
            labels[label] = len(instructions)
        else:
            instructions.append(instruction)

    def following(place: int, guard: str, operation: str, operands: str) -> list[int]:
        if operation != "BRA":
            return [place + 1]
        may_pass = bool(guard) or "," in operands or ".DIV" in operands
        return [labels[re.findall(r"\.L_x_\d+", operands)[0]], *[place + 1] * may_pass]

    return [operation for _, operation, _ in instructions], [
        following(n, *x) for n, x in enumerate(instructions)
    ]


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
    modules = re.findall(r"^\.version.*?\n}\n", text, re.DOTALL | re.MULTILINE)
    for name, architecture, spilled, registers in re.findall(report, text, re.DOTALL):
        ptx = next(module for module in modules if f".entry {name}_mosaic_gpu_kernel(" in module)
        host_code = re.findall(rf"(?s)define \w+ @{name}_mosaic_gpu\(.*?\n}}", text)[0]
        serialized = re.search(rf"serialized.*'{name}_mosaic_gpu_kernel'", text) is not None
        name = name.removeprefix("attention_")
        yield Kernel(name, architecture, ptx, host_code, int(registers), int(spilled), serialized)
