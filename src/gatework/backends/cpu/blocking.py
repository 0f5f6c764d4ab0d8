"""Cache blocking for one thread's part of a GEMM: the packing mode, block sizes and prefetch target."""

from collections.abc import Hashable, Iterator, Sequence

import numpy as np

from gatework.backends.cpu import amx
from gatework.backends.cpu.abi import (
    NULL_SLOT,
    AccumulateMode,
    Address,
    GemmArgs,
    PackingMode,
    PrefetchTarget,
    RowSelection,
)
from gatework.backends.cpu.cost_model import (
    WeightReuse,
    count_weight_bytes,
    select_matmul_encoding,
    should_pack,
)
from gatework.backends.cpu.encodings import Encoding
from gatework.backends.cpu.partitioning import get_partition
from gatework.backends.cpu.target import get_cache_sizes
from gatework.backends.cpu.workspace import PassConfig, WorkerContext, get_row_stride
from gatework.backends.llvm.ir_builder import FLOAT_BYTES
from gatework.compiler.ir.loop_ir import BufferSlice, Matmul, WeightGradient

_BLOCK_ROWS = 192
_GRADIENT_ROWS = 48  # rows written while the next block is prefetched; fewer if the GEMM is store-bound
_MIN_COMPUTE_BOUND_ROWS = 16  # from this many, the hardware prefetcher keeps up with the panels
_PACKING_DEPTH = 32  # packing processes this depth at a time, and may write that far past a panel
_ONE = np.ones(1, dtype=np.float32)

BlockedGemm = tuple[Encoding, GemmArgs]


def block_matmul(
    worker: WorkerContext, task: Matmul, segments: Sequence[BufferSlice], in_loop: bool, descending: bool
) -> Iterator[BlockedGemm]:
    """Yield a GEMM for each of the target's `segments` in which the worker has columns."""
    config, schedule, depth = worker.workspace.config, worker.workspace.schedule, task.source.width
    reuse = schedule.loop_reuse if in_loop else schedule.chunk_reuse
    is_stream = config.mode == "stream"
    encoding = select_matmul_encoding(config.encoding, depth, task.target.width, None if is_stream else reuse)
    packing, blocks = PackingMode.PER_CALL, -(-depth // encoding.block_depth)
    unit = max(_PACKING_DEPTH, encoding.depth * encoding.alignment)
    block = -(-depth // (unit * blocks)) * unit
    if (
        not is_stream
        and encoding.depth == 1
        and not should_pack(config.plan, task, reuse, schedule.team_size)
    ):
        # The hardware prefetcher tracks few streams, and fewer when little of each is read.
        packing, block = PackingMode.UNPACKED, depth if task.transposed else encoding.panel_width // 2
    elif not is_stream and reuse.read_count == 1 and reuse.rows <= _BLOCK_ROWS:
        packing = PackingMode.PER_PANEL

    prefetch = _select_prefetch_target(worker, task, packing, encoding, in_loop)
    a, weight = worker.get_slice_address(task.source), worker.get_weight_address(task.operand)
    partitions = [(segment, *worker.get_column_partition(segment.width)) for segment in segments]
    spans = [
        (segment.start - task.target.start + start, columns)
        for segment, start, columns in partitions
        if columns
    ]
    for index, (start, columns) in enumerate(spans):
        first = task.target.start + start  # the rows of a matmul's buffer are padded to whole cache lines
        args = GemmArgs(
            a=a,
            b=weight.offset_by(task.column_offset + start, task.row_offset)
            if task.transposed
            else weight.offset_by(task.row_offset, task.column_offset + start),
            c=worker.get_slice_address(task.target).offset_by(0, start),
            rows=0,
            depth=depth,
            columns=columns,
            block_rows=_BLOCK_ROWS,
            block_depth=block,
            a_row_stride=a.stride,
            a_depth_stride=FLOAT_BYTES,
            b_transposed=task.transposed,
            packing=packing,
            prefetch=prefetch,
            descending=descending,
            has_padding=first % encoding.vector_width == 0 and first + columns == task.target.buffer.width,
            is_converted=index > 0,
            row_selection=_select_rows(config, task) if in_loop else RowSelection.ALL,
        )
        row_count = worker.workspace.row_count if in_loop else worker.workspace.token_count
        name = args.b, task.transposed, depth, columns, encoding
        yield _reserve_buffers(worker, encoding, args, name, row_count, depth)


def _select_prefetch_target(
    worker: WorkerContext, task: Matmul, packing: PackingMode, encoding: Encoding, in_loop: bool
) -> PrefetchTarget:
    config, schedule = worker.workspace.config, worker.workspace.schedule
    weight_bytes = count_weight_bytes(config.plan.loop if in_loop else config.plan.tasks) // encoding.depth
    exceeds_cache = (
        packing == PackingMode.PER_CALL and weight_bytes > get_cache_sizes()[1] * schedule.team_size
    )
    if (
        in_loop
        and config.mode in ("forward", "backward")
        and schedule.team_size == 1
        and (not exceeds_cache or schedule.loop_reuse.rows >= _MIN_COMPUTE_BOUND_ROWS)
        and task is max(config.plan.loop, key=lambda other: count_weight_bytes((other,)))
    ):
        return PrefetchTarget.SAVED
    return PrefetchTarget.PANEL if exceeds_cache else PrefetchTarget.NOTHING


def _select_rows(config: PassConfig, task: Matmul) -> RowSelection:
    """A zero initial state and an unused final one save a step's matmul, a large part of a short call."""
    if not config.has_final and task in config.plan.state_only_matmuls:
        return RowSelection.CONTINUING
    is_zero_at_start = not config.has_initial and task.source.buffer.kind == "state"
    return RowSelection.DISTINCT if is_zero_at_start else RowSelection.ALL


def block_weight_gradient(
    worker: WorkerContext, task: WeightGradient, accumulate: bool
) -> Iterator[BlockedGemm]:
    """Yield the worker's part of a weight gradient; `accumulate` if an earlier task has written it."""
    b, width = worker.get_slice_address(task.right), task.right.width
    c = worker.get_gradient_address(task.operand, worker.group)._replace(stride=width * FLOAT_BYTES)
    c = c.offset_by(task.row_offset, 0)
    token_count, left_width = worker.workspace.token_count, task.left.width if task.left else 1
    reuse = WeightReuse(1, left_width)
    encoding = select_matmul_encoding(worker.workspace.config.encoding, token_count, width, reuse)
    panel_width = encoding.panel_width
    panel_bytes = encoding.count_words(token_count) * panel_width * FLOAT_BYTES
    cached_columns = get_cache_sizes()[1] // 2 // panel_bytes * panel_width
    if task.left is None:  # a row of ones times the values
        a = Address(NULL_SLOT, _ONE.ctypes.data)
        rows = 1
        packing = PackingMode.UNPACKED
        spans = [worker.get_column_partition(width)]
    else:
        start, rows = worker.get_column_partition(task.left.width)
        a, c = worker.get_slice_address(task.left).offset_by(0, start), c.offset_by(start, 0)
        # Keep as many columns as fit in cache and process a few rows at a time, so c is written in order.
        packing, parts = (
            (PackingMode.PER_MATMUL, -(-width // cached_columns))
            if cached_columns
            else (PackingMode.PER_PANEL, 1)
        )
        spans = [get_partition(width, part, parts, panel_width) for part in range(parts)]
    gradient_rows = min(_GRADIENT_ROWS, max(2 * token_count, 64 // panel_width))
    if encoding.tile_instruction:
        gradient_rows = 2 * amx.TILE_SIZE
    for index, (start, columns) in enumerate(spans):
        args = GemmArgs(
            a=a,
            b=b.offset_by(0, start),
            c=c.offset_by(0, start),
            rows=rows,
            depth=0,
            columns=columns,
            block_rows=gradient_rows if cached_columns else _BLOCK_ROWS,
            block_depth=encoding.block_depth,
            a_row_stride=FLOAT_BYTES,
            a_depth_stride=a.stride,
            b_transposed=False,
            packing=packing,
            accumulate=AccumulateMode.ALWAYS if accumulate else AccumulateMode.UNLESS_FIRST_RUN,
            prefetch=PrefetchTarget.RESULT if packing == PackingMode.PER_MATMUL else PrefetchTarget.NOTHING,
            is_converted=index > 0,
        )
        if rows and columns:
            yield _reserve_buffers(worker, encoding, args, None, rows, token_count)


def _reserve_buffers(
    worker: WorkerContext, encoding: Encoding, args: GemmArgs, name: Hashable, max_rows: int, max_depth: int
) -> BlockedGemm:
    """Reserve workspace for the packed operands. `name` identifies panels that persist."""
    block_count = -(-max_depth // args.block_depth)
    if args.packing == PackingMode.PER_CALL:
        columns = -(-args.columns // encoding.vector_width) * encoding.vector_width
        size = (encoding.count_words(max_depth) + block_count * encoding.scale_words) * columns * FLOAT_BYTES
    elif args.packing == PackingMode.PER_MATMUL:
        name, size = ("panels", encoding), get_cache_sizes()[1] // 2
    else:
        name, size = ("panel", encoding), encoding.block_depth * encoding.panel_width * FLOAT_BYTES
    size += _PACKING_DEPTH * encoding.panel_width * FLOAT_BYTES
    args = args._replace(packed_offset=worker.reserve_private(name, size))
    if encoding.depth > 1:
        stride = get_row_stride(block_count * encoding.count_left_words(args.block_depth))
        size = (max_rows + amx.TILE_SIZE) * stride
        offset = worker.reserve_private(("converted", size.bit_length()), 1 << size.bit_length())
        args = args._replace(converted_offset=offset, converted_stride=stride)
    return encoding, args
