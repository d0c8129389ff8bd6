"""Reading text, tokenising it, and serving the prepared result."""

from pe_jax.data import syntax

__all__ = ["syntax"]
