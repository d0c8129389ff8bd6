"""Measurements of trained models, and their tables and plots."""
