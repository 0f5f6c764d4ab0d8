"""The result of a probe."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np


@dataclass
class Panel:
    """The data of one subplot: a line plot over `x`, or a strip plot of the cases if `x` is empty."""

    title: str
    y_label: str
    values: dict[str, np.ndarray]  # by case: (seeds, len(x)), or (seeds,) in a strip plot
    x_label: str = ""
    x: Sequence[float] = ()
    log_x: bool = False
    log_y: bool = False
    ticks: Sequence[float] = ()  # the possible values in a strip plot, if they are discrete


@dataclass
class Result:
    """A summary table, which `str` formats as Markdown, and the per-seed measurements in `panels`."""

    caption: str
    headings: list[str]
    rows: list[list[str]]
    panels: list[Panel]

    def __str__(self) -> str:
        rows = [self.headings, ["---"] * len(self.headings), *self.rows]
        return "\n".join([self.caption, "", *(f"| {' | '.join(row)} |" for row in rows)])

    _repr_markdown_ = __str__


def format_mean_std(values: np.ndarray) -> str:
    if diverged_count := np.count_nonzero(~np.isfinite(values)):
        return f"{diverged_count} of {len(values)} diverged"
    return f"{values.mean():.3f}" + (f" ± {values.std(ddof=1):.3f}" if len(values) > 1 else "")
