"""Says which implementation to name under `jax.jvp`, where JAX would only say that it met a `custom_vjp`.

Tangents pass through an operation that cannot run. A gradient transposes it away, and so pays nothing for it.
"""

from typing import Any, NoReturn

import jax
from jax.extend import core
from jax.interpreters import ad, batching, mlir
from jaxtyping import Array

from pe_jax.errors import UserError
from pe_jax.kernels import trees
from pe_jax.kernels.call import Operands


def refused(operands: Operands) -> Operands:
    """The operands, unchanged. Differentiating them in forward mode raises."""
    return trees.with_floats(operands, jax.tree.map(_identity, trees.floats(operands)))


@jax.custom_jvp
def _identity(x: Array) -> Array:
    return x


@_identity.defjvp
def _(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    return _identity(*primals), _tangent.bind(*tangents)


def _refuse(*_: Any) -> NoReturn:
    raise UserError(
        "fused attention has no forward-mode derivative, as jax.jvp, jax.jacfwd and jax.hessian need: "
        "pass implementation='reference', which takes quadratic memory"
    )


_tangent = core.Primitive("attention_tangent")
_tangent.def_abstract_eval(lambda x: x)
_tangent.def_impl(_refuse)
mlir.register_lowering(_tangent, _refuse)
ad.deflinear2(_tangent, lambda cotangent, _: [cotangent])
batching.primitive_batchers[_tangent] = _refuse
