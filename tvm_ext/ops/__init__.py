"""Operators that Relax lacks, as portable PrimFuncs for the frontends to emit."""
