"""The attention function and its implementations."""
