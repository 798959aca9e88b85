"""What a Cortex-M multiplies with."""
