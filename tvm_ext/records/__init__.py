"""Tuning records: their format, the logs that hold them, and the ones in force for a compile."""
