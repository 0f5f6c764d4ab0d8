"""Compile one step of a cell to matmuls and pointwise loops. It knows no hardware and no cell by name."""
