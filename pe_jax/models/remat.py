"""What a layer saves for the backward pass, which recomputes the rest: the choices of `model.remat`."""

from collections.abc import Callable
from typing import Any

import jax
from jax import checkpoint_policies as policies

from pe_jax.kernels import chips, residuals

STREAM = "residual_stream"  # the checkpoint name of the stream after each branch

_attention = policies.save_only_these_names(residuals.OUTPUT, residuals.LOG_SUM_EXP)
_named = policies.save_only_these_names(residuals.OUTPUT, residuals.LOG_SUM_EXP, residuals.INPUTS, STREAM)


def _products(primitive: Any, *operands: Any, **params: Any) -> bool:
    """Products and attention are dear to compute again. So are a norm's sums, for the little memory they take."""
    return primitive.name in ("dot_general", "reduce_sum") or _named(primitive, *operands, **params)


# From the most memory to the least. Each also saves the layer's input.
POLICIES: dict[str, Callable[..., bool] | None] = {
    "save_all": None,
    "save_products": _products,
    "save_attention": _attention,
    "save_input": policies.nothing_saveable,
}


def resolve(remat: bool | str) -> str:
    """The policy that `model.remat` stands for on the current chip."""
    if isinstance(remat, str):
        return remat
    if remat:
        return "save_attention"
    return "save_all" if chips.current().platform == "cpu" else "save_products"


def checkpoint(layer: Callable[..., Any], remat: bool | str) -> Callable[..., Any]:
    """The layer, under the policy that `model.remat` names."""
    policy = POLICIES[resolve(remat)]
    return layer if policy is None else jax.checkpoint(layer, policy=policy)
