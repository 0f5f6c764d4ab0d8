"""Encode a plan as instruction lists for each thread."""

import functools
import itertools
import math
from array import array
from collections.abc import Iterable, Sequence
from typing import Any

from gatework.backends.cpu import blocking
from gatework.backends.cpu.abi import CURSOR, ROW_FRACTION_SCALE, Address, BarrierArgs, PointwiseArgs, Worker
from gatework.backends.cpu.cost_model import Schedule
from gatework.backends.cpu.driver import emit_driver
from gatework.backends.cpu.gemm_codegen import emit_gemm
from gatework.backends.cpu.jit import get_function_address
from gatework.backends.cpu.loop_nest import plan_loop_nest
from gatework.backends.cpu.partitioning import PartitionedTask, get_partition, partition_plan
from gatework.backends.cpu.pointwise_codegen import emit_pointwise, select_pair_width
from gatework.backends.cpu.target import CACHE_LINE_BYTES, get_host_target
from gatework.backends.cpu.workspace import PassConfig, WorkerContext, Workspace, get_saved_layout
from gatework.backends.llvm.ir_builder import FLOAT_BYTES, WORD_BYTES
from gatework.compiler.ir.loop_ir import Buffer, Instruction, Matmul, PointwiseLoop

EncodedWords = list[int]  # encoded instructions

_COPY = (Instruction("load", (), 0), Instruction("store", (0,), 1))
_CLEAR = (Instruction("const", (), 0.0), Instruction("store", (0,), 0))
_ADD = (
    Instruction("load", (), 0),
    Instruction("load", (), 1),
    Instruction("add", (0, 1)),
    Instruction("store", (2,), 0),
)


class InstructionStream:
    """The instruction lists of a pass, for row groups of up to `row_count` rows."""

    def __init__(self, config: PassConfig, schedule: Schedule, row_count: int) -> None:
        self.workspace = Workspace(config, schedule, row_count)
        self.has_reduction = schedule.group_count > 1 and bool(config.plan.weight_gradients)
        self._lists: list[array] = []
        worker_ids = itertools.product(
            range(len(config.reverse)), range(schedule.group_count), range(schedule.team_size)
        )
        self.workers = self._register_list(
            [
                word
                for worker_id in worker_ids
                for word in self._encode_worker(WorkerContext(self.workspace, *worker_id))
            ]
        )

    def _register_list(self, words: EncodedWords) -> int:
        self._lists.append(array("q", [*words, 0]))
        return self._lists[-1].buffer_info()[0]

    def _encode_worker(self, worker: WorkerContext) -> Worker:
        # Every thread of a team must reach every barrier, even if its partition is empty.
        config, barrier = self.workspace.config, _encode_barrier(worker)
        prologue, loop, epilogue = partition_plan(config.plan)
        initial, reverse = "initial" if config.has_initial else None, config.reverse[worker.direction]
        epilogue_words = barrier + _encode_phase(worker, epilogue) if epilogue else []
        return Worker(
            worker.direction,
            worker.group,
            descending=reverse != (config.mode == "backward"),
            reverse=reverse,
            state_block_rows=self.workspace.row_count,
            saved_stride=get_saved_layout(config.plan)[1],
            token_rows=worker.reserve_private("token rows", self.workspace.token_count * WORD_BYTES),
            empty_rows=self._register_list(
                _encode_state_copies(worker, initial, "final") if config.has_final else []
            ),
            prologue=self._register_list(_encode_phase(worker, prologue) + barrier),
            start_rows=self._register_list(_encode_state_copies(worker, initial, "state") + barrier),
            even_step=self._register_list(_encode_phase(worker, loop, in_loop=True)),
            odd_step=self._register_list(_encode_phase(worker, loop, in_loop=True, descending=True)),
            finish_rows=self._register_list(
                barrier + _encode_state_copies(worker, "next", "final") + barrier if config.has_final else []
            ),
            epilogue=self._register_list(epilogue_words + _encode_weight_gradients(worker) + barrier),
            reduction=self._register_list(_encode_group_reduction(worker)),
        )


get_instruction_stream = functools.lru_cache(maxsize=512)(InstructionStream)


def _encode_instruction(address: int, *args: Any) -> EncodedWords:
    def flatten(record: Any) -> EncodedWords:
        return (
            [word for field in record for word in flatten(field)] if isinstance(record, tuple) else [record]
        )

    words = flatten(args)
    return [address, (2 + len(words)) * WORD_BYTES, *words]


def _encode_barrier(worker: WorkerContext) -> EncodedWords:
    args = BarrierArgs(worker.get_counter_offset(), worker.thread_index, worker.workspace.schedule.team_size)
    return (
        _encode_instruction(get_function_address("barrier", emit_driver), args) if args.team_size > 1 else []
    )


def _encode_gemms(gemms: Iterable[blocking.BlockedGemm]) -> EncodedWords:
    kernels = ((get_function_address("gemm", emit_gemm, encoding), args) for encoding, args in gemms)
    return [word for kernel, args in kernels for word in _encode_instruction(kernel, args)]


def _encode_pointwise(
    worker: WorkerContext,
    code: tuple[Instruction, ...],
    width: int,
    addresses: Sequence[Address],
    by_rows: bool,
    loop: PointwiseLoop | None = None,
) -> EncodedWords:
    indirect = tuple(address.cursor in (CURSOR.tokens, CURSOR.sorted_indices) for address in addresses)
    rows = (
        [
            ROW_FRACTION_SCALE * m // worker.workspace.schedule.team_size
            for m in (worker.thread_index, worker.thread_index + 1)
        ]
        if by_rows
        else []
    )
    nest, width, nest_args = plan_loop_nest(loop) if loop and loop.index_maps else (None, width, ())
    if not width:
        return []
    pair_width = select_pair_width(get_host_target(), width, code, nest)
    kernel = get_function_address("pointwise", emit_pointwise, pair_width, code, indirect, nest)
    return _encode_instruction(kernel, PointwiseArgs(width, *rows), *addresses, nest_args)


def _encode_phase(
    worker: WorkerContext, tasks: Sequence[PartitionedTask], in_loop: bool = False, descending: bool = False
) -> EncodedWords:
    words = []
    for task, needs_barrier, by_rows, segments in tasks:
        words += _encode_barrier(worker) * needs_barrier
        if isinstance(task, Matmul):
            segments = segments if worker.workspace.schedule.team_size > 1 else (task.target,)
            ordered = segments[::-1] if descending else segments
            words += _encode_gemms(blocking.block_matmul(worker, task, ordered, in_loop, descending))
        else:
            start, width = (0, task.width) if by_rows else worker.get_column_partition(task.width)
            addresses = [
                worker.get_slice_address(buffer_slice).offset_by(0, start * (buffer_slice.width > 1))
                for buffer_slice in task.slices
            ]
            words += _encode_pointwise(worker, task.code, width, addresses, by_rows, task)
    return words


def _encode_state_copies(worker: WorkerContext, source: str | None, target: str) -> EncodedWords:
    words, config = [], worker.workspace.config
    for index, width in enumerate(config.plan.state_widths):
        if index in config.plan.context_states and config.mode != "backward":
            continue
        addresses = [
            worker.get_buffer_address(Buffer(kind, index, width)) for kind in (source, target) if kind
        ]
        words += _encode_pointwise(worker, _COPY if source else _CLEAR, width, addresses, by_rows=True)
    return words


def _encode_weight_gradients(worker: WorkerContext) -> EncodedWords:
    words: EncodedWords = []
    written: set[tuple[int, int]] = set()
    for task in worker.workspace.config.plan.weight_gradients:
        accumulate = (task.operand, task.row_offset) in written
        words += _encode_barrier(worker) * (accumulate or not written) + _encode_gemms(
            blocking.block_weight_gradient(worker, task, accumulate)
        )
        written.add((task.operand, task.row_offset))
    return words


def _encode_group_reduction(worker: WorkerContext) -> EncodedWords:
    # Sum in group order, not in completion order, so that the result is deterministic.
    words, config, (group_count, team_size) = [], worker.workspace.config, worker.workspace.schedule[:2]
    for operand, group in itertools.product(
        {task.operand for task in config.plan.weight_gradients}, range(1, group_count)
    ):
        size = math.prod(config.graph.operands[operand])
        start, width = get_partition(
            size,
            worker.group * team_size + worker.thread_index,
            group_count * team_size,
            CACHE_LINE_BYTES // FLOAT_BYTES,
        )
        addresses = [worker.get_gradient_address(operand, g).offset_by(0, start) for g in (0, group)]
        words += _encode_pointwise(worker, _ADD, width, addresses, by_rows=False)
    return words
