"""The loop IR: one pass over a sequence, in the form that every backend compiles.

A `Plan` has three phases, each a list of matmuls and pointwise loops. The prologue reads no state and the
epilogue writes none, so both can process many steps at once; `loop` runs once per step. A backward pass
is also a `Plan`, whose states are the gradients of the forward states.
"""

import itertools
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from gatework.compiler.ir.index_map import IndexMap


class Buffer(NamedTuple):
    """A matrix with one row per token. `kind` is one of:

    input, output, doutput, dinput   the caller's tensors, accessed only by pointwise loops
    vector                           an operand: the same row for every token
    state, next                      a state before and after the step
    history                          a forward state before the step, read by the backward pass
    context                          a forward state that no step changes: the caller's initial state,
                                     which has one row per sequence; only the step loop reads it
    saved                            written by the forward pass for the backward pass
    temp                             lives within one pass
    """

    kind: str
    id: int  # the index among buffers of this kind
    width: int


class BufferSlice(NamedTuple):
    """A range of a buffer's columns."""

    buffer: Buffer
    start: int
    width: int


class Matmul(NamedTuple):
    """`target = source @ B`, where `B` is a block of `W.T` if `transposed`, else of `W`."""

    target: BufferSlice
    source: BufferSlice
    operand: int
    transposed: bool
    row_offset: int  # the block's first row and column
    column_offset: int


class Instruction(NamedTuple):
    """One SSA instruction of a pointwise loop; `args` are indices of earlier instructions.

    `load` reads `slices[attr]`, and `load_scalar` broadcasts its single value to every column. `store`, `sum`
    and `amax` write their argument, or its reduction, to `slices[attr]`. `const` is the value `attr`. All
    other operations are elementwise, except for `view_sum` and `view_max`: they fill `slices[attr]` with
    their identity, and then reduce each element into the column that the slice's index map selects. If that
    map has an `index_limit`, the last argument of the `load`, `view_sum` or `view_max` is the index.
    """

    op: str
    args: tuple[int, ...] = ()
    attr: Any = None


READ_OPS = ("load", "load_scalar")
WRITE_OPS = ("store", "sum", "amax", "view_sum", "view_max")


class PointwiseLoop(NamedTuple):
    """Elementwise code and reductions over `width` columns of each row. `code` contains no sizes."""

    width: int
    code: tuple[Instruction, ...]
    slices: tuple[BufferSlice, ...]
    # For each slice, its strided addressing, or None if element `i` is column `i`. Empty if all are None.
    index_maps: tuple[IndexMap | None, ...] = ()

    def get_loop_nest(self) -> tuple[tuple[int, ...], list[tuple[int, ...]]]:
        """Return a shape of `width` elements over which each slice is strided, and each slice's strides."""
        maps = [
            m or IndexMap((self.width,), (int(s.width > 1),)) for s, m in zip(self.slices, self.index_maps)
        ]
        sizes = sorted({1, self.width}.union(*(index_map.boundaries for index_map in maps)))
        shape = tuple(outer // inner for inner, outer in itertools.pairwise(sizes))[::-1] or (1,)
        return shape, [index_map.split_strides(shape) for index_map in maps]


class WeightGradient(NamedTuple):
    """Add `left.T @ right` over all tokens to an operand's gradient, or `right.sum(0)` without `left`."""

    operand: int
    left: BufferSlice | None
    right: BufferSlice
    row_offset: int = 0  # the first row of the operand that it updates


Task = Matmul | PointwiseLoop


@dataclass(frozen=True, eq=False)
class Plan:
    state_widths: tuple[int, ...]
    prologue: tuple[Task, ...]
    loop: tuple[Task, ...]
    epilogue: tuple[Task, ...]
    weight_gradients: tuple[WeightGradient, ...]
    saved: tuple[Buffer, ...]  # stored per token for the backward pass, as are the states
    output_indices: frozenset[int]  # the outputs (backward: input gradients) that it writes
    context_states: frozenset[int] = frozenset()  # the forward pass neither copies nor saves them

    @cached_property
    def history_widths(self) -> tuple[int, ...]:
        """The columns saved per token for each state. A context state has one unused column."""
        return tuple(1 if i in self.context_states else width for i, width in enumerate(self.state_widths))

    @cached_property
    def step_buffers(self) -> frozenset[Buffer]:
        """The temporaries that are dead at the end of each step."""
        outside = {
            s.buffer
            for task in self.prologue + self.epilogue + self.weight_gradients
            for s in get_slices(task)
        }
        return (
            frozenset(s.buffer for t in self.loop for s in get_slices(t) if s.buffer.kind == "temp") - outside
        )

    @cached_property
    def state_only_matmuls(self) -> frozenset[Matmul]:
        """The matmuls of the step loop whose results reach nothing but the next states."""
        live: set[Buffer] = set()  # read by a later task that has another result
        matmuls = []
        for task in reversed(self.loop):
            if isinstance(task, Matmul):
                written = {task.target.buffer}
            else:
                written = {task.slices[inst.attr].buffer for inst in task.code if inst.op in WRITE_OPS}
            if any(b in live or not (b.kind == "next" or b in self.step_buffers) for b in written):
                live.update(buffer_slice.buffer for buffer_slice in get_slices(task))
            elif isinstance(task, Matmul):
                matmuls.append(task)
        return frozenset(matmuls)

    @property
    def tasks(self) -> tuple[Task, ...]:
        return self.prologue + self.loop + self.epilogue


def get_slices(task: Task | WeightGradient) -> list[BufferSlice]:
    fields = task.slices if isinstance(task, PointwiseLoop) else task
    return [field for field in fields if isinstance(field, BufferSlice)]
