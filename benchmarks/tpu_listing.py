"""Compiles a function for a TPU that is not here, and reads what the compiler made of it."""

import atexit
import itertools
import math
import os
import re
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import jax
from jax.experimental.layout import Format, Layout

from pe_jax.kernels.tpu import topology

_DUMP = Path(tempfile.mkdtemp(prefix="pe-jax-listing-"))
atexit.register(shutil.rmtree, _DUMP, ignore_errors=True)

_COMPILER_OPTIONS = {
    "xla_tpu_scoped_vmem_limit_kib": 112 * 1024,  # gives splash as much VMEM as our kernels ask for
    "xla_msa_enable": False,  # keeps whole arrays out of VMEM, which in a model has other uses
}
# Operations that move no data, or whose cost is counted elsewhere.
_FREE = {
    "bitcast",
    "constant",
    "custom-call",
    "get-tuple-element",
    "opt-barrier",
    "parameter",
    "tuple",
    "while",
}


class Region(NamedTuple):
    """A stretch of a kernel's instructions with no branch in it."""

    bundles: int
    matrix_rows: int  # rows streamed through a matrix unit, each against one latched square of weights
    occasional: bool  # vector work that is the whole body of a branch or an inner loop
    in_tile_loop: bool


class Listing(NamedTuple):
    kernels: dict[str, list[Region]]
    hbm_bytes: int  # read and written by XLA's operations around the kernels


def compile_for(chip: str, function: Callable[..., Any], *arguments: Any) -> Listing:
    """Compiles `function` for one chip. XLA picks the arrays' layouts, as it does within a model."""
    os.environ["LIBTPU_INIT_ARGS"] = (
        f"--xla_jf_dump_to={_DUMP} --xla_jf_dump_llo_text=true --xla_jf_dump_llo_pass_label_regex=^final_bundles"
    )
    mesh = jax.sharding.Mesh(topology.devices(f"{chip}:2x2")[:1], ("chip",))
    place = Format(Layout.AUTO, jax.NamedSharding(mesh, jax.P()))
    with jax.set_mesh(mesh):
        lowered = jax.jit(function, in_shardings=place, out_shardings=place).lower(*arguments)
        compiled = lowered.compile(_COMPILER_OPTIONS)
    kernels = {}
    for path in sorted(_DUMP.iterdir()):
        if found := re.search(r"-((?:splash|pe_attention)\w+).*\d-final_bundles", path.name):
            kernels[found[1]] = regions(path.read_text())
        path.unlink()
    return Listing(kernels, hbm_bytes(compiled.as_text()))


def regions(listing: str) -> list[Region]:
    """Cuts a listing of bundles at its branches and their targets."""
    lines = re.findall(r"^ *(?:0x[0-9a-f]+|\d+) +(\w*) *: *(>*) *\{(.*)$", listing, re.M)
    # A branch takes effect a few bundles after it is issued, so it is the labels that end loops and guards.
    cuts = [n for n, (label, _, text) in enumerate(lines) if label or "sbr." in text]
    found = []
    for start, stop in itertools.pairwise([0, *cuts, len(lines)]):
        text = "\n".join(line[2] for line in lines[start:stop])
        opening, closing = lines[start], lines[min(stop, len(lines) - 1)]
        depth = max((len(line[1]) for line in lines[start:stop]), default=0)
        guarded = "sbr." in opening[2] and closing[0] == "PF"
        looped = opening[0] == "LB" and depth > 1
        rows = sum(16 if "bf16" in op else 8 for op in re.findall(r"= vmatmul\S*", text))
        occasional = not rows and (guarded or looped) and text.count("= vst") > 4
        found.append(Region(stop - start, rows, occasional, depth > 1 and not occasional))
    return found


def hbm_bytes(hlo: str) -> int:
    """The sizes of the operands and results of every operation that a module runs outside its kernels."""
    bodies = dict(re.findall(r"^(?:ENTRY )?%(\S+) \([^\n]*\{\n(.*?)^\}$", hlo, re.M | re.S))

    def moved(body: str) -> int:
        sizes, total = {}, 0
        for name, result, operation, rest in re.findall(r"%(\S+) = (.*?) ([a-z][\w-]*)\((.*)", body):
            sizes[name] = _size(result)
            if operation == "while":
                called = dict(re.findall(r"(condition|body)=%([\w.-]+)", rest))
                (trips,) = re.findall(r"s32\[\]\S* constant\((\d+)\)", bodies[called["condition"]])
                total += int(trips) * moved(bodies[called["body"]])
            elif operation not in _FREE:
                total += sizes[name] + sum(
                    sizes[x] for x in set(re.findall(r"%([\w.-]+)", rest.split(")")[0]))
                )
        return total

    return moved(bodies[re.findall(r"^ENTRY %(\S+)", hlo, re.M)[0]])


def _size(types: str) -> int:
    """The bytes of the arrays in a type such as `(bf16[2,8]{1,0}, pred[3]{0})`, without any padding."""
    arrays = re.findall(r"\b[a-z]+(\d*)\[([\d,]*)\]", types)
    return sum(int(bits or 8) // 8 * math.prod(map(int, re.findall(r"\d+", shape))) for bits, shape in arrays)
