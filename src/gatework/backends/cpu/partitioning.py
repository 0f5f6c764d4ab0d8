"""Partition tasks among a team of threads, and insert the barriers that their dependences need."""

import functools
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from gatework.compiler.ir.graph import REDUCTIONS
from gatework.compiler.ir.loop_ir import (
    READ_OPS,
    WRITE_OPS,
    Buffer,
    BufferSlice,
    Matmul,
    Plan,
    PointwiseLoop,
    Task,
)


class _Access(NamedTuple):
    buffer_slice: BufferSlice
    scope: str  # a thread accesses its partition of the "columns" or of the "rows", or "all"
    writes: bool


class PartitionedTask(NamedTuple):
    """A task and how a team partitions it."""

    task: Task
    needs_barrier: bool  # before the task
    by_rows: bool
    segments: tuple[BufferSlice, ...]  # of a matmul's target, each partitioned like the loop that reads it


def get_partition(size: int, thread_index: int, thread_count: int, alignment: int) -> tuple[int, int]:
    """Return the (offset, length) of `range(size)` assigned to `thread_index`.

    Boundaries are multiples of `alignment`, clamped to `size`; `length` can be 0.
    """
    block_count = -(-size // alignment)
    start, stop = (
        min(size, -(-block_count * index // thread_count) * alignment)
        for index in (thread_index, thread_index + 1)
    )
    return start, stop - start


@functools.lru_cache(maxsize=256)
def partition_plan(plan: Plan) -> tuple[list[PartitionedTask], list[PartitionedTask], list[PartitionedTask]]:
    """Partition the three phases. The caller must insert a barrier between phases."""
    return (
        _partition_phase(plan, plan.prologue, False),
        _partition_phase(plan, plan.loop, True),
        _partition_phase(plan, plan.epilogue, False),
    )


def _partition_phase(plan: Plan, tasks: Sequence[Task], repeats: bool) -> list[PartitionedTask]:
    reducing = _mark_reducing_tasks(tasks)
    partitioned = [
        PartitionedTask(
            task, False, rows, _split_matmul_target(plan, task.target) if isinstance(task, Matmul) else ()
        )
        for task, rows in zip(tasks, reducing)
    ]
    pending: list[_Access] = []
    for _ in range(3 if repeats else 1):  # a step can conflict with the next two, as state blocks alternate
        for index, item in enumerate(partitioned):
            accesses = list(_iterate_accesses(item))
            if item.needs_barrier or any(_has_conflict(old, new) for old in pending for new in accesses):
                partitioned[index], pending = item._replace(needs_barrier=True), []
            pending += accesses
        pending = [
            _advance_step(access) for access in pending if _is_reused(plan, access.buffer_slice.buffer)
        ]
    return partitioned


def _mark_reducing_tasks(tasks: Sequence[Task]) -> list[bool]:
    """Return for each task whether it is in a run of pointwise loops that needs whole rows."""
    runs: list[list[Task]] = []
    for task in tasks:
        if runs and isinstance(task, PointwiseLoop) and isinstance(runs[-1][0], PointwiseLoop):
            runs[-1].append(task)
        else:
            runs.append([task])
    return [
        any(
            task.index_maps or any(inst.op in REDUCTIONS for inst in task.code)
            for task in run
            if isinstance(task, PointwiseLoop)
        )
        for run in runs
        for _ in run
    ]


def _split_matmul_target(plan: Plan, target: BufferSlice) -> tuple[BufferSlice, ...]:
    aliases = (
        {target.buffer, target.buffer._replace(kind="state")}
        if target.buffer.kind == "next"
        else {target.buffer}
    )
    loops = [task for task in plan.loop if isinstance(task, PointwiseLoop)]
    spans = sorted({(s.start, s.width) for loop in loops for s in loop.slices if s.buffer in aliases})
    ends = [0, *(start + width for start, width in spans)]
    tiled = ends == [*(start for start, _ in spans), target.width]
    return tuple(BufferSlice(target.buffer, *span) for span in spans) if tiled else (target,)


def _iterate_accesses(item: PartitionedTask) -> Iterable[_Access]:
    if isinstance(item.task, Matmul):
        yield _Access(item.task.source, "all", False)
        yield from (_Access(segment, "columns", True) for segment in item.segments)
        return
    for inst in item.task.code:
        if inst.op in READ_OPS + WRITE_OPS:
            scope = "rows" if item.by_rows else "all" if inst.op == "load_scalar" else "columns"
            yield _Access(item.task.slices[inst.attr], scope, inst.op in WRITE_OPS)


def _has_conflict(old: _Access, new: _Access) -> bool:
    a, b = old.buffer_slice, new.buffer_slice
    overlap = a.buffer == b.buffer and a.start < b.start + b.width and b.start < a.start + a.width
    same_thread = old.scope == new.scope and (old.scope == "rows" or (old.scope == "columns" and a == b))
    return overlap and (old.writes or new.writes) and not same_thread


def _is_reused(plan: Plan, buffer: Buffer) -> bool:
    """Return whether a later step accesses the same memory."""
    return buffer.kind in ("state", "next") or buffer in plan.step_buffers


def _advance_step(access: _Access) -> _Access:
    buffer = access.buffer_slice.buffer
    buffer = buffer._replace(kind={"state": "next", "next": "state"}.get(buffer.kind, buffer.kind))
    scope = "all" if access.scope == "rows" else access.scope  # the number of rows may change
    return _Access(access.buffer_slice._replace(buffer=buffer), scope, access.writes)
