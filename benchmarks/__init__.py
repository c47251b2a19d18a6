"""Benchmarks against other optimisation libraries. Run ``python -m benchmarks --help``."""
