"""The weights as a step computes with them, beside the float32 ones that the optimiser keeps."""

import jax.numpy as jnp
from jaxtyping import Array

from pe_jax.kernels import chips
from pe_jax.kernels.sharded import FSDP, TENSOR
from pe_jax.models import sharding
from pe_jax.models.weights import Weights

_GATHERED_SHARE = 1 / 8  # the most of a chip's memory that gathered weights may take
_UNKNOWN_MEMORY = 16 * 2**30


def working_copy(weights: Weights, dtype: str) -> Weights:
    """The weights, with each sharded matrix cast to `dtype` before it travels.

    Where they fit, the matrices are also gathered, so that both passes and every part of a batch share one copy.
    Otherwise each layer gathers its own whenever it runs.
    """
    matrices = {
        name: sharding.constrain(weight.astype(dtype), sharding.rule_of(name))
        for name, weight in weights.items()
        if sharding.rule_of(name) != "everywhere"
    }
    if sharding.ways(FSDP) > 1 and _fit_gathered(matrices):
        matrices = {name: _gathered(matrix, sharding.rule_of(name)) for name, matrix in matrices.items()}
    return weights | matrices


def master_gradients(gradients: Weights) -> Weights:
    """The working copy's gradients, summed over the devices in their own dtype, and then widened to float32."""
    return {
        name: sharding.constrain(gradient, sharding.rule_of(name)).astype(jnp.float32)
        for name, gradient in gradients.items()
    }


def _fit_gathered(matrices: Weights) -> bool:
    chip = chips.specification(chips.current().kind)
    size = sum(matrix.size * matrix.dtype.itemsize for matrix in matrices.values()) / sharding.ways(TENSOR)
    return size <= _GATHERED_SHARE * (chip.memory if chip else _UNKNOWN_MEMORY)


def _gathered(matrix: Array, rule: str) -> Array:
    """A GPU gathers a stack layer by layer, so that the first layers can run while the later ones travel."""
    if matrix.ndim == 3 and chips.current().platform == "gpu":
        return jnp.stack([_gathered(sharding.constrain(layer, rule), rule) for layer in matrix])
    return sharding.constrain(matrix, rule, gathered=FSDP)
