"""Code shared by the tools: settings validation, schedules, model loading, cells, devices and torchrun."""

from collections.abc import Callable

ProgressCallback = Callable[[int, int], None]  # (completed steps, total steps)
