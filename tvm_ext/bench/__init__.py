"""Benchmarks: contestants take turns, each in its own process, and their outputs are checked."""
