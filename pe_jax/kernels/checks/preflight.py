"""Checks each attention kernel that a run is about to use against the reference, on the run's own chip."""

import functools
import logging

import jax

from pe_jax import hosts
from pe_jax.encodings.base import Encoding
from pe_jax.kernels import cached, dispatch
from pe_jax.kernels.checks import parity
from pe_jax.kernels.dispatch import Choice

log = logging.getLogger(__name__)

_PLAIN_XLA = ("reference", "xla")
_LONGEST = 2304  # several blocks of any kernel, and still cheap for the reference


def describe(choices: list[Choice]) -> list[str]:
    """Which implementation serves each encoding, and if that is a slow one, why."""
    return list(dict.fromkeys(map(str, choices)))


def fallbacks(choices: list[Choice]) -> list[str]:
    """What to use if a kernel fails its check, fastest first."""
    has_cudnn = any(choice.implementation == "cudnn" for choice in choices)
    return ["gpu", "xla"] if has_cudnn and all(map(_suits_gpu, choices)) else ["xla"]


def passes(choices: list[Choice]) -> bool:
    """Whether every kernel matches on every host."""
    return bool(hosts.gather(passes_here(choices)).all())


def passes_here(choices: list[Choice]) -> bool:
    """Whether every kernel matches on this host. A mismatch is logged as an error."""
    cases = {(c.implementation, *_small_call(c)) for c in choices if c.implementation not in _PLAIN_XLA}
    cases |= {  # cuDNN hands over a batch that has too many documents in a row
        ("gpu", *_small_call(c))
        for c in choices
        if c.implementation == "cudnn" and c.operands.rows.segments is not None and _suits_gpu(c)
    }
    verdicts = [_matches(*case) for case in sorted(cases, key=str)]
    return all(verdicts)


@functools.cache
def _matches(implementation: str, encoding: Encoding, case: parity.Case) -> bool:
    try:
        with jax.set_mesh(None):
            problem: object = parity.mismatches(encoding, implementation, case)
    except Exception as error:  # a kernel that cannot be compiled or launched fails the check too
        problem = error
    if problem:
        log.error(
            "THE %r ATTENTION KERNEL FAILED ITS CHECK for %s on %s: %s.",
            *(implementation, encoding, jax.devices()[0].device_kind, problem),
        )
    return not problem


def _suits_gpu(choice: Choice) -> bool:
    return dispatch.load("gpu").refusal(choice.options, choice.operands) is None


def _small_call(choice: Choice) -> tuple[Encoding, parity.Case]:
    options = choice.options
    q, k, v, _, rows, *_ = choice.operands
    encoding, head_dim = options.encoding, q.shape[3]
    if isinstance(encoding, cached.Scores) and encoding.has("score") and encoding.whole.has("prepare"):
        head_dim = encoding.head_dim
        encoding = encoding.whole  # since only that can make the side values
    length = min(q.shape[1], _LONGEST)
    more_keys = max(min(k.shape[1] - q.shape[1], _LONGEST), 1 - length)  # as in a cache
    return encoding, parity.Case(
        length=length,
        kv_length=length + more_keys if more_keys else None,
        batch=1,
        heads=2 * q.shape[2] // k.shape[2],
        kv_heads=2,
        head_dim=head_dim,
        value_dim=v.shape[3],
        dtype=q.dtype.name,
        is_causal=options.is_causal,
        window=options.window,
        packed=rows.segments is not None,
        scattered=not options.consecutive,
        offsets=options.shift is None,
        return_lse=options.return_lse,
        key_start=rows.reach.greatest is not None,
        key_stop=rows.reach.least is not None,
        soft_cap=options.soft_cap,
        dropout_rate=options.dropout_rate,
    )
