"""What is particular to NEON."""
