"""Runs the contract on encodings, and compares each implementation with the reference on this machine."""

import dataclasses
import logging
from collections.abc import Sequence
from typing import Any

import jax

from pe_jax import compilation, waiting
from pe_jax.encodings import AXIAL_ENCODINGS, ENCODINGS
from pe_jax.encodings.base import Encoding
from pe_jax.encodings.nope import in_attention
from pe_jax.encodings.parse import parse
from pe_jax.kernels import dispatch
from pe_jax.kernels.checks import contract, parity

log = logging.getLogger(__name__)

_FUSED = [name for name in dispatch.IMPLEMENTATIONS if name != "reference"]

_PLAIN = parity.Case(length=1152, batch=1, heads=4, kv_heads=2, head_dim=64, dtype="bfloat16")
_PACKED = dataclasses.replace(_PLAIN, length=643, packed=True, return_lse=True, window=300, is_causal=False)


@compilation.cached()
def check(names: Sequence[str] | None = None, *, interpret: bool = False) -> list[dict[str, Any]]:
    """Checks each encoding against the contract, and on each implementation of attention.

    Args:
        names: Encodings as text, such as "my_pe.py:Damped". By default, every built-in one.
        interpret: Whether to also run the Pallas kernels on the CPU, slowly.

    Returns:
        A row for each encoding and check, with its `result` and any `reason`.

    Example:
        failed = [row for row in check(["rope"]) if row["result"] == "FAILED"]
    """
    encodings = {name: parse(name) for name in names or ENCODINGS | AXIAL_ENCODINGS}
    chip, rows = jax.devices()[0].device_kind, []
    with waiting.on("checking") as wait:
        for done, (name, encoding) in enumerate(encodings.items(), 1):
            log.info("Checking %s", name)
            results = {"contract": _verdict(contract.violations(encoding))}
            results |= {kernel: _compare(in_attention(encoding), kernel, interpret) for kernel in _FUSED}
            rows += [
                {"encoding": name, "check": key, "chip": chip, **result} for key, result in results.items()
            ]
            wait.advance(done / len(encodings))
    return rows


def _verdict(found: list[contract.Violation]) -> dict[str, Any]:
    if not found:
        return {"result": "ok"}
    only_rounds = all(isinstance(each, contract.Imprecision) for each in found)
    return {"result": "IMPRECISE" if only_rounds else "FAILED", "reason": "; ".join(map(str, found))}


def _compare(encoding: Encoding, implementation: str, interpret: bool) -> dict[str, Any]:
    """Runs a plain case, and a packed and windowed one in the widest dtype that the implementation takes."""
    width = encoding.required_head_dim or _PLAIN.head_dim
    plain = dataclasses.replace(_PLAIN, head_dim=width)
    packed = dataclasses.replace(_PACKED, head_dim=width, is_causal=encoding.causal_only)
    shares, refusals = [], []
    for alternatives in ([plain], [dataclasses.replace(packed, dtype="float32"), packed]):
        for case in alternatives:
            if reason := parity.refusal(encoding, implementation, case, interpret=interpret):
                refusals.append(reason)
                continue
            try:
                errors = parity.errors(encoding, implementation, case, interpret=interpret)
            except Exception as error:  # one kernel's crash should not hide the rest of the table
                return {"result": "FAILED", "reason": f"{type(error).__name__}: {str(error)[:300]}"}
            array, worst = max(errors.items(), key=lambda item: item[1])
            if not worst <= parity.TOLERANCE[case.dtype]:
                return {"result": "FAILED", "reason": f"{array} is off by {worst:.1e} in {case}"}
            shares.append({"dtype": case.dtype, "packed": case.packed, "error": worst})
            break
    if len(shares) == 2:
        return {"result": "ok", "cases": shares}
    return {
        "result": "partly ok" if shares else "skipped",
        "cases": shares,
        "reason": refusals[-1 if shares else 0],
    }
