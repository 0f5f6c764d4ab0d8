"""HTML reports for `inspect`, and matplotlib plots for the probes."""

from gatework.report.inspection import inspect
from gatework.report.plots import plot, save_plot

__all__ = ["inspect", "plot", "save_plot"]
