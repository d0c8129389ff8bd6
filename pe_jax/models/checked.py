"""Has a trained model check each attention kernel before it trusts it."""

import dataclasses
from typing import TypeVar

from flax import nnx

from pe_jax.kernels import dispatch
from pe_jax.models.base import Model
from pe_jax.models.config import ModelConfig

M = TypeVar("M", bound=Model)


def with_checked_kernels(model: M) -> M:
    """The model, sharing its weights. Where its kernel was left to be chosen, only one that passes is chosen."""
    if not dispatch.has_kernels():
        return model
    model = nnx.clone(model)
    for _, module in nnx.iter_modules(model):
        config = getattr(module, "config", None)
        if isinstance(config, ModelConfig) and config.attention is None:
            module.config = dataclasses.replace(config, attention=dispatch.CHECKED)  # type: ignore[attr-defined]
    return model
