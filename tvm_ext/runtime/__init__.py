"""A compiled model: running, saving, explaining and exporting it."""
