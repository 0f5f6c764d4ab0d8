"""Emit the GEMM microkernels, whose accumulators stay in registers. All take `MicrokernelArgs`."""

import itertools
from typing import Any, NamedTuple

from llvmlite import ir

from gatework.backends.cpu import amx
from gatework.backends.cpu.encodings import Avx2Int8, Encoding, Int8
from gatework.backends.cpu.quantization import emit_dequantize
from gatework.backends.cpu.target import CACHE_LINE_BYTES
from gatework.backends.llvm.ir_builder import FLOAT_BYTES, FunctionBuilder, Int, Variable, Vec

_MIN_ACCUMULATORS = 8  # independent accumulators that saturate two FMA units with a latency of four
_LEFT_PREFETCH_DEPTH = 12


class MicrokernelArgs(NamedTuple):
    """`c = a @ b` for `count` tiles per panel of `b`. Strides are in bytes."""

    count: Any
    a: Any
    a_row_stride: Any
    a_depth_stride: Any
    b: Any
    b_stride: Any
    b_panel_stride: Any
    c: Any
    c_stride: Any
    depth: Any  # in words
    columns: Any  # whole panels, or a part of one
    accumulates: Any  # whether to add to c
    prefetch: Any  # address to prefetch during the arithmetic
    prefetch_stride: Any  # for each unit of depth


class _Tile:
    """The multiply-adds of the vectors of `panel` with the broadcast words of the rows `lefts`."""

    def __init__(
        self,
        encoding: Encoding,
        args: MicrokernelArgs,
        lefts: list[Int],
        panel: Int,
        vectors: int,
        prefetch: Variable[Int],
    ) -> None:
        self.encoding, self.args, self.lefts, self.panel, self.prefetch = (
            encoding,
            args,
            lefts,
            panel,
            prefetch,
        )
        self.code, self.vectors, self.vector_width = panel.code, vectors, encoding.vector_width
        self.size = self.vector_width * FLOAT_BYTES
        # Narrow operands are always packed, so their strides are constants.
        self.strides = (
            (args.a_depth_stride, args.b_stride)
            if encoding.depth == 1
            else (FLOAT_BYTES, vectors * self.size)
        )

    def emit_sums(self) -> list[list[Vec]]:
        """Return the vectors of each row, summed over the whole depth."""
        if isinstance(self.encoding, Avx2Int8):
            return self._emit_int16_sums(self.encoding)
        code, depth = self.code, self.args.depth
        unroll = min(4, max(1, _MIN_ACCUMULATORS // (len(self.lefts) * self.vectors)))  # for small tiles
        is_int8 = isinstance(self.encoding, Int8)
        sums, *copies = (self._create_sums(depth + 1 if is_int8 and not i else None) for i in range(unroll))
        unrolled_depth = depth & -unroll
        with code.for_range(0, unrolled_depth, unroll) as k:
            for index, copy in enumerate([sums, *copies]):
                self._accumulate(copy, k, index)
        if copies and self.encoding.alignment % unroll:
            with code.for_range(unrolled_depth, depth) as k:
                self._accumulate(sums, k, 0)
        for copy in copies:
            for total, other in zip(itertools.chain(*sums), itertools.chain(*copy)):
                total.set(self.encoding.add_sums(total.get(), other.get()))
        return [[total.get() for total in row] for row in sums]

    def _emit_int16_sums(self, encoding: Avx2Int8) -> list[list[Vec]]:
        """The int16 sums take all the registers, so the int32 sums are on the stack."""
        code, size, depth = self.code, self.size, self.args.depth
        stack = code.allocate_stack((len(self.lefts) * self.vectors + 1) * size) + size - 1 & -size
        offsets = [
            [(row * self.vectors + v) * size for v in range(self.vectors)] for row in range(len(self.lefts))
        ]
        for offset in itertools.chain(*offsets):
            code.store(stack, offset, code.constant(0, self.vector_width))
        with code.for_range(0, depth // encoding.alignment) as group:
            sums = self._create_sums(depth + 1 + group)
            for index in range(encoding.alignment):
                self._accumulate(sums, group * encoding.alignment, index)
            for offset, part in zip(itertools.chain(*offsets), itertools.chain(*sums)):
                total = code.load(stack, offset, self.vector_width).bits() + encoding.widen_sums(part.get())
                code.store(stack, offset, total.as_floats())
        return [[code.load(stack, offset, self.vector_width) for offset in row] for row in offsets]

    def _create_sums(self, word: Int | None) -> list[list[Variable[Vec]]]:
        """Start from zero, or from the word of each left row at index `word`."""
        code, size = self.code, self.vector_width
        initial = (
            code.broadcast(left, word * FLOAT_BYTES, size) if word else code.constant(0, size)
            for left in self.lefts
        )
        return [[Variable(value) for _ in range(self.vectors)] for value in initial]

    def _accumulate(self, sums: list[list[Variable[Vec]]], k: Int, index: int) -> None:
        code, (a_stride, b_stride) = self.code, self.strides
        address = self.panel + k * b_stride
        rights = [
            code.load(address, index * b_stride + v * self.size, self.vector_width)
            for v in range(self.vectors)
        ]
        for row, totals in zip(self.lefts, sums):
            left = code.broadcast(row, (k + index) * a_stride, self.vector_width)
            for right, total in zip(rights, totals):
                total.set(self.encoding.multiply_add(left, right, total.get()))
        if len(self.lefts) > 2:  # fewer leave no load slot free
            code.prefetch(self.prefetch.get(), 0, level=2)
            self.prefetch.add(self.args.prefetch_stride)
            if self.encoding.depth == 1:  # a weight gradient's `a` has a new cache line at each depth
                code.prefetch(
                    self.lefts[-1] + _LEFT_PREFETCH_DEPTH * a_stride, (k + index) * a_stride, level=1
                )


def emit_outer_kernel(module: ir.Module, encoding: Encoding, rows: int, vectors: int) -> ir.Function:
    """Emit the kernel for a row-major `b`: each broadcast word of `a` multiplies vectors of `b`."""
    code = FunctionBuilder(module, f"outer_product{rows}x{vectors}", len(MicrokernelArgs._fields))
    args, width = MicrokernelArgs(*code.args), vectors * encoding.vector_width
    prefetch = Variable(args.prefetch)
    with (
        code.for_range(0, args.columns, width) as column,
        code.for_range(0, args.count * rows, rows) as first_row,
    ):
        panel = args.b + column // width * args.b_panel_stride
        lefts = [args.a + (first_row + row) * args.a_row_stride for row in range(rows)]
        targets = [args.c + (first_row + row) * args.c_stride + column * FLOAT_BYTES for row in range(rows)]
        for target, offset in itertools.product(targets, range(0, width, encoding.vector_width)):
            code.prefetch(target, offset * FLOAT_BYTES, level=1)
        sums = _Tile(encoding, args, lefts, panel, vectors, prefetch).emit_sums()
        _store_sums(encoding, args, lefts, panel, sums, targets)
    return code.finish()


def emit_amx_kernel(module: ir.Module, encoding: Encoding, vectors: int) -> ir.Function:
    """Emit the kernel for `count` rows and one panel. It reads whole tiles, so `a` has padding rows."""
    code = FunctionBuilder(module, f"tile_product{vectors}", len(MicrokernelArgs._fields))
    args, size = MicrokernelArgs(*code.args), amx.TILE_SIZE
    vector_bytes, prefetch = size * FLOAT_BYTES, Variable(args.prefetch)
    stride = vectors * vector_bytes
    stack = code.allocate_stack((2 * size + 1) * stride) + CACHE_LINE_BYTES - 1 & -CACHE_LINE_BYTES
    with (
        code.for_range(0, args.columns, vectors * size) as column,
        code.for_range(0, args.count, 2 * size) as first_row,
    ):
        panel = args.b + column // (vectors * size) * args.b_panel_stride
        left, row_count = args.a + first_row * args.a_row_stride, (args.count - first_row).minimum(2 * size)
        for is_tall in code.if_else(row_count > size):
            # Tiles 0 to 3 hold the sums, 4 and 5 the left operand, and 6 and 7 the right one.
            positions = [*itertools.product(range(1 + is_tall), range(vectors))]
            for i, j in positions:
                amx.emit_zero(code, 2 * i + j)
            with code.for_range(0, args.depth, size) as k:
                for i, j in positions:
                    if j == 0:
                        address = left + i * size * args.a_row_stride + k * FLOAT_BYTES
                        amx.emit_load(code, 4 + i, address, args.a_row_stride)
                    if i == 0:
                        amx.emit_load(code, 6 + j, panel + k * stride + j * vector_bytes, stride)
                    amx.emit_multiply_add(code, encoding.tile_instruction, 2 * i + j, 4 + i, 6 + j)
                end = prefetch.get() + row_count * size * args.prefetch_stride
                with code.for_range(prefetch.get(), end, CACHE_LINE_BYTES) as line:
                    code.prefetch(line, 0, level=2)
                prefetch.set(end)
            for i, j in positions:
                amx.emit_store(code, 2 * i + j, stack + i * size * stride + j * vector_bytes, stride)
        with code.for_range(0, row_count) as row:
            sums = [code.load(stack + row * stride, j * vector_bytes, size) for j in range(vectors)]
            target = args.c + (first_row + row) * args.c_stride + column * FLOAT_BYTES
            _store_sums(encoding, args, [left + row * args.a_row_stride], panel, [sums], [target])
    return code.finish()


def _store_sums(
    encoding: Encoding,
    args: MicrokernelArgs,
    lefts: list[Int],
    panel: Int,
    sums: list[list[Vec]],
    targets: list[Int],
) -> None:
    """Write each row's `sums`, the products of `lefts` and `panel`, to `targets`."""
    code, vector_width, vectors = panel.code, encoding.vector_width, len(sums[0])
    size, results = vector_width * FLOAT_BYTES, {}
    for row, vector in itertools.product(range(len(sums)), range(vectors)):
        total = sums[row][vector]
        if isinstance(encoding, Int8):
            row_scale = code.broadcast(lefts[row], args.depth * FLOAT_BYTES, vector_width)
            column_scales = code.load(panel + args.depth * (vectors * size), vector * size, vector_width)
            total = emit_dequantize(total.bits(), row_scale, column_scales)
        results[row, vector] = Variable(total)
    last_mask = code.make_prefix_mask(args.columns - (vectors - 1) * vector_width, vector_width)
    with code.if_then(args.accumulates > 0):
        for (row, vector), result in results.items():
            mask = last_mask if vector == vectors - 1 else None
            result.add(code.load(targets[row], vector * size, vector_width, mask))
    for full in code.if_else(args.columns >= vectors * vector_width):  # masked stores are not forwarded
        for (row, vector), result in results.items():
            mask = last_mask if vector == vectors - 1 and not full else None
            code.store(targets[row], vector * size, result.get(), mask)


def emit_dot_kernel(module: ir.Module, vector_width: int, rows: int, vectors: int) -> ir.Function:
    """Emit the kernel for a column-major `b`, as torch stores weights: it vectorizes over the depth.

    Slower than the outer-product kernel, but needs no packing. It takes the whole depth and overwrites `c`.
    """
    code = FunctionBuilder(module, f"dot_product{rows}", len(MicrokernelArgs._fields))
    args = MicrokernelArgs(*code.args)
    tile_columns = max(vectors, min(vector_width, _MIN_ACCUMULATORS >> (rows - 1).bit_length()))
    vector_depth = args.depth & -vector_width
    prefetch_stride = code.int(CACHE_LINE_BYTES) // args.count  # spread over all the tiles of a column
    with (
        code.for_range(0, args.columns, tile_columns) as column,
        code.for_range(0, args.count * rows, rows) as first_row,
    ):
        prefetch = Variable(
            args.b
            + (column + tile_columns) * args.b_stride
            + first_row // rows * (tile_columns * args.b_stride // args.count)
        )
        # Out-of-range columns repeat the last one; their sums are never stored.
        rights = [
            args.b + (column + index).minimum(args.columns - 1) * args.b_stride
            for index in range(tile_columns)
        ]
        lefts = [args.a + (first_row + row) * args.a_row_stride for row in range(rows)]
        sums = [[Variable(code.constant(0, vector_width)) for _ in rights] for _ in lefts]

        def accumulate(offset: Int, mask: Int | None) -> None:
            vectors = [code.load(right, offset, vector_width, mask) for right in rights]
            for left, totals in zip(lefts, sums):
                values = code.load(left, offset, vector_width, mask)
                for vector, total in zip(vectors, totals):
                    total.set(values.fma(vector, total.get()))

        with code.for_range(0, vector_depth * FLOAT_BYTES, vector_width * FLOAT_BYTES) as offset:
            accumulate(offset, None)
            for _ in range(max(1, tile_columns * vector_width * FLOAT_BYTES // CACHE_LINE_BYTES)):
                code.prefetch(prefetch.get(), 0, level=2)
                prefetch.add(prefetch_stride)
        with code.if_then(vector_depth < args.depth):
            accumulate(
                vector_depth * FLOAT_BYTES, code.make_prefix_mask(args.depth - vector_depth, vector_width)
            )
        results = [_sum_horizontally([total.get() for total in totals]) for totals in sums]
        for full in code.if_else(column + tile_columns <= args.columns):
            for row, result in enumerate(results):
                mask = None if full else code.make_prefix_mask(args.columns - column, tile_columns)
                code.store(args.c + (first_row + row) * args.c_stride, column * FLOAT_BYTES, result, mask)
    return code.finish()


def _sum_horizontally(vectors: list[Vec]) -> Vec:
    """Return a vector that holds the horizontal sum of each of `vectors`."""
    count, vector_width, size = len(vectors), vectors[0].vector_width, 1
    while len(vectors) > 1:  # interleave the partial sums of adjacent vectors
        kept = [j + vector_width if j & size else j for j in range(vector_width)]
        moved = [(j ^ size) + vector_width if j & size else j ^ size for j in range(vector_width)]
        vectors = [a.shuffle(b, kept) + a.shuffle(b, moved) for a, b in zip(vectors[::2], vectors[1::2])]
        size *= 2
    return vectors[0].fold(Vec.__add__, count)
