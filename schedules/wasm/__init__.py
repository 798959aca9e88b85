"""What WebAssembly multiplies with."""
