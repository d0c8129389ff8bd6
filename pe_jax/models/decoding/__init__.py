"""Reading through a cache, and choosing tokens."""
