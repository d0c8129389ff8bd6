"""Attention inside the caller's own `jax.shard_map`: which heads a shard holds, and what JAX knows to vary."""

import dataclasses
import functools
import numbers
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jax.custom_batching import custom_vmap
from jax.extend import core
from jax.interpreters import mlir
from jaxtyping import Array, PyTree

from pe_jax.encodings.base import Context
from pe_jax.encodings.checks import Checks, integers, require_shape
from pe_jax.encodings.compose import users_own
from pe_jax.errors import require
from pe_jax.kernels import compat, hooks, reference, residuals, trees
from pe_jax.kernels.call import Operands, Options, Result

ADVICE = (
    "pass num_heads, the whole model's count. If the heads are split, also pass "
    "head_offset=jax.lax.axis_index(AXIS) * q.shape[2], with params for all the heads"
)


def first_head(q: Array, head_offset: Any, num_heads: Any, checks: Checks) -> Array:
    """The model's number for head 0 of q, once `head_offset` and `num_heads` are checked."""
    heads, is_constant = q.shape[2], isinstance(head_offset, numbers.Integral)
    if num_heads is None:
        require(
            is_constant and head_offset == 0, "pass num_heads, the whole model's count, beside head_offset"
        )
        return jnp.int32(0)
    require(
        isinstance(num_heads, numbers.Integral) and int(num_heads) >= heads,
        f"num_heads counts the whole model's query heads, of which q has {heads}; got {num_heads!r}",
    )
    require(
        num_heads == heads or not (is_constant and _may_vary(q)),
        f"this shard has {heads} of {num_heads} heads, and every shard would start at head {head_offset}: "
        "pass head_offset=jax.lax.axis_index(AXIS) * q.shape[2]",
    )
    offset = integers("head_offset", head_offset)
    require_shape(offset, (), f"head_offset must be one number, not an array of {offset.shape}")
    message = f"q has {heads} of {num_heads} heads, so head_offset must be from 0 to {num_heads - heads}"
    checks.require((offset >= 0) & (offset <= num_heads - heads), message)
    return jnp.asarray(offset, jnp.int32)


def check_needs_no_head(options: Options, operands: Operands) -> None:
    """For a call without `num_heads`. Raises if q may hold only some heads, and the encoding must know which."""
    if not _may_vary(operands.q):
        return
    # A built-in hook reads its head only to look up its parameters, and those have been found to fit q.
    telling = {"head", "num_heads"} if users_own(options.encoding) else {"num_heads"}
    require(
        not telling & _fields_read(_run_hooks, options, operands),
        f"{options.encoding} depends on each head's number, and in jax.shard_map q may hold only some: {ADVICE}",
    )


def check_shared_keys(options: Options, operands: Operands) -> None:
    """Shards with different query heads may hold the same keys only if those are one head, which all treat alike."""
    if not trees.varying_axes(operands.first_head) - trees.varying_axes(operands.k):
        return
    encoding, key_hook = options.encoding, functools.partial(hooks.map_vectors, "key")
    is_turned_by_head = encoding.has("transform") and jax.tree.leaves(operands.params)
    require(
        operands.k.shape[2] == 1
        and not is_turned_by_head
        and "head" not in _fields_read(key_hook, options, operands),
        f"the heads of q are split and those of k are not, so {encoding} cannot tell which KV head is whose: "
        "give each shard the KV heads of its own queries, or call attention outside jax.shard_map",
    )


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def unchecked(kernel: Callable[[Operands], Result], axes: frozenset[str], operands: Operands) -> Result:
    """Runs a kernel that cannot tell JAX which of its values vary, on operands that vary over `axes`.

    Each pass is traced without JAX's check of that, and all that leaves it is marked as varying.
    """
    return _sealed(kernel, axes, operands)


def _forward(kernel: Callable[[Operands], Result], axes: frozenset[str], operands: Operands) -> tuple:
    structures = []  # each trace makes its own, and they do not compare equal

    def run(operands: Operands) -> tuple[Result, list[Array]]:
        result, pull_back = jax.vjp(lambda x: kernel(trees.with_floats(operands, x)), trees.floats(operands))
        saved, structure = jax.tree.flatten(pull_back)
        structures.append(structure)
        return result, saved

    # A checkpoint's policy cannot see into the seal, so it must save all of these or run the kernel again.
    result, saved = jax.tree.map(lambda x: checkpoint_name(x, residuals.OUTPUT), _sealed(run, axes, operands))
    return result, jax.tree.unflatten(structures[0], saved)


def _backward(_: Any, axes: frozenset[str], pull_back: Any, cotangents: Result) -> tuple[Operands]:
    return _sealed(lambda inputs: inputs[0](inputs[1]), axes, (pull_back, cotangents))


unchecked.defvjp(_forward, _backward)


def _sealed(function: Callable[[PyTree], PyTree], axes: frozenset[str], inputs: PyTree) -> Any:
    """`function(inputs)` as one operation, from which no transformation can lift a value that is not marked."""

    @custom_vmap
    def sealed(inputs: PyTree) -> PyTree:
        shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), inputs)
        with compat.without_checking_vma():
            jaxpr, out_shapes = jax.make_jaxpr(function, return_shape=True)(shapes)
        leaves = _unchecked_call.bind(*jax.tree.leaves(inputs), jaxpr=jaxpr)
        outputs = jax.tree.unflatten(jax.tree.structure(out_shapes), leaves)
        return trees.varying(outputs, axes)

    @sealed.def_vmap
    def _(size: int, is_batched: list, inputs: PyTree) -> tuple[PyTree, PyTree]:
        in_axes = jax.tree.map(lambda is_batched: 0 if is_batched else None, is_batched)
        outputs = _sealed(jax.vmap(function, in_axes, axis_size=size), axes, inputs)
        return outputs, jax.tree.map(lambda _: True, outputs)

    return sealed(inputs)


def _lower(context: Any, *inputs: Any, jaxpr: core.ClosedJaxpr) -> Any:
    with compat.without_checking_vma():
        return mlir.lower_fun(core.jaxpr_as_fun(jaxpr))(context.replace(avals_in=jaxpr.in_avals), *inputs)


# Calls a program that was traced with no marks, on inputs that have them.
_unchecked_call = core.Primitive("unchecked_call")
_unchecked_call.multiple_results = True
_unchecked_call.def_effectful_abstract_eval(lambda *_, jaxpr: (jaxpr.out_avals, jaxpr.effects))
mlir.register_lowering(_unchecked_call, _lower)


def _may_vary(q: Array) -> bool:
    """With `check_vma=False`, JAX marks nothing as varying, not even a shard's own number."""
    mesh = jax.sharding.get_abstract_mesh()
    axes = [axis for axis in mesh.manual_axes if mesh.shape[axis] > 1]
    return any(axis in trees.varying_axes(q) or not trees.varying_axes(lax.axis_index(axis)) for axis in axes)


def _run_hooks(options: Options, operands: Operands) -> Any:
    """Traces every hook that is given a `Context`."""
    values = jnp.zeros((*operands.q.shape[:3], operands.v.shape[3]))
    return reference.logits(options, operands), hooks.map_outputs(options, operands, values)


def _fields_read(
    function: Callable[[Options, Operands], Any], options: Options, operands: Operands
) -> set[str]:
    """The fields of their `Context` that the hooks read while `function` is traced."""
    fields: set[str] = set()

    class WatchedContext(Context):
        def __getattribute__(self, name: str) -> Any:
            fields.add(name)
            return super().__getattribute__(name)

        def __iter__(self) -> Iterator[Any]:
            fields.update(Context._fields)
            return super().__iter__()

        def __getitem__(self, index: Any) -> Any:
            return tuple(iter(self))[index]

    class WatchedOptions(Options):
        def context(self, head: Array) -> Context:
            return WatchedContext(*super().context(head))

    watched = WatchedOptions(
        **{field.name: getattr(options, field.name) for field in dataclasses.fields(options)}
    )
    jax.eval_shape(functools.partial(function, watched), operands)
    return fields
