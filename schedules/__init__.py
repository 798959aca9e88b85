"""Compute and schedule templates, by hardware. They know nothing of graphs, files or tuning."""
