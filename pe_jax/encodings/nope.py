"""No positional encoding."""

import dataclasses

from pe_jax.encodings.base import Encoding


@dataclasses.dataclass(frozen=True)
class NoPE(Encoding):
    """No encoding: a causal mask is the only source of order (Haviv et al. 2022, arXiv 2203.16634)."""
