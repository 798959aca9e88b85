"""Templates for any CPU with vectors. x86/ and arm/ say how a register tile is best run."""
