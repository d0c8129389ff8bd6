"""The `tpu` implementation: its two kernels joined into one differentiable function."""

import functools
from typing import Any

import jax
import jax.numpy as jnp

from pe_jax.kernels import chips, residuals
from pe_jax.kernels.call import NOT_DENSE, Operands, Options, Result, in_32_bits, unserved
from pe_jax.kernels.tpu.backward import backward
from pe_jax.kernels.tpu.forward import Outputs, forward
from pe_jax.kernels.tpu.plan import LIMITS, Inputs, Plan, Schedule, lay_out
from pe_jax.kernels.tpu.transposed import Unsupported

NOT_TAKEN = dict.fromkeys(("mask", "bias"), NOT_DENSE)

_Residuals = tuple[Inputs, Schedule, Outputs]


def refusal(options: Options, operands: Operands) -> str | None:
    """Why the kernels cannot serve the call here, or None."""
    chip = chips.current()
    if not options.interpret and chip.platform != "tpu":
        return f"it needs a TPU or interpret=True, and the device is {chip.kind}"
    if not options.interpret and chip.name not in LIMITS:
        return f"it has block sizes for TPU v4, v5e, v5p, v6e and 7x, and the device is {chip.kind}"
    return obstacle(chip.name, options, operands)


def obstacle(chip: str, options: Options, operands: Operands) -> str | None:
    """What in the call the kernels cannot serve on the chip of this name, or None."""
    if operands.q.dtype == jnp.float16:
        return "a TPU has no float16 arithmetic; use bfloat16"
    if reason := unserved(NOT_TAKEN, options, operands):
        return reason
    arrays, structure = jax.tree.flatten(operands)
    return _misfit(chip, options, structure, tuple(jax.ShapeDtypeStruct(x.shape, x.dtype) for x in arrays))


@functools.lru_cache(maxsize=256)
@in_32_bits
def _misfit(chip: str, options: Options, structure: Any, shapes: tuple) -> str | None:
    """Lays the call out without computing anything. That is too slow to repeat in each eager call."""
    try:
        jax.eval_shape(
            lambda operands: lay_out(options, operands, chip)[1:], jax.tree.unflatten(structure, shapes)
        )
    except Unsupported as error:
        return f"{error}; docs/reference/tpu.md lists what the kernels take"
    return None


@in_32_bits
def attend(options: Options, operands: Operands) -> Result:
    """Flash attention, with the encoding's hooks inside the kernels."""
    length = operands.q.shape[1]
    out, lse = _flash(*lay_out(options, operands))
    return out.value.transpose(0, 3, 1, 2)[:, :length], lse.value[:, :, 0].swapaxes(1, 2)[:, :length]


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _flash(plan: Plan, inputs: Inputs, schedule: Schedule) -> Outputs:
    return forward(plan, inputs, schedule)


@in_32_bits
def _flash_forward(plan: Plan, inputs: Inputs, schedule: Schedule) -> tuple[Outputs, _Residuals]:
    outputs = Outputs(*residuals.named(*forward(plan, inputs, schedule)))
    return outputs, (inputs, schedule, outputs)


@in_32_bits
def _flash_backward(plan: Plan, saved: _Residuals, d_outputs: Outputs) -> tuple[Inputs, None]:
    return backward(plan, *saved, d_outputs), None


_flash.defvjp(_flash_forward, _flash_backward)
