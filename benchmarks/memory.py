"""The memory of causal attention, forward and backward, at 32k and 128k tokens, as the compiler counts it.

    python benchmarks/memory.py

Nothing is run. With libtpu (pip install 'jax[tpu]') it also compiles the `tpu` kernels, for v5e.
"""

import functools

import jax
import jax.numpy as jnp

import pe_jax as pe
from pe_jax.encodings.parse import parse
from pe_jax.kernels.tpu import topology

HEADS, WIDTH = 4, 128


def mebibytes(encoding: pe.Encoding, length: int, device: jax.Device) -> float:
    """Of the arguments, the results and all that lies between."""
    is_tpu = device.platform == "tpu"

    def both_passes(qkv: list[jax.Array]) -> object:
        params = encoding.init(jax.random.key(0), num_heads=HEADS, head_dim=WIDTH)
        attend = functools.partial(pe.attention, encoding=encoding, is_causal=True)
        out, pull_back = jax.vjp(lambda params, qkv: attend(*qkv, params=params), params, qkv)
        return pull_back(out)

    mesh = jax.sharding.Mesh([device], ("batch",))
    dtype, everywhere = jnp.bfloat16 if is_tpu else jnp.float32, jax.NamedSharding(mesh, jax.P())
    like = jax.ShapeDtypeStruct((1, length, HEADS, WIDTH), dtype, sharding=everywhere)
    with jax.set_mesh(mesh):
        # Otherwise XLA keeps some of the shorter call's arrays in VMEM, where they are not counted.
        compiled = jax.jit(both_passes).lower([like] * 3).compile({"xla_msa_enable": False} if is_tpu else {})
    sizes = compiled.memory_analysis()
    return (sizes.argument_size_in_bytes + sizes.output_size_in_bytes + sizes.temp_size_in_bytes) / 2**20


def main() -> None:
    devices = {"`xla`, CPU, float32": jax.devices("cpu")[0]}
    if topology.has_compiler():
        devices["`tpu`, v5e, bfloat16"] = topology.devices("v5e:2x2")[0]
    print(f"jax {jax.__version__}; {HEADS} heads of width {WIDTH}\n")
    print("| Path | Encoding | 32k (MiB) | 128k (MiB) | Ratio |\n|---|---|--:|--:|--:|")
    for path, device in devices.items():
        for name in ("pope", "t5"):
            short, long = (mebibytes(parse(name), length, device) for length in (2**15, 2**17))
            print(f"| {path} | {name} | {short:,.0f} | {long:,.0f} | {long / short:.2f} |", flush=True)


if __name__ == "__main__":
    main()
