"""What every other folder may use: errors, files, progress and small helpers."""
