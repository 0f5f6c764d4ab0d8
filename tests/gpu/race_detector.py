"""Detect data races and out-of-bounds accesses that Triton's interpreter would not report.

The interpreter runs programs sequentially, and each instruction for all threads at once. This module records
every load and store. Two accesses to one address, of which one is a store, must be in different launches, or
in one program with a barrier between them. Each access must stay in one tensor; temporaries start as NaN.
"""

import numpy as np
from triton.runtime.interpreter import interpreter_builder as builder

from gatework.backends.triton.executor import PassExecutor


class RaceDetector:
    def __init__(self):
        self.address_ranges = None

    def start_launch(self):
        self.other_programs, self.before_barrier, self.since_barrier = (
            {"load": set(), "store": set()} for _ in range(3)
        )

    def start_program(self):
        self.record_barrier()
        for kind, addresses in self.before_barrier.items():
            self.other_programs[kind] |= addresses
            addresses.clear()

    def record_barrier(self):
        for kind, addresses in self.since_barrier.items():
            self.before_barrier[kind] |= addresses
            addresses.clear()

    def record_access(self, kind, pointers, mask):
        addresses = pointers.data[np.broadcast_to(mask.data, pointers.data.shape)].tolist()
        if not addresses or self.address_ranges is None:
            return
        low, high = min(addresses), max(addresses)
        assert any(start <= low and high < stop for start, stop in self.address_ranges), (
            f"a {kind} is out of bounds"
        )
        for earlier in ("store", "load") if kind == "store" else ("store",):
            assert self.since_barrier[earlier].isdisjoint(addresses), (
                f"no barrier between a {earlier} and a {kind}"
            )
            assert self.other_programs[earlier].isdisjoint(addresses), (
                f"a {kind} races with another program's {earlier}"
            )
        self.since_barrier[kind].update(addresses)


def install_race_detector(monkeypatch):
    detector, run, launch = RaceDetector(), PassExecutor.run, PassExecutor._launch

    def add_pre_hook(name, hook):
        original = getattr(builder, name)
        monkeypatch.setattr(
            builder, name, lambda *args, **kwargs: (hook(*args), original(*args, **kwargs))[1]
        )

    add_pre_hook("set_grid_dim", lambda *_: detector.start_launch())
    add_pre_hook("set_grid_idx", lambda *_: detector.start_program())
    add_pre_hook("create_barrier", detector.record_barrier)
    add_pre_hook(
        "create_masked_load", lambda pointers, mask, *_: detector.record_access("load", pointers, mask)
    )
    add_pre_hook(
        "create_masked_store", lambda pointers, _, mask, *__: detector.record_access("store", pointers, mask)
    )

    def checked_run(self, step_table, header, buffer_tensors, *rest):
        tensors = [
            buffer_tensors[buffer][direction]
            for buffer in self.slots
            for direction in range(self.direction_count)
        ]
        assert all(t.is_contiguous() and t.data_ptr() % 16 == 0 for t in tensors)
        for buffer in self.all_buffers:
            if buffer.kind == "temp":
                buffer_tensors[buffer].fill_(float("nan"))
        address_ranges = [(t.data_ptr(), t.data_ptr() + t.nbytes) for t in tensors]
        detector.address_ranges = [
            *address_ranges,
            (header.data_ptr(), header.data_ptr() + header.untyped_storage().nbytes()),
        ]
        try:
            run(self, step_table, header, buffer_tensors, *rest)
        finally:
            detector.address_ranges = None

    def checked_launch(self, source, header, *args, **kwargs):
        detector.address_ranges.append(
            (header.data_ptr(), header.data_ptr() + header.nbytes)
        )  # a CUDA graph has its own header
        launch(self, source, header, *args, **kwargs)

    monkeypatch.setattr(PassExecutor, "run", checked_run)
    monkeypatch.setattr(PassExecutor, "_launch", checked_launch)
