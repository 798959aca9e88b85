"""A model as a small C library that needs nothing. docs/standalone.md describes it."""
