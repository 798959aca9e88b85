"""What is particular to SSE, AVX2 and AVX-512."""
