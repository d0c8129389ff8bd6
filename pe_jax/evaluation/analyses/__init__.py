"""Looks inside a model. Each analysis gives rows, reads through `models.capture`, and has a plot."""
