"""Trace a step function and lower its ATen calls to a graph."""
