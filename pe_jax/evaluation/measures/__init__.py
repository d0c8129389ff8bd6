"""Evaluations that score a model on held-out data or on made-up problems."""
