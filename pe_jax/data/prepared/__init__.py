"""Prepared sets: dividing documents into splits, writing them, and serving and mixing what was written."""
