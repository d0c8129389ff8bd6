"""Says which implementation to name under `jax.jvp`, where JAX would only say that it met a `custom_vjp`.

Tangents pass through an operation that cannot run. A gradient transposes it away, and so pays nothing for it.
"""

from typing import Any, NoReturn

import jax
from jax.extend import core
from jax.interpreters import ad, batching, mlir

from pe_jax.errors import UserError
from pe_jax.kernels import trees
from pe_jax.kernels.call import Operands


def refused(operands: Operands) -> Operands:
    """The operands, unchanged. Differentiating them in forward mode raises."""
    return trees.with_floats(operands, jax.tree.map(_identity.bind, trees.floats(operands)))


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

# A `jax.custom_jvp` would not do here: under `jax.grad(jax.vmap(...))`, its rule would be batched.
_identity = core.Primitive("attention_input")
_identity.def_abstract_eval(lambda x: x)
_identity.def_impl(lambda x: x)
mlir.register_lowering(_identity, lambda _, x: [x])
ad.defjvp(_identity, lambda tangent, _: _tangent.bind(tangent))
batching.defvectorized(_identity)
