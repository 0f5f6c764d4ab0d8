"""Time layers against other libraries and hardware limits: `python -m benchmarks.layers --help`."""
