"""Emit the one GEMM kernel that serves every cell, pass and size."""

from llvmlite import ir

from gatework.backends.cpu import amx
from gatework.backends.cpu.abi import (
    WORKSPACE,
    AccumulateMode,
    Frame,
    GemmArgs,
    InstructionHeader,
    PackingMode,
    PrefetchTarget,
    RowSelection,
    load_slot,
    resolve_address,
)
from gatework.backends.cpu.encodings import Encoding
from gatework.backends.cpu.microkernels import (
    MicrokernelArgs,
    emit_amx_kernel,
    emit_dot_kernel,
    emit_outer_kernel,
)
from gatework.backends.cpu.packing import emit_left_converters, emit_right_packers
from gatework.backends.cpu.target import CACHE_LINE_BYTES, Target
from gatework.backends.llvm.ir_builder import (
    FLOAT_BYTES,
    PTR,
    FunctionBuilder,
    Int,
    Integer,
    Struct,
    Variable,
    sizeof,
)

_FLOATS_PER_CALL = 1 << 14  # floats of b per microkernel call, when one panel is too little work for a call


def emit_gemm(target: Target, encoding: Encoding) -> ir.Module:
    module = ir.Module()
    (max_rows, max_vectors), vector_width, panel_width = (
        encoding.tile_shape,
        encoding.vector_width,
        encoding.panel_width,
    )
    table = _emit_microkernel_table(module, encoding)
    pack, pack_transposed = emit_right_packers(module, encoding)

    code = FunctionBuilder(module, "gemm", 2, exported=True)
    args, frame = (Struct(code.args[0] + sizeof(InstructionHeader), GemmArgs), Struct(code.args[1], Frame))
    (a, _), (b, b_stride), (c, c_stride) = (
        _resolve_first_row(frame, address) for address in (args.a, args.b, args.c)
    )
    all_rows, depth = (size.equals(0).select(frame.last, size) for size in (args.rows, args.depth))
    repeats_row = args.row_selection.equals(RowSelection.DISTINCT)
    max_selected = repeats_row.select(frame.previous_rows + 1, frame.next_rows)
    rows = args.row_selection.equals(RowSelection.ALL).select(all_rows, all_rows.minimum(max_selected))
    columns = args.columns
    block = args.block_depth
    transposed = args.b_transposed > 0
    descending = args.descending > 0
    keeps_panels, unpacked = args.packing >= PackingMode.PER_MATMUL, args.packing.equals(PackingMode.UNPACKED)
    accumulates = args.accumulate.equals(AccumulateMode.ALWAYS) | (
        args.accumulate.equals(AccumulateMode.UNLESS_FIRST_RUN) & frame.is_first_run.equals(0)
    )
    repacks = args.packing.equals(PackingMode.PER_MATMUL) | (frame.is_first_run > 0)
    workspace = load_slot(frame, WORKSPACE)
    row_bytes = (columns + vector_width - 1 & -vector_width) * FLOAT_BYTES
    last_k, panel_count = (depth - 1) // block * block, (columns + panel_width - 1) // panel_width
    prefetch, stride = Variable(frame.prefetch), Variable(code.int(0))

    def set_prefetch(start: Int, size: Integer, tiles: Int, depth: Int) -> None:
        prefetch.set(start)
        stride.set((code.int(size) // (tiles * depth) + 1).minimum(CACHE_LINE_BYTES))

    with code.if_then(args.prefetch.equals(PrefetchTarget.SAVED) & (rows > 0)):
        tiles = (rows + max_rows - 1) // max_rows * panel_count
        set_prefetch(frame.prefetch, frame.prefetch_size * encoding.depth, tiles, depth)

    if encoding.depth > 1:
        _emit_left_conversion(encoding, args, a, rows, depth, workspace + args.converted_offset)
    if encoding.tile_instruction:
        amx.emit_configure(code)

    with code.for_range(0, rows, args.block_rows) as row, code.for_range(0, depth, block) as k_done:
        height, k = (rows - row).minimum(args.block_rows), descending.select(last_k - k_done, k_done)
        # Use tiles of nearly equal height: a last tile of one row would leave the FMA units idle.
        count = (height + max_rows - 1) // max_rows
        tile_rows = height // count
        tall_count = height - tile_rows * count
        block_depth = (depth - k).minimum(block)
        depth_words = encoding.count_words(block_depth)
        panel_rows = depth_words + encoding.scale_words
        block_offset = k // block * (encoding.count_words(block) + encoding.scale_words) * row_bytes
        left = a + row * args.a_row_stride + k * args.a_depth_stride, args.a_row_stride, args.a_depth_stride
        with code.if_then(args.prefetch.equals(PrefetchTarget.RESULT)):
            set_prefetch(c + (row + height) * c_stride, height * c_stride, count * panel_count, depth_words)
        if encoding.depth > 1:
            start = args.converted_offset + k // block * encoding.count_left_words(block) * FLOAT_BYTES
            left = workspace + start + row * args.converted_stride, args.converted_stride, FLOAT_BYTES

        is_packed = keeps_panels.select(repacks.equals(0) | (row > 0), unpacked)
        merges = is_packed & count.equals(1) & args.prefetch.not_equals(PrefetchTarget.PANEL)
        max_width = merges.select(code.int(_FLOATS_PER_CALL) // block_depth & -panel_width, 0).maximum(
            panel_width
        )
        remaining = Variable(columns)
        with code.while_loop(lambda: remaining.get() > 0):
            full_width, part = remaining.get() & -panel_width, remaining.get() & panel_width - 1
            width = descending.select(part > 0, full_width.equals(0)).select(
                part, full_width.minimum(max_width)
            )
            column = descending.select(remaining.get() - width, columns - remaining.get())
            remaining.add(0 - width)
            vectors = (width.minimum(panel_width) + vector_width - 1) // vector_width
            column_stride = transposed.select(b_stride, FLOAT_BYTES)
            source = b + column * column_stride + k * transposed.select(FLOAT_BYTES, b_stride)
            # A partial vector is packed, so that no load passes a row's end.
            in_place = unpacked & (transposed | (width & vector_width - 1).equals(0))
            offset = keeps_panels.select(block_offset + column * panel_rows * FLOAT_BYTES, 0)
            panel = workspace + args.packed_offset + offset
            panel_stride = vectors * (vector_width * FLOAT_BYTES)
            with code.if_then(keeps_panels.select(is_packed, in_place).equals(0)):
                pack_function = transposed.select(code.address_of(pack_transposed), code.address_of(pack))
                code.call(
                    pack_function, source, b_stride, block_depth, width, panel, panel_stride, column_stride
                )

            size = panel_rows * (panel_width * FLOAT_BYTES)
            with code.if_then(args.prefetch.equals(PrefetchTarget.PANEL)):
                set_prefetch(descending.select(panel - size, panel + size), size, count, depth_words)
            right_strides = (
                in_place.select(b_stride, panel_stride),
                in_place.select(panel_width * FLOAT_BYTES, size),
            )
            right = in_place.select(source, panel), *right_strides
            stored_width = ((args.has_padding > 0) & in_place.equals(0)).select(
                width + vector_width - 1 & -vector_width, width
            )
            kind = (in_place & transposed).select(0, vectors)
            for tile_count, kernel_rows, skip in (
                (tall_count, tile_rows + 1, 0),
                (count - tall_count, tile_rows, tall_count * (tile_rows + 1)),
            ):
                with code.if_then(tile_count > 0):
                    operands = left[0] + skip * left[1], *left[1:], *right
                    result = c + (row + skip) * c_stride + column * FLOAT_BYTES, c_stride
                    rest = (
                        depth_words,
                        stored_width,
                        (accumulates | (k_done > 0)).select(1, 0),
                        prefetch.get(),
                        stride.get(),
                    )
                    tiles = code.load_word(
                        code.address_of(table), (kernel_rows - 1) * (max_vectors + 1) + kind
                    )
                    code.call(tiles, *MicrokernelArgs(tile_count, *operands, *result, *rest))
                    prefetch.add(
                        (width + panel_width - 1) // panel_width * tile_count * depth_words * stride.get()
                    )
    if encoding.tile_instruction:
        amx.emit_release(code)
    with code.if_then(repeats_row), code.for_range(rows, all_rows) as row:
        _emit_row_copy(c + (rows - 1) * c_stride, c + row * c_stride, columns, vector_width)
    code.finish()
    return module


def _emit_row_copy(source: Int, target: Int, columns: Int, vector_width: int) -> None:
    code, vector_end = source.code, columns & -vector_width
    with code.for_range(0, vector_end * FLOAT_BYTES, vector_width * FLOAT_BYTES) as offset:
        code.store(target, offset, code.load(source, offset, vector_width))
    with code.for_range(vector_end * FLOAT_BYTES, columns * FLOAT_BYTES, FLOAT_BYTES) as offset:
        code.store(target, offset, code.load(source, offset, 1))


def _emit_microkernel_table(module: ir.Module, encoding: Encoding) -> ir.GlobalVariable:
    """Emit the microkernel table: per tile height, the unpacked kernel, then one for each tile width."""
    functions, (max_rows, max_vectors) = [], encoding.tile_shape
    for rows in range(1, max_rows + 1):
        functions.append(
            emit_dot_kernel(module, encoding.vector_width, rows, max_vectors)
            if encoding.depth == 1
            else PTR(None)
        )
        functions += [
            emit_amx_kernel(module, encoding, vectors)
            if encoding.tile_instruction
            else emit_outer_kernel(module, encoding, rows, vectors)
            for vectors in range(1, max_vectors + 1)
        ]
    table = ir.GlobalVariable(module, ir.ArrayType(PTR, len(functions)), "microkernels")
    table.initializer, table.global_constant, table.linkage = table.value_type(functions), True, "internal"
    return table


def _resolve_first_row(frame: Struct, address: Struct) -> tuple[Int, Int]:
    base, stride, cursor = resolve_address(frame, address)
    return base + cursor * stride, stride


def _emit_left_conversion(
    encoding: Encoding, args: Struct, a: Int, rows: Int, depth: Int, target: Int
) -> None:
    """Convert the left operand to rows of words, in which its blocks of depth follow each other."""
    code, block = a.code, args.block_depth
    is_row_major = args.a_depth_stride.equals(FLOAT_BYTES)
    convert = is_row_major.select(*map(code.address_of, emit_left_converters(code.module, encoding)))
    stride = is_row_major.select(args.a_row_stride, args.a_depth_stride)
    with code.if_then(args.is_converted.equals(0)), code.for_range(0, depth, block) as k:
        offset = k // block * encoding.count_left_words(block) * FLOAT_BYTES
        source, block_depth = a + k * args.a_depth_stride, (depth - k).minimum(block)
        code.call(convert, source, stride, block_depth, rows, target + offset, args.converted_stride)
