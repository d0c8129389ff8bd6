"""Low-rank adapters for a model's linear layers (LoRA; Hu et al., arXiv 2106.09685).

A layer whose kernel is W computes x W + (alpha / rank) x A B. Its weights `NAME.kernel`, `NAME.lora_a.kernel` and
`NAME.lora_b.kernel` hold W, A and B.
"""

import dataclasses
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, PRNGKeyArray

from pe_jax.models import layers, weights
from pe_jax.models.base import Model
from pe_jax.models.weights import Weights

_A, _B = ".lora_a.kernel", ".lora_b.kernel"


class AdaptedLinear(layers.Linear):
    """A linear layer with an adapter beside it. The two are never summed, so W needs no gradient."""

    def __init__(self, linear: layers.Linear, rank: int, scale: float) -> None:
        self.in_features, self.out_features = linear.in_features, linear.out_features
        self.kernel, self.bias, self.dtype = linear.kernel, linear.bias, linear.dtype
        self.lora_a = _abstract_linear(linear.in_features, rank, linear.dtype)
        self.lora_b = _abstract_linear(rank, linear.out_features, linear.dtype)
        self.scale = scale

    def __call__(self, inputs: Array, out_sharding: None = None) -> Array:
        return super().__call__(inputs) + self.lora_b(self.scale * self.lora_a(inputs))


@dataclasses.dataclass(frozen=True)
class Adapters:
    """The adapters of one model. With no `modules`, every method leaves the model as it is.

    Attributes:
        modules: The names of the adapted layers, such as `body.stacks.0.mlp.up`.
    """

    modules: tuple[str, ...] = ()
    rank: int = 1
    alpha: float = 1.0

    @classmethod
    def among(cls, names: Iterable[str], rank: int, alpha: float) -> "Adapters":
        """The adapters whose weights are among these names."""
        return cls(tuple(name.removesuffix(_A) for name in names if name.endswith(_A)), rank, alpha)

    def structure(self, model: Model) -> weights.Structure:
        """The structure of the model with its adapters."""
        model = nnx.clone(model)
        by_name = _modules(model)
        for name in self.modules:
            owner, _, attribute = name.rpartition(".")
            adapted = AdaptedLinear(by_name[name], self.rank, self.alpha / self.rank)
            setattr(by_name[owner], attribute, adapted)
        return weights.split(model)[0]

    def initial(self, shapes: Weights, key: PRNGKeyArray) -> Weights:
        """New adapters for weights of these shapes. As in PEFT, A is uniform, and B is zero and so adds nothing."""
        factors = {}
        for number, name in enumerate(self.modules):
            *stack, inputs, outputs = shapes[f"{name}.kernel"].shape
            bound, layer_key = inputs**-0.5, jax.random.fold_in(key, number)
            shape = *stack, inputs, self.rank
            factors[name + _A] = jax.random.uniform(layer_key, shape, jnp.float32, -bound, bound)
            factors[name + _B] = jnp.zeros((*stack, self.rank, outputs), jnp.float32)
        return factors

    def merged(self, named: Weights) -> Weights:
        """The float32 weights of the plain model that computes the same as the adapted one."""
        named = {name: weight.astype(jnp.float32) for name, weight in named.items()}
        for name in self.modules:
            update = jnp.matmul(named.pop(name + _A), named.pop(name + _B), precision="highest")
            named[f"{name}.kernel"] += self.alpha / self.rank * update
        return named


def kernel_of(linear: layers.Linear) -> Array:
    """The float32 matrix by which a layer multiplies, with any adapter."""
    kernel = linear.kernel[...].astype(jnp.float32)
    if not isinstance(linear, AdaptedLinear):
        return kernel
    return kernel + linear.scale * kernel_of(linear.lora_a) @ kernel_of(linear.lora_b)


def adaptable(model: Model) -> list[str]:
    """The names of the linear layers in a model's blocks."""
    modules = _modules(model).items()
    return [name for name, module in modules if type(module) is layers.Linear and ".stacks." in name]


def _modules(model: Model) -> dict[str, Any]:
    return {".".join(map(str, path)): module for path, module in nnx.iter_modules(model)}


def _abstract_linear(inputs: int, outputs: int, dtype: Any) -> layers.Linear:
    return jax.eval_shape(
        lambda: layers.Linear(inputs, outputs, use_bias=False, dtype=dtype, rngs=nnx.Rngs(0))
    )
