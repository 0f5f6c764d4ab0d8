"""The cache of traces and compiled calls."""

import os
import threading
from collections.abc import Hashable
from typing import Any

_MAX_KEY_COUNT = 1024  # each length of a `context` adds keys
_MAX_ENTRIES_PER_KEY = 32

# Serializes tracing, which uses process-wide state: `sys.monitoring`, and the objects that it restores.
trace_lock = threading.RLock()
if hasattr(os, "register_at_fork"):  # its owner thread does not exist in the child
    os.register_at_fork(after_in_child=trace_lock._at_fork_reinit)  # type: ignore[attr-defined]


class CompilationCache(dict[Hashable, tuple[Any, ...]]):
    """Maps a guard key to entries, newest first, each of which checks whether it is valid for a call.

    Values are immutable, so readers need no lock. A copy or a pickle of a cache is empty.
    """

    def add_entry(self, key: Hashable, entry: Any) -> None:
        if len(self) >= _MAX_KEY_COUNT:
            self.clear()
        self[key] = (entry, *self.get(key, ()))[:_MAX_ENTRIES_PER_KEY]

    def __reduce__(self) -> tuple[Any, ...]:
        return CompilationCache, ()
