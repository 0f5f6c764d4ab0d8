"""Run a cell over a sequence: guards, the executable cache, dispatch, autograd and the reference loop."""

from gatework.backends.cpu import fork_detection  # noqa: F401  (its fork handler must precede any fork)
from gatework.runtime.dispatch import allocate_buffer, backend

__all__ = ["allocate_buffer", "backend"]
