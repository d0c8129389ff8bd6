"""Turns an encoding's hooks into tables, which XLA computes once, and functions that the kernels call."""

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, PyTree

from pe_jax.encodings.base import Tokens
from pe_jax.kernels import hooks, staging
from pe_jax.kernels.call import Operands, Options
from pe_jax.kernels.tpu import transposed
from pe_jax.kernels.tpu.tables import Along, Table

Like = jax.ShapeDtypeStruct


@dataclasses.dataclass(frozen=True, eq=False)
class Hook:
    """The part of a hook that runs in a kernel. Its arguments and results are transposed tiles."""

    inside: Callable[[list[Array], Array], Array]
    tables: list[Like]
    learned: list[int]  # the numbers of the tables that have gradients
    operand: Like
    result: Like

    def apply(self, tables: list[Array], x: Array) -> Array:
        return transposed.evaluate(self.inside, (self.tables, self.operand), (tables, x))

    def pullback(self, tables: list[Array], x: Array, cotangent: Array) -> tuple[list[Array], Array]:
        """The gradients of the learned tables, and of `x`."""

        def gradients(tables: list[Array], x: Array, cotangent: Array) -> tuple[list[Array], Array]:
            def of_learned(learned: dict[int, Array], x: Array) -> Array:
                return self.inside([learned.get(n, table) for n, table in enumerate(tables)], x)

            of_tables, of_x = jax.vjp(of_learned, {n: tables[n] for n in self.learned}, x)[1](cotangent)
            return list(of_tables.values()), of_x

        return transposed.evaluate(
            gradients, (self.tables, self.operand, self.result), (tables, x, cotangent)
        )

    @functools.cached_property
    def operations(self) -> int:
        """How many values of the operand's size or more the hook and its gradient make.

        Raises `transposed.Unsupported` if a kernel cannot hold one of the two.
        """
        like = jax.tree.map(
            lambda x: Like(transposed.shape_of(x.shape), x.dtype), (self.tables, self.operand, self.result)
        )
        jax.eval_shape(self.apply, *like[:2])
        eqns = jax.make_jaxpr(self.pullback)(*like).eqns
        made = (eqn.outvars[0].aval for eqn in eqns if eqn.primitive.name != "broadcast_in_dim")
        return sum(aval.size >= self.operand.size for aval in made)


class _Group(NamedTuple):
    """Early inputs of a hook that change together."""

    values: PyTree  # leaves of [batch, heads, tokens, ...]
    along: Along
    learned: bool


def vector_hook(options: Options, operands: Operands, name: str, block: int) -> tuple[Hook, list[Table]]:
    """The `query` or the `key` hook, for `block` tokens at a time."""
    x, sequence = (operands.q, operands.rows) if name == "query" else (operands.k, operands.cols)
    positions = _Group(sequence.positions[:, None], "rows" if name == "query" else "cols", False)

    def hook(early: dict[str, PyTree], x: Array) -> Array:
        params, head = early["head"]
        return getattr(options.encoding, name)(params, x, early["positions"], options.context(head))

    numbers = hooks.head_numbers(name, options, operands)
    return _fuse(hook, operands, numbers, {"positions": positions}, (block, x.shape[3]), (block, block))


def score_hook(options: Options, operands: Operands, blocks: tuple[int, int]) -> tuple[Hook, list[Table]]:
    """The `score` hook, after `lag_bias` where the positions leave no shortcut for that."""
    heads, rows, cols = operands.q.shape[2], operands.rows, operands.cols

    def by_head(side: PyTree) -> PyTree:
        return jax.tree.map(lambda x: hooks.repeat_heads(x, heads).swapaxes(1, 2), side)

    groups = {
        "row positions": _Group(rows.positions[:, None], "rows", False),
        "col positions": _Group(cols.positions[:, None], "cols", False),
        "row sides": _Group(by_head(rows.side), "rows", True),
        "col sides": _Group(by_head(cols.side), "cols", True),
    }

    def hook(early: dict[str, PyTree], logits: Array) -> Array:
        params, head = early["head"]
        tile = hooks.as_tile(*(Tokens(early[f"{n} positions"], early[f"{n} sides"]) for n in ("row", "col")))
        if options.consecutive:
            return options.encoding.score(params, logits, *tile, options.context(head))
        return hooks.score(options, params, logits, *tile, head)

    return _fuse(hook, operands, hooks.head_numbers("score", options, operands), groups, blocks, blocks)


def _fuse(
    hook: Callable[[dict[str, PyTree], Array], Array],
    operands: Operands,
    numbers: Array,  # of the heads, in the model
    groups: dict[str, _Group],
    shape: tuple[int, int],
    blocks: tuple[int, int],
) -> tuple[Hook, list[Table]]:
    block = {"rows": blocks[0], "cols": blocks[1]}
    split = {name: _in_blocks(group.values, block[str(group.along)]) for name, group in groups.items()}
    early = {"head": (operands.params, Like((), jnp.int32))}
    early |= jax.tree.map(lambda x: Like(x.shape[3:], x.dtype), split)
    operand = Like(shape, jnp.float32)
    staged = staging.stage(hook, early, operand)

    # Each result is [batch, heads, blocks, *the shape that the hook expects].
    of_heads = jax.vmap(lambda head: staged.outside["head"]((operands.params, head)))(numbers)
    results = {"head": [x[None, :, None] for x in of_heads]}
    for name, values in split.items():
        outside = jax.vmap(jax.vmap(jax.vmap(staged.outside[name])))
        results[name] = outside(values) if jax.tree.leaves(values) else []

    groups = {"head": _Group(None, None, bool(jax.tree.leaves(operands.params))), **groups}
    tables = [
        _as_table(x, groups[name], block.get(str(groups[name].along)))
        for name in sorted(results)
        for x in results[name]
    ]
    expected, structure = jax.tree.flatten(jax.tree.map(lambda x: Like(x.shape[3:], x.dtype), results))

    def inside(tables: list[Array], x: Array) -> Array:
        restored = [table.astype(like.dtype) for table, like in zip(tables, expected, strict=True)]
        return staged.inside(jax.tree.unflatten(structure, restored), x).astype(jnp.float32)

    stored = [Like(like.shape, table.value.dtype) for like, table in zip(expected, tables, strict=True)]
    result = jax.eval_shape(inside, stored, operand)
    learned = [n for n, table in enumerate(tables) if table.learned]
    return Hook(inside, stored, learned, operand, Like(result.shape, result.dtype)), tables


def _in_blocks(values: PyTree, block: int) -> PyTree:
    return jax.tree.map(lambda x: x.reshape(*x.shape[:2], -1, block, *x.shape[3:]), values)


def _as_table(x: Array, group: _Group, block: int | None) -> Table:
    """Transposes each block's result, and joins the blocks along the tokens."""
    x = x.reshape(*x.shape[:3], *transposed.shape_of(x.shape[3:])[::-1])
    if block is None or x.shape[3] == block:
        x = x.swapaxes(3, 4)
    elif x.shape[4] != block:
        raise transposed.Unsupported("combines the values of different tokens")
    x = x.swapaxes(2, 3).reshape(*x.shape[:2], x.shape[3], -1)
    x = x.astype(jnp.int32) if x.dtype == jnp.bool_ else x
    return Table(x, group.along, group.learned and jnp.issubdtype(x.dtype, jnp.floating))
