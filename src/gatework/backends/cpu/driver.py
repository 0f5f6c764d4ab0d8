"""Emit the code that every thread runs: the loop over the sequence, and the barrier."""

from collections.abc import Iterator
from contextlib import contextmanager

from llvmlite import ir

from gatework.backends.cpu.abi import (
    COUNTER_STRIDE,
    SAVED,
    WORKSPACE,
    BarrierArgs,
    Call,
    Frame,
    InstructionHeader,
    Job,
    Worker,
    load_slot,
)
from gatework.backends.cpu.target import Target
from gatework.backends.llvm.ir_builder import (
    I32,
    I64,
    WORD_BYTES,
    FunctionBuilder,
    Int,
    Integer,
    Struct,
    Variable,
    sizeof,
)

# Tens of microseconds, after which a waiting thread sleeps. Yielding instead would give a busy process a
# whole time slice at every barrier.
_MAX_SPINS = 4000


def emit_driver(target: Target) -> ir.Module:
    """Emit `enter(call)`, the entry point of each thread, and the `barrier` instruction."""
    module = ir.Module()
    wait, run_instructions = _emit_barrier(module, target), _emit_dispatch_loop(module)
    run_sequence = _emit_sequence_loop(module, run_instructions)

    code = FunctionBuilder(module, "barrier", 2, exported=True)
    args, frame = (Struct(code.args[0] + sizeof(InstructionHeader), BarrierArgs), Struct(code.args[1], Frame))
    code.call(
        wait,
        load_slot(frame, WORKSPACE) + args.counters,
        args.thread_index,
        args.team_size,
        Struct(frame.call, Call).job,
    )
    code.finish()

    code = FunctionBuilder(module, "enter", 1, exported=True)
    call = Struct(code.args[0], Call)
    job, frame = (Struct(call.job, Job), Struct(code.allocate_stack(sizeof(Frame)), Frame))
    frame.call, frame.cursors.fixed = call.address, 0
    thread_index, thread_count = Variable(code.int(0)), Variable(code.int(1))
    with code.if_then(call.parallel > 0):
        thread_index.set(code.call(job.get_thread_index, result=I32))
        thread_count.set(code.call(job.get_thread_count, result=I32))

    def iterate_workers() -> Iterator[Struct]:
        with code.for_range(thread_index.get(), job.worker_count, thread_count.get()) as index:
            yield Struct(job.workers + index * sizeof(Worker), Worker)

    for has_enough_threads in code.if_else(thread_count.get() >= job.min_thread_count):
        if not has_enough_threads:
            call.too_few_threads = 1
            continue
        with _flush_subnormals(code, target):
            for worker in iterate_workers():
                code.call(run_sequence, worker.address, frame.address)
            active = thread_count.get().minimum(job.worker_count)
            with code.if_then((job.has_reduction > 0) & (thread_index.get() < active)):
                code.call(wait, load_slot(frame, WORKSPACE), thread_index.get(), active, job.address)
                for worker in iterate_workers():
                    code.call(run_instructions, worker.reduction, frame.address, 0, 1, 0)
    code.finish()
    return module


def _emit_sequence_loop(module: ir.Module, run_instructions: ir.Function) -> ir.Function:
    """Emit the loop over one row group's steps, one chunk of steps at a time.

    Buffers hold the group's tokens in time order in both directions.
    """
    code = FunctionBuilder(module, "run_sequence", 2)
    worker, frame = Struct(code.args[0], Worker), Struct(code.args[1], Frame)
    call, cursors = Struct(frame.call, Call), frame.cursors
    job = Struct(call.job, Job)
    batch_sizes, first_rank = job.batch_sizes, code.load_word(job.group_offsets, worker.group)
    rows = code.load_word(job.group_offsets, worker.group + 1) - first_rank
    descending, index = worker.descending > 0, load_slot(frame, WORKSPACE) + worker.token_rows
    cursors.sorted_indices = (
        job.sorted_indices + (worker.direction * job.batch_size + first_rank) * WORD_BYTES
    )

    def count_rows(t: Integer) -> Int:
        return (code.load_word(batch_sizes, t) - first_rank).maximum(0).minimum(rows)

    def run_rows(instructions: Int, first: Integer, last: Int, is_first_run: Int | None = None) -> None:
        with code.if_then(last > first):
            flag = (is_first_run & call.packed.equals(0)).select(1, 0) if is_first_run else 0
            code.call(run_instructions, instructions, frame.address, first, last, flag)

    steps, tokens, preceding_tokens, finished_steps, finished_tokens = (
        Variable(code.int(0)) for _ in range(5)
    )
    with code.for_range(0, job.step_count) as t:
        steps.add(count_rows(t).minimum(1))
        tokens.add(count_rows(t))
        preceding_tokens.add(code.load_word(batch_sizes, t).minimum(first_rank))
    # Each group has a spare block of rows for the states after its last step.
    first_saved = (
        worker.direction * job.saved_rows_per_direction
        + preceding_tokens.get()
        + first_rank
        + worker.reverse * rows
    )

    def get_step(iteration: Int) -> Int:
        return descending.select(steps.get() - 1 - iteration, iteration)

    run_rows(worker.empty_rows, count_rows(0), rows)
    with code.while_loop(lambda: finished_steps.get() < steps.get()):
        begin = finished_steps.get()
        end, size = Variable(begin + 1), Variable(count_rows(get_step(begin)))
        with code.while_loop(
            lambda: (
                (end.get() < steps.get()) & (size.get() + count_rows(get_step(end.get())) <= job.chunk_size)
            )
        ):
            size.add(count_rows(get_step(end.get())))
            end.add(1)
        chunk_saved = first_saved + descending.select(
            tokens.get() - finished_tokens.get() - size.get(), finished_tokens.get()
        )

        def set_cursors(token: Integer) -> None:
            cursors.chunk = token
            cursors.saved = chunk_saved + token
            cursors.tokens = index + token * WORD_BYTES

        entry, earliest = Variable(index), descending.select(get_step(end.get() - 1), begin)
        with (
            code.for_range(earliest, earliest + end.get() - begin) as t,
            code.for_range(first_rank, first_rank + count_rows(t)) as rank,
        ):
            code.store_word(
                entry.get(), code.load_word(job.step_offsets, t) + code.load_word(job.row_offsets, rank)
            )
            entry.add(WORD_BYTES)

        set_cursors(0)
        run_rows(worker.prologue, 0, size.get(), begin.equals(0))
        chunk_offset = Variable(code.int(0))
        with code.for_range(begin, end.get()) as iteration:
            current_rows, previous_rows, next_rows = (
                count_rows(get_step(iteration + offset)) for offset in (0, -1, 1)
            )
            set_cursors(descending.select(size.get() - chunk_offset.get() - current_rows, chunk_offset.get()))
            cursors.saved_next = cursors.saved + descending.select(
                0 - current_rows.maximum(next_rows), current_rows
            )
            cursors.state = (iteration & 1) * worker.state_block_rows
            cursors.state_next = (iteration & 1 ^ 1) * worker.state_block_rows
            frame.previous_rows, frame.next_rows = previous_rows, next_rows
            run_rows(worker.start_rows, previous_rows, current_rows)
            frame.prefetch = load_slot(frame, SAVED) + cursors.saved_next * worker.saved_stride
            frame.prefetch_size = next_rows * worker.saved_stride
            run_rows(
                (iteration & 1).equals(0).select(worker.even_step, worker.odd_step),
                0,
                current_rows,
                iteration.equals(0),
            )
            run_rows(worker.finish_rows, next_rows, current_rows)
            chunk_offset.add(current_rows)
        set_cursors(0)
        run_rows(worker.epilogue, 0, size.get(), begin.equals(0))
        finished_steps.set(end.get())
        finished_tokens.add(size.get())
    return code.finish()


def _emit_dispatch_loop(module: ir.Module) -> ir.Function:
    code = FunctionBuilder(module, "run_instructions", 5)
    frame, instruction = Struct(code.args[1], Frame), Variable(code.args[0])
    frame.first, frame.last, frame.is_first_run = code.args[2:]
    with code.while_loop(lambda: Struct(instruction.get(), InstructionHeader).function.not_equals(0)):
        head = Struct(instruction.get(), InstructionHeader)
        code.call(head.function, head.address, frame.address)
        instruction.add(head.size)
    return code.finish()


def _emit_barrier(module: ir.Module, target: Target) -> ir.Function:
    """Emit a barrier: each thread counts its arrivals in its own cache line and polls the other counters."""
    code = FunctionBuilder(module, "wait", 4)
    counters, thread_index, team_size, job = *code.args[:3], Struct(code.args[3], Job)
    arrivals, spins = code.load_word(counters + thread_index * COUNTER_STRIDE) + 1, Variable(code.int(0))
    code.store_release(counters + thread_index * COUNTER_STRIDE, arrivals)
    with (
        code.for_range(0, team_size) as other,
        code.while_loop(lambda: code.load_acquire(counters + other * COUNTER_STRIDE) < arrivals),
    ):
        spins.add(1)
        for should_sleep in code.if_else(spins.get() > _MAX_SPINS):
            if should_sleep:
                code.call(job.sleep, 1, result=I32)
            elif target.is_x86:
                code.intrinsic("llvm.x86.sse2.pause", ir.VoidType())
    return code.finish()


@contextmanager
def _flush_subnormals(code: FunctionBuilder, target: Target) -> Iterator[None]:
    """Flush subnormals to zero: vanishing gradients produce them, and they are slow on many processors."""
    void = ir.VoidType()
    if target.is_x86:
        saved_flags, kernel_flags = code.allocate_stack(WORD_BYTES), code.allocate_stack(WORD_BYTES)
        code.store_word(kernel_flags, 0x9FC0)  # flush results and operands, mask exceptions, round to nearest
        code.intrinsic("llvm.x86.sse.stmxcsr", void, code.pointer(saved_flags))
        code.intrinsic("llvm.x86.sse.ldmxcsr", void, code.pointer(kernel_flags))
        yield
        code.intrinsic("llvm.x86.sse.ldmxcsr", void, code.pointer(saved_flags))
    else:
        previous = code.intrinsic("llvm.aarch64.get.fpcr", I64)
        code.intrinsic("llvm.aarch64.set.fpcr", void, I64(1 << 24))  # flush, round to nearest
        yield
        code.intrinsic("llvm.aarch64.set.fpcr", void, previous)
