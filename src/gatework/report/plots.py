"""A probe's result as a matplotlib figure."""

import io
from itertools import cycle
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from gatework.errors import import_optional
from gatework.report.charts import LINE_COLORS
from gatework.report.files import PLOT_SIGNATURE, OutputPath, validate_plot_path
from gatework.store import write_output

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from gatework.probes import Panel, Result

_STYLE = {
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.titlelocation": "left",
    "axes.titleweight": "bold",
    "axes.titlesize": 10,
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.color": "#e8e8e8",
    "legend.frameon": False,
    "svg.fonttype": "none",  # Text elements are smaller than glyph paths.
    "svg.hashsalt": PLOT_SIGNATURE,  # Makes the output deterministic.
}
_MIN_LOG_Y = 1e-20


def plot(result: "Result") -> "Figure":
    """Return a matplotlib figure with one subplot per panel of a probe's `result`.

    A line is the median over seeds, a band their range, and a dot one seed.

    Raises:
        InputError: matplotlib is not installed.
    """
    with import_optional("matplotlib", "plots").rc_context(_STYLE):
        from matplotlib.figure import Figure

        figure = Figure((4.4 * len(result.panels), 3.3), layout="constrained")
        for axes, panel in zip(figure.subplots(1, len(result.panels), squeeze=False)[0], result.panels):
            axes.set_title(panel.title)
            (_draw_line_plot if len(panel.x) else _draw_strip_plot)(axes, panel)
    return figure


def save_plot(result: "Result", path: OutputPath) -> None:
    """Write `plot(result)` to `path`, as SVG or PNG according to its suffix.

    Raises:
        StoreError: `path` has another suffix, is not writable, or is an existing file other than a plot.
    """
    validate_plot_path(path)
    data, suffix = io.BytesIO(), Path(path).suffix.lower()[1:]
    with import_optional("matplotlib", "plots").rc_context(_STYLE):
        plot(result).savefig(data, format=suffix, dpi=150, metadata={"Title": PLOT_SIGNATURE, "Date": None})
    write_output(Path(path), data.getvalue())


def _draw_line_plot(axes: Any, panel: "Panel") -> None:
    marker = "o" if len(panel.x) < 12 else ""
    styles = cycle(["-", "--", "-.", ":"])
    for (name, values), color, style in zip(panel.values.items(), cycle(LINE_COLORS), styles):
        label = " " * name.startswith("_") + name  # The legend omits labels that start with `_`.
        axes.plot(panel.x, np.median(values, 0), style + marker, color=color, label=label, markersize=4)
        band = np.array([panel.x, values.min(0), values.max(0)])[:, :: max(1, len(panel.x) // 20)]
        axes.fill_between(*band, color=color, alpha=0.15, linewidth=0)
    axes.set(xlabel=panel.x_label, ylabel=panel.y_label, xscale="log" if panel.log_x else "linear")
    if panel.log_y:
        axes.set_yscale("log")
        maximum = max(np.nan_to_num(values, posinf=0).max() for values in panel.values.values())
        axes.set_ylim(max(axes.get_ylim()[0], _MIN_LOG_Y), 5 * maximum or None)
    if marker:
        axes.set_xticks(list(panel.x), [f"{x:g}" for x in panel.x])
    axes.minorticks_off()
    axes.legend()


def _draw_strip_plot(axes: Any, panel: "Panel") -> None:
    for row, values in enumerate(panel.values.values()):
        offsets = np.linspace(-0.3, 0.3, len(values) + 2)[1:-1]  # Separates equal values.
        axes.plot(values, row + offsets, "o", color=LINE_COLORS[0], alpha=0.7, markersize=4)
    axes.set_yticks(range(len(panel.values)), list(panel.values))
    axes.set(xlabel=panel.y_label, ylim=(len(panel.values) - 0.5, -0.5))
    if panel.ticks:
        axes.set_xscale("symlog", linthresh=min(filter(None, panel.ticks)), base=2)
        axes.set_xticks(list(panel.ticks), [f"{tick:g}" for tick in panel.ticks])
        axes.set_xlim(-0.3 * min(filter(None, panel.ticks)), 1.3 * max(panel.ticks))
        axes.minorticks_off()
