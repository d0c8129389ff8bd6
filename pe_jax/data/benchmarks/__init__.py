"""Readers of public benchmarks, in the forms that their makers publish."""
