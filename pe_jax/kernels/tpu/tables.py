"""The one layout of every array that the kernels read or write."""

import dataclasses
from collections.abc import Callable
from typing import Any, Literal

import jax
from jaxtyping import PyTree

SUBLANES, LANES = 8, 128  # the shape of a vector register

Along = Literal["rows", "cols"] | None


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Table:
    """An array of [batch or 1, heads, features, tokens], where consecutive query heads may share a head.

    Tokens lie along the lanes, so narrow heads and per-token scalars waste neither memory nor registers.
    Inside a kernel, `value` is a reference to one head's [features, tokens].
    """

    value: Any
    along: Along = dataclasses.field(metadata={"static": True})  # None: it belongs to no token
    learned: bool = dataclasses.field(default=False, metadata={"static": True})  # whether it has a gradient

    def holding(self, value: Any) -> "Table":
        return dataclasses.replace(self, value=value)


def each(function: Callable[..., Any], tables: PyTree, *others: PyTree) -> PyTree:
    """`jax.tree.map` over whole tables."""
    return jax.tree.map(function, tables, *others, is_leaf=_is_table)


def listed(tables: PyTree) -> list[Table]:
    """`jax.tree.leaves` over whole tables."""
    return jax.tree.leaves(tables, is_leaf=_is_table)


def _is_table(node: object) -> bool:
    return isinstance(node, Table)
