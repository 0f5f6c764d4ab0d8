"""The structs that Python writes and kernels read. Every field is a 64-bit word; sizes are in bytes."""

from enum import IntEnum
from typing import NamedTuple

from gatework.backends.llvm.ir_builder import FLOAT_BYTES, Int, Struct, sizeof

COUNTER_STRIDE = 128  # processors fetch cache lines in pairs
ROW_FRACTION_SCALE = 1 << 16  # the denominator of a thread's fraction of the rows


class Cursors(NamedTuple):
    """The first row of the current step, or chunk of steps, in each kind of buffer."""

    fixed: int  # always 0
    chunk: int
    saved: int
    saved_next: int
    state: int  # alternates between two blocks of rows
    state_next: int
    tokens: int  # the last two are addresses of row index arrays, for the caller's tensors
    sorted_indices: int


CURSOR = Cursors(*range(len(Cursors._fields)))  # field indices
NULL_SLOT, WORKSPACE, SAVED, FIRST_TENSOR = range(4)  # the slots of a call


class Address(NamedTuple):
    """Row `r` is at `slots[slot] + offset + (cursors[cursor] + r) * stride`."""

    slot: int
    offset: int
    stride: int = 0
    cursor: int = 0

    def offset_by(self, row: int, column: int) -> "Address":
        return self._replace(offset=self.offset + row * self.stride + column * FLOAT_BYTES)


class Frame(NamedTuple):
    """A thread's mutable state as it iterates over the sequence."""

    cursors: Cursors
    call: int
    first: int  # the range of rows to process
    last: int
    is_first_run: int  # whether this list runs for the first time in the call
    previous_rows: int  # the row counts of the adjacent steps
    next_rows: int
    prefetch: int  # the next step's saved values
    prefetch_size: int


class InstructionHeader(NamedTuple):
    """An instruction runs as `function(instruction, frame)`. A null `function` terminates a list."""

    function: int
    size: int


class PointwiseArgs(NamedTuple):
    """Followed in memory by an `Address` for each slice; in a loop nest, then by the `StridedAccess`es."""

    width: int
    first: int = 0  # this thread's range of rows, over ROW_FRACTION_SCALE
    last: int = ROW_FRACTION_SCALE


class StridedAccess(NamedTuple):
    """One slice of a loop nest. After the last come each outer axis's size and its stride in each slice."""

    offset: int  # of the first element, from the slice's start
    width: int  # of the slice, in floats
    stride: int  # along the vectorized axis
    index_stride: int
    max_index: int


class PackingMode(IntEnum):
    """When a GEMM packs its right operand."""

    UNPACKED = 0  # read it in place
    PER_PANEL = 1  # pack one panel at a time into the same buffer
    PER_MATMUL = 2  # keep all panels for later row blocks
    PER_CALL = 3  # keep all panels from the first run on


class PrefetchTarget(IntEnum):
    """What a GEMM prefetches while it computes."""

    NOTHING = 0
    PANEL = 1
    SAVED = 2
    RESULT = 3  # the next block of rows of c


class AccumulateMode(IntEnum):
    NEVER = 0
    ALWAYS = 1
    UNLESS_FIRST_RUN = 2


class RowSelection(IntEnum):
    """Which of a step's rows a GEMM computes."""

    ALL = 0
    DISTINCT = 1  # the rows that start at this step are all zero in `a`, so one result serves them all
    CONTINUING = 2  # nothing uses the result for the rows that end at this step


class GemmArgs(NamedTuple):
    """`c = a @ b`, or `c += a @ b`. Either `rows` or `depth` is 0, meaning the frame's row count."""

    a: Address
    b: Address
    c: Address
    rows: int
    depth: int
    columns: int
    block_rows: int
    block_depth: int
    a_row_stride: int
    a_depth_stride: int
    b_transposed: int  # whether b's stride steps through columns, not depth
    packing: int
    accumulate: int = AccumulateMode.NEVER
    prefetch: int = PrefetchTarget.NOTHING
    descending: int = False  # whether to start from the last panel
    has_padding: int = False  # whether a row of c may be written up to the end of its last vector
    packed_offset: int = 0  # workspace offset of the packed panels
    converted_offset: int = 0  # workspace offset of `a` in a narrower encoding
    converted_stride: int = 0
    is_converted: int = False  # whether the preceding GEMM has written it
    row_selection: int = RowSelection.ALL


class BarrierArgs(NamedTuple):
    counters: int  # in the workspace
    thread_index: int
    team_size: int


class Worker(NamedTuple):
    """One thread's part of a call: a direction, a row group, and the addresses of its instruction lists."""

    direction: int
    group: int
    descending: int  # whether this pass runs from the last step to the first
    reverse: int  # whether the forward pass does
    state_block_rows: int  # rows in a block of states
    saved_stride: int
    token_rows: int  # workspace offset of its token index array
    empty_rows: int  # for rows of length 0
    prologue: int
    start_rows: int  # for rows whose first step this is
    even_step: int
    odd_step: int  # reads the weights in reverse, starting with those still in cache
    finish_rows: int  # for rows whose last step this was
    epilogue: int
    reduction: int  # sums the groups' weight gradients once all workers have finished


class Job(NamedTuple):
    """The parameters that are constant for all calls with one layout."""

    workers: int
    worker_count: int
    min_thread_count: int  # with fewer, a barrier would deadlock
    has_reduction: int  # whether the `reduction` lists are non-empty
    step_count: int
    batch_size: int
    saved_rows_per_direction: int
    chunk_size: int  # maximum tokens per chunk, unless one step has more
    batch_sizes: int  # the layout's arrays; `batch_sizes` has a 0 on each side
    step_offsets: int
    row_offsets: int
    sorted_indices: int
    group_offsets: int  # each group's first row
    get_thread_index: int  # addresses of OpenMP and libc functions
    get_thread_count: int
    sleep: int  # takes microseconds


class Call(NamedTuple):
    """Followed in memory by the slots: the base addresses that `Address.slot` indexes."""

    job: int
    parallel: int
    packed: int  # whether the workspace still holds the panels of an earlier call
    too_few_threads: int  # set by the kernel


def load_slot(frame: Struct, index: Int | int) -> Int:
    return frame.address.code.load_word(frame.call + sizeof(Call), index)


def resolve_address(frame: Struct, address: Struct) -> tuple[Int, Int, Int]:
    """Emit loads of the base, stride and current cursor of `address`."""
    cursor = frame.address.code.load_word(frame.cursors.address, address.cursor)
    return load_slot(frame, address.slot) + address.offset, address.stride, cursor
