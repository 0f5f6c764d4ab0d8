"""The step equations of the built-in cells."""
