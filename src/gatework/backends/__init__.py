"""Compile and run plans on hardware. No backend knows a cell by name."""
