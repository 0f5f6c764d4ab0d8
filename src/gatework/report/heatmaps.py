"""A layer's states and gates as heatmaps."""

from typing import NamedTuple

import numpy as np

from gatework.report.charts import DIVERGING, SEQUENTIAL, encode_png, quantize_values

_MIN_UNITS, _MAX_UNITS = 8, 48
_MAX_PIXELS_PER_PAGE = 2_500_000

# Titles of the built-in cells' values, in display order.
_GATES = {"f": "Forget gate", "z": "Update gate", "i": "Input gate", "r": "Reset gate", "o": "Output gate"}
_TITLES = _GATES | {"c": "Cell state", "h": "Output"}


class Heatmap(NamedTuple):
    title: str
    pixels: np.ndarray  # (tokens, displayed units)
    hidden_size: int
    low: float
    high: float
    gate_mean: np.ndarray | None  # (tokens,), over all units; None for a state

    @property
    def colormap(self) -> list[str]:
        return DIVERGING if self.low else SEQUENTIAL

    def encode_rows(self, start: int, stop: int) -> str:
        return encode_png(self.pixels[start:stop], self.colormap)


def make_heatmaps(steps: dict[str, np.ndarray], is_builtin: bool, direction_count: int) -> list[Heatmap]:
    """Return one direction's heatmaps. Values of equal width display the same units."""
    names = [name for name in _TITLES if name in steps] if is_builtin else list(steps)
    pixels_per_unit = len(steps[names[0]]) * len(names) * direction_count
    max_units = int(np.clip(_MAX_PIXELS_PER_PAGE // pixels_per_unit, _MIN_UNITS, _MAX_UNITS))
    # Units are ordered by the cell state if there is one, and otherwise by the first value of that width.
    by_width = {steps[name].shape[1]: steps[name] for name in [*reversed(steps), "c"] if name in steps}
    units_by_width = {width: _select_units(state, max_units) for width, state in by_width.items()}

    heatmaps = []
    for name in names:
        width, is_gate = steps[name].shape[1], is_builtin and name in _GATES
        values = np.nan_to_num(steps[name][:, units_by_width[width]], posinf=0, neginf=0)
        high = 1.0 if is_gate else _compute_color_limit(values)
        low = 0 if is_gate or values.min() >= 0 else -high
        title = f"{_TITLES[name]} {name}" if is_builtin else name
        gate_mean = steps[name].mean(1) if is_gate else None
        heatmaps.append(Heatmap(title, quantize_values(values, low, high), width, low, high, gate_mean))
    return heatmaps


def _compute_color_limit(values: np.ndarray) -> float:
    """Use quantiles, so that a few unbounded units do not compress the color range of the others."""
    median, upper = np.quantile(np.abs(values), [0.5, 0.95])
    return float(f"{min(upper, 6 * median or upper):.2g}") or 1.0


def _select_units(state: np.ndarray, max_units: int) -> np.ndarray:
    """Return up to `max_units` evenly spaced units, in ascending order of relative change per step."""
    with np.errstate(all="ignore"):
        order = (np.abs(np.diff(state, axis=0)).sum(0) / np.abs(state).sum(0)).argsort(kind="stable")
    return order[np.linspace(0, len(order) - 1, min(max_units, len(order))).round().astype(int)]
