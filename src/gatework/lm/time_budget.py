"""A run's deadline, checkpoint interval and stop signals. Times are in seconds."""

import math
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

_PROCESS_OVERHEAD = 1.0  # interpreter startup and shutdown, which `start_time` does not cover


class TimeBudget:
    """A limit of `minutes` (0 for none) from `start_time`, a value of `time.monotonic()`."""

    def __init__(self, minutes: float, start_time: float) -> None:
        self.limit, self.start_time = 60 * minutes or math.inf, start_time
        self.durations = {"validation": 0.0, "save": 0.0}  # of each task's last execution
        self.end_times: dict[str, float] = {}
        self.received_signal = 0

    def get_elapsed(self) -> float:
        return time.monotonic() - self.start_time

    def get_remaining(self) -> float:
        """Return the time until the model must be saved."""
        return self.limit - self.get_elapsed() - _PROCESS_OVERHEAD - 2 * self.durations["save"]

    def get_training_time(self) -> float:
        """Return the remaining time, less a reserve for the final validation and for tuning."""
        validation_time = min(3 * self.durations["validation"], 0.1 * self.limit)  # the first one compiles
        return self.get_remaining() - validation_time - min(0.025 * self.limit, 120)

    def should_stop(self) -> bool:
        return bool(self.received_signal) or self.get_remaining() < 0

    @contextmanager
    def time_task(self, task: str) -> Iterator[None]:
        start = self.get_elapsed()
        yield
        self.end_times[task] = self.get_elapsed()
        self.durations[task] = self.end_times[task] - start

    def get_time_since(self, task: str) -> float:
        return self.get_elapsed() - self.end_times.setdefault(task, self.get_elapsed())

    def is_save_due(self) -> bool:
        """Saving takes about 1% of the time, and happens at least every ten minutes."""
        return self.get_time_since("save") > min(max(1, 100 * self.durations["save"]), 600)

    @contextmanager
    def defer_signals(self) -> Iterator[None]:
        """Record SIGINT and SIGTERM in `received_signal`, so that the current step completes."""
        signals = (
            (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
        )
        previous = {s: signal.signal(s, lambda s, _: setattr(self, "received_signal", s)) for s in signals}
        try:
            yield
        finally:
            for signal_number, handler in previous.items():
                signal.signal(signal_number, handler)
