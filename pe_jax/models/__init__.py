"""Flax NNX blocks and models, and the table that shards them."""
