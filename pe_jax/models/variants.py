"""The choices in a block: where its norms go, and which MLP it has."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
from flax import nnx
from jaxtyping import Array


class PreNorm:
    """Where a block's norms go. The stream after a branch is `add(x, branch_output(branch(branch_input(x))))`."""

    norms_first_mixer = True  # whether that holds for the mixer of the first layer too

    @staticmethod
    def branch_input(norm: Any, x: Array, start: Array) -> Array:
        """`start` is the stream as it was before the block's mixer."""
        return norm(x)

    @staticmethod
    def branch_output(norm: Any, branch: Array) -> Array:
        return branch

    @staticmethod
    def add(norm: Any, x: Array, branch: Array) -> Array:
        return x + branch


class PreNormButFirst(PreNorm):
    """ModernBERT's, whose first mixer reads the embeddings as they are, since they have a norm of their own."""

    norms_first_mixer = False


class OntoNorm(PreNorm):
    """The three-stream paper's code adds the branch to its own input, in place of the stream."""

    add = staticmethod(lambda norm, x, branch: norm(x) + branch)


class PostNorm(PreNorm):
    branch_input = staticmethod(lambda norm, x, start: x)
    add = staticmethod(lambda norm, x, branch: norm(x + branch))


class OutputNorm(PreNorm):
    branch_input = staticmethod(lambda norm, x, start: x)
    branch_output = staticmethod(lambda norm, branch: norm(branch))


class SandwichNorm(PreNorm):
    branch_input = staticmethod(lambda norm, x, start: norm.before(x))
    branch_output = staticmethod(lambda norm, branch: norm.after(branch))


class Parallel(PreNorm):
    branch_input = staticmethod(lambda norm, x, start: norm(start))


# `model.block`.
LAYOUTS = {
    "pre_norm": PreNorm,
    "pre_norm_but_first": PreNormButFirst,
    "onto_norm": OntoNorm,
    "post_norm": PostNorm,
    "output_norm": OutputNorm,
    "sandwich": SandwichNorm,
    "parallel": Parallel,
}


class Sandwich(nnx.Module):
    """The norms on both sides of a branch."""

    def __init__(self, before: nnx.Module, after: nnx.Module) -> None:
        self.before, self.after = before, after


class NoNorm(nnx.Module):
    def __init__(self, width: int) -> None:
        self.num_features = width

    def __call__(self, x: Array) -> Array:
        return x


class OffsetRMSNorm(nnx.Module):
    """Gemma's, whose gain is 1 + scale."""

    def __init__(self, width: int, *, epsilon: float, dtype: Any) -> None:
        self.num_features, self.epsilon, self.dtype = width, epsilon, dtype
        self.scale = nnx.Param(jax.numpy.zeros(width, "float32"))

    def __call__(self, x: Array) -> Array:
        x, gain = x.astype("float32"), 1 + self.scale[...].astype("float32")
        normed = x * jax.lax.rsqrt((x * x).mean(axis=-1, keepdims=True) + self.epsilon)
        return (normed * jax.lax.broadcast_to_rank(gain, x.ndim)).astype(self.dtype)


class Activation(NamedTuple):
    function: Callable[[Array], Array]
    is_gate: bool = False  # whether it acts on a projection of its own, and multiplies the hidden layer


# `model.mlp`.
MLPS = {
    "gelu": Activation(jax.nn.gelu),
    "exact_gelu": Activation(functools.partial(jax.nn.gelu, approximate=False)),
    "squared_relu": Activation(lambda x: jax.nn.relu(x) ** 2),
    "swiglu": Activation(jax.nn.silu, is_gate=True),
    "geglu": Activation(jax.nn.gelu, is_gate=True),
    "exact_geglu": Activation(functools.partial(jax.nn.gelu, approximate=False), is_gate=True),
}
