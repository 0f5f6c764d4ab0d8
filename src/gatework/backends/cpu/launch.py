"""Launch one pass of compiled code on torch's OpenMP pool."""

import ctypes
import functools
from array import array
from collections.abc import Callable, Iterable
from operator import sub

from gatework.backends.batch_layout import BatchLayout
from gatework.backends.cpu import allocator, threads
from gatework.backends.cpu.abi import SAVED, Call, Job
from gatework.backends.cpu.cost_model import (
    Schedule,
    round_to_bucket,
)
from gatework.backends.cpu.driver import emit_driver
from gatework.backends.cpu.instructions import get_instruction_stream
from gatework.backends.cpu.jit import get_function_address
from gatework.backends.cpu.workspace import PassConfig

_PARALLEL, _TOO_FEW_THREADS = map(Call._fields.index, ("parallel", "too_few_threads"))


@functools.cache
def _load_entry_point() -> tuple[int, Callable[[int], None]]:
    address = get_function_address("enter", emit_driver)
    return address, ctypes.CFUNCTYPE(None, ctypes.c_void_p)(address)


class Launcher:
    """One pass, bound to a batch layout and a schedule."""

    def __init__(
        self, config: PassConfig, layout: BatchLayout, schedule: Schedule, thread_count: int
    ) -> None:
        self.config, self.layout, self.schedule = config, layout, schedule
        self.group_offsets = group_offsets = array("q", layout.partition_rows(schedule.group_count))
        if len(group_offsets) <= schedule.group_count:
            schedule = schedule._replace(group_count=len(group_offsets) - 1)
        self.instructions = instructions = get_instruction_stream(
            config, schedule, round_to_bucket(max(map(sub, group_offsets[1:], group_offsets)))
        )
        self.workspace_layout = instructions.workspace
        self.pool = (
            threads.load_thread_pool()
            if thread_count > 1 and self.workspace_layout.worker_count > 1
            else None
        )
        self.index_arrays, addresses = layout.index_arrays
        job = Job(
            instructions.workers,
            self.workspace_layout.worker_count,
            self.workspace_layout.worker_count if schedule.team_size > 1 else 1,
            instructions.has_reduction,
            layout.step_count,
            layout.batch_size,
            layout.token_count + layout.batch_size,
            schedule.chunk_size,
            *addresses,
            group_offsets.buffer_info()[0],
            *(self.pool.functions if self.pool else (0, 0, 0)),
        )
        self.job = array("q", job)
        self.call_header = Call(self.job.buffer_info()[0], False, False, False)
        self.entry, self.run_serial = _load_entry_point()

    def __call__(self, saved: int, pointers: Iterable[int]) -> None:
        workspace = allocator.acquire_block(self.workspace_layout.size)
        self.run_call(array("q", (*self.call_header, 0, workspace.address, saved, *pointers)), workspace)
        allocator.release_block(workspace)

    def run_call(self, call: array, workspace: allocator.Block) -> bool:
        """Run `call`; return whether it used `workspace`, which then holds the packed weights."""
        address = call.buffer_info()[0]
        if self.pool or self.instructions.has_reduction:
            ctypes.memset(workspace.address, 0, self.workspace_layout.counter_bytes)
        call[_PARALLEL] = parallel = (
            self.pool is not None and (thread_count := threads.get_thread_count()) > 1
        )
        if self.pool and parallel:
            # Always request torch's thread count: libgomp terminates the threads beyond a smaller one.
            self.pool.run_parallel(self.entry, address, thread_count, 0)
        else:
            self.run_serial(address)
        if not call[_TOO_FEW_THREADS]:
            return True
        call[_TOO_FEW_THREADS] = False
        saved, *pointers = call[len(Call._fields) + SAVED :]
        self.barrier_free_launcher(saved, pointers)
        return False

    @functools.cached_property
    def barrier_free_launcher(self) -> "Launcher":
        return Launcher(
            self.config, self.layout, self.schedule._replace(team_size=1), threads.get_thread_count()
        )
