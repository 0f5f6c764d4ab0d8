"""Cells with shaped states in `gw.scan`, a Python loop and `jax.lax.scan`."""
