"""The Jinja environment and the functions that the templates call."""

import math
import re
from collections.abc import Iterator
from typing import Any

import numpy as np
from jinja2 import Environment, PackageLoader, StrictUndefined

from gatework.report.charts import MAX_TOKEN_LABELS, Chart, make_chart
from gatework.report.files import PAGE_SIGNATURE
from gatework.report.heatmaps import Heatmap, make_heatmaps
from gatework.text import escape_control_characters
from gatework.training.cell_registry import is_custom_cell

_MAX_DECADES = 12  # on the gradient axis
_VISIBLE_SYMBOLS = {"\n": "↵", " ": "␣", "\t": "⇥", "": "…"}
_SCRIPTS = {"ja": "[\u3040-\u30ff]", "ko": "[\uac00-\ud7af]", "zh": "[\u4e00-\u9fff]"}


def shade_tokens(tokens: list[str], values: np.ndarray, max_limit: float) -> Iterator[tuple[int, float, int]]:
    """Yield each non-empty token's index, value and shade in [-9, 9], saturating by `max_limit`.

    A multi-byte character gets the sum of its bytes' values.
    """
    indices = np.flatnonzero([bool(token) for token in tokens])
    sums = np.diff(np.nan_to_num(values).cumsum()[indices], prepend=0)
    limit = min(np.quantile(np.abs(sums), 0.995), max_limit) or 1
    return zip(indices.tolist(), sums.tolist(), (9 * sums / limit).clip(-9, 9).round().astype(int).tolist())


def format_token(token: str) -> str:
    return _VISIBLE_SYMBOLS.get(token, token)


def detect_language(texts: list[str]) -> str:
    """Return the `lang` attribute, from which a browser selects Chinese, Japanese or Korean glyphs."""
    text = "".join(texts)
    return next((code for code, script in _SCRIPTS.items() if re.search(script, text)), "")


def compute_bar_widths(values: np.ndarray) -> list[int]:
    """Return each magnitude as a percentage of the largest."""
    magnitudes = np.abs(np.nan_to_num(values))
    return (100 * (magnitudes / (magnitudes.max() or 1))).round().astype(int).tolist()


def compute_log_axis(values: np.ndarray) -> tuple[np.ndarray, list[str]]:
    """Return heights in [0, 1] on a logarithmic axis, and the tick labels from the top."""
    with np.errstate(divide="ignore"):
        logs = np.log10(np.nan_to_num(values))
    finite = logs[np.isfinite(logs)] if np.isfinite(logs).any() else np.zeros(1)
    top = math.ceil(finite.max())
    span = min(max(1, top - math.floor(finite.min())), _MAX_DECADES)
    step = math.ceil(span / 4)
    span = step * math.ceil(span / step)
    return (1 + (logs - top) / span).clip(0, 1), [f"1e{top - i}" for i in range(0, span + 1, step)]


def make_gradient_chart(result: Any, at: int | None = None) -> Chart:
    """Plot all tokens, or those before token `at` (1-based) back to where the gradient leaves the axis."""
    heights, ticks = compute_log_axis(result.gradient)
    span = slice(max(0, int((heights > 0).argmax()) - 3), at - 1) if at else slice(None)
    return make_chart({"gradient": heights[span]}, ticks, _make_x_labels(result.tokens, span))


def make_gate_chart(result: Any, heatmaps: list[Heatmap]) -> Chart:
    means = {heatmap.title: heatmap.gate_mean for heatmap in heatmaps if heatmap.gate_mean is not None}
    return make_chart(means, ["1", "0.5", "0"], _make_x_labels(result.tokens, slice(None)))


def make_all_heatmaps(result: Any) -> list[list[Heatmap]]:
    is_builtin = not is_custom_cell(result.cell)
    return [make_heatmaps(trace.steps, is_builtin, len(result.lanes)) for trace in result.lanes]


def _make_x_labels(tokens: list[str], span: slice) -> list[str]:
    indices = range(len(tokens))[span]
    return [format_token(tokens[i]) if len(indices) <= MAX_TOKEN_LABELS else f"{i + 1:,}" for i in indices]


ENVIRONMENT = Environment(
    loader=PackageLoader("gatework.report"),
    autoescape=True,
    undefined=StrictUndefined,
    # Autoescaping handles markup, but not control characters.
    finalize=lambda value: escape_control_characters(value, keep="\t\n") if type(value) is str else value,
    trim_blocks=True,
    lstrip_blocks=True,
)
_FUNCTIONS: list[Any] = [shade_tokens, format_token, detect_language, compute_bar_widths, compute_log_axis]
_FUNCTIONS += [make_gradient_chart, make_gate_chart, make_all_heatmaps, zip]
ENVIRONMENT.globals |= {f.__name__: f for f in _FUNCTIONS} | {"signature": PAGE_SIGNATURE}
