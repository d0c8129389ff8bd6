"""An A100 made of the simulator. The kernels are compiled for the card, and XLA runs all else on the CPU.

A process can compile for only one kind of card, so tests give this module a process of its own.
"""

import functools
import itertools
from typing import NamedTuple

import jax
import numpy as np

from benchmarks import gpu_listing
from pe_jax.kernels import chips, compat
from pe_jax.kernels.checks import parity
from pe_jax.kernels.gpu import cards
from tests.kernels.ptx import program, threads
from tests.kernels.ptx.memory import Counts

_serial_numbers = itertools.count()


class Run(NamedTuple):
    """One launch of a kernel."""

    name: str
    ptx: str
    launch: program.Launch
    inputs: list[np.ndarray]
    outputs: list[np.ndarray]
    counts: Counts


@functools.cache
def install():
    """From now on `implementation="gpu"` runs on the simulator. Gives a list that gains a `Run` for each launch."""
    jax.config.update("jax_enable_compilation_cache", False)  # a stored program comes without its PTX
    runs = []
    mesh = gpu_listing.one("a100")
    a100 = cards.Card(chips.CARDS["a100"].kinds[0], cards.AMPERE, present=False)
    plgpu = compat.mosaic_gpu()
    real_kernel = plgpu.kernel

    def kernel(body, *, kernel_name, out_type, **options):
        # The compiler prints only the kernels that it has not seen before.
        unique_name = f"{kernel_name}_{next(_serial_numbers)}"
        function = real_kernel(body, kernel_name=unique_name, out_type=out_type, **options)

        @functools.cache
        def compile_once(shapes):
            (compiled,) = gpu_listing.compile_for(mesh, function, *shapes).kernels.values()
            return compiled.ptx, program.launch_of(compiled.host_code)

        def simulate(*inputs):
            inputs = [np.array(x) for x in inputs]
            ptx, launch = compile_once(tuple(jax.ShapeDtypeStruct(x.shape, x.dtype) for x in inputs))
            outputs, counts = threads.execute(ptx, launch, inputs, out_type)
            runs.append(Run(kernel_name.removeprefix("attention_"), ptx, launch, inputs, outputs, counts))
            return outputs

        return functools.partial(jax.pure_callback, simulate, out_type, vmap_method="sequential")

    plgpu.kernel = kernel
    cards.current = lambda: a100
    return runs


def compare_with_reference(encoding, case):
    """`parity.errors` of the simulated kernels, and their runs."""
    runs = install()
    runs.clear()
    return parity.errors(encoding, "gpu", case), list(runs)
