"""Small functions on trees of arrays, for the code that writes its own gradients."""

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import PyTree


def floats(tree: PyTree, like: PyTree = None) -> PyTree:
    """The tree, with None for each leaf that has no gradient. With `like`, its leaves decide."""

    def keep(x: jax.Array, leaf: PyTree) -> PyTree:
        return leaf if jnp.issubdtype(x.dtype, jnp.floating) else None

    return jax.tree.map(keep, tree if like is None else like, tree)


def with_floats(tree: PyTree, floats: PyTree) -> PyTree:
    """The tree, with the leaves that `floats` has in place of its own."""
    return jax.tree.map(lambda x, new: x if new is None else new, tree, floats)


def is_symbolic(tree: PyTree) -> bool:
    """Whether any size is not a number, as under `jax.export`."""
    return any(jax.export.is_symbolic_dim(size) for x in jax.tree.leaves(tree) for size in x.shape)


def varying_axes(tree: PyTree) -> frozenset[str]:
    """The axes of an enclosing `jax.shard_map` over which JAX has marked any leaf as varying."""
    return frozenset().union(*(jax.typeof(x).manual_axis_type.varying for x in jax.tree.leaves(tree)))


def varying(tree: PyTree, axes: frozenset[str]) -> PyTree:
    """The tree, with every leaf marked as varying over these axes."""

    def mark(x: jax.Array) -> jax.Array:
        unmarked = tuple(sorted(axes - varying_axes(x)))
        return lax.pcast(x, unmarked, to="varying") if unmarked else x

    return jax.tree.map(mark, tree)
