"""No positional encoding."""

import dataclasses

from pe_jax.encodings.base import KERNEL_HOOKS, Encoding


@dataclasses.dataclass(frozen=True)
class NoPE(Encoding):
    """No encoding: a causal mask is the only source of order (Haviv et al. 2022, arXiv 2203.16634)."""


def acts_within(encoding: Encoding) -> bool:
    """Whether attention runs any of its hooks."""
    return any(map(encoding.has, ("transform", "attend", "output", *KERNEL_HOOKS)))


def in_attention(encoding: Encoding) -> Encoding:
    """What to give attention: `NoPE` in place of an encoding that does all of its work before attention."""
    acts_before = any(map(encoding.has, ("input", "tag", "value")))
    return NoPE() if acts_before and not acts_within(encoding) else encoding
