"""The precision that a trained model is evaluated in."""

import contextlib
import dataclasses
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from pe_jax.errors import UserError
from pe_jax.models import weights
from pe_jax.models.base import Model
from pe_jax.models.config import ModelConfig

M = TypeVar("M", bound=Model)


def full(model: Model) -> contextlib.AbstractContextManager:
    """Has a float32 model multiply its matrices in float32, unless `jax.default_matmul_precision` is set.

    By default a TPU rounds the operands to bfloat16 and a GPU to TF32, so a score would depend on the chip.
    """
    chosen = jax.config.values["jax_default_matmul_precision"]
    is_float32 = model.body.config.dtype == "float32"
    return jax.default_matmul_precision(chosen or ("highest" if is_float32 else None))


def cast(weight: Any, dtype: Any, name: str) -> Any:
    """A NumPy or JAX array in `dtype`. It raises if a finite number would become infinite."""
    with np.errstate(over="ignore"):
        narrowed = weight.astype(dtype)
    if (
        isinstance(weight, jax.core.Tracer)
        or jnp.finfo(dtype).max.item() >= jnp.finfo(weight.dtype).max.item()
    ):
        return narrowed
    xp: Any = jnp if isinstance(weight, jax.Array) else np
    overflows = xp.isinf(narrowed) & xp.isfinite(weight)
    if overflows.any():
        largest = float(xp.abs(xp.where(overflows, weight, 0)).max())
        raise UserError(
            f"{name} reaches {largest:.3g}, and {jnp.dtype(dtype).name} holds at most "
            f"{float(jnp.finfo(dtype).max):.3g}: choose a dtype with a wider range, such as {weight.dtype.name}"
        )
    return narrowed


def held_in(model: M, dtype: str) -> M:
    """The model, or an abstract one, with its weights in `dtype` and computing in that.

    The parameters of a layer's encoding stay float32: they are few, and an angle needs the digits.
    """

    def held(name: str, x: Any) -> Any:
        if weights.is_positional(name) or x.dtype == dtype:
            return x
        return (
            x.update(dtype=jnp.dtype(dtype)) if isinstance(x, jax.ShapeDtypeStruct) else cast(x, dtype, name)
        )

    structure, named = weights.split(model)
    model = structure.merge({name: held(name, x) for name, x in named.items()})
    for _, module in nnx.iter_modules(model):
        if isinstance(config := getattr(module, "config", None), ModelConfig):
            module.config = dataclasses.replace(config, dtype=dtype)  # type: ignore[attr-defined]
        if getattr(module, "dtype", None) is not None:
            module.dtype = jnp.dtype(dtype)  # type: ignore[attr-defined]
    return model


def is_held_in(model: Model, dtype: str) -> bool:
    own = {x.dtype.name for name, x in weights.split(model)[1].items() if not weights.is_positional(name)}
    return own | {model.body.config.dtype} == {dtype}
