"""From a lowered module to machine code that can run and be saved."""
