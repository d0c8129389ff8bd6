"""Writes the modelling file of an export: a fixed decoder, and torch that is generated from the hooks."""
