"""Emit a pointwise loop: elementwise code and reductions over run-time row counts, sizes and strides."""

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

from llvmlite import ir

from gatework.backends.cpu.abi import (
    ROW_FRACTION_SCALE,
    Address,
    Frame,
    InstructionHeader,
    PointwiseArgs,
    StridedAccess,
    resolve_address,
)
from gatework.backends.cpu.loop_nest import LoopNest
from gatework.backends.cpu.target import Target
from gatework.backends.llvm import vector_math
from gatework.backends.llvm.ir_builder import (
    F32,
    FLOAT_BYTES,
    I32,
    I64,
    WORD_BYTES,
    FunctionBuilder,
    Int,
    Struct,
    Variable,
    Vec,
    sizeof,
)
from gatework.backends.llvm.vector_math import REDUCERS
from gatework.compiler.ir.graph import REDUCTIONS, SCATTERS
from gatework.compiler.ir.loop_ir import WRITE_OPS, Instruction


class _Lanes(NamedTuple):
    """The columns of one vector operation."""

    column: Int
    size: int
    mask: Int | None = None  # of the lanes within the row
    active_count: Int | None = None
    repeated: Int | None = None  # a mask of the lanes whose columns an earlier lane has processed
    upper_column: Int | None = None  # of the upper half of the lanes, if it is not adjacent to the lower


def select_pair_width(
    target: Target, width: int, instructions: tuple[Instruction, ...], nest: LoopNest | None
) -> int:
    """Return the lanes of each of two vectors that may overlap at the end of a row, or 0 to use masks.

    Masked stores are slow, except on AVX-512. A loop that updates memory in place cannot repeat a column.
    """
    loaded = {inst.attr for inst in instructions if inst.op == "load"}
    modes = nest.access_modes if nest else ()
    is_in_place = any(
        inst.attr in loaded if inst.op == "store" else inst.op in SCATTERS and modes[inst.attr] != "broadcast"
        for inst in instructions
    )
    if target.vector_width == 16 or is_in_place or "scalar" in modes:
        return 0
    return min(target.vector_width, 1 << max(0, (width - 1).bit_length() - 1))


def emit_pointwise(
    target: Target,
    pair_width: int,
    instructions: tuple[Instruction, ...],
    indirect: tuple[bool, ...],
    nest: LoopNest | None = None,
) -> ir.Module:
    """Emit the loop. `indirect` tells for each slice whether its rows come from an index array."""
    code = FunctionBuilder(ir.Module(), "pointwise", 2, exported=True)
    fields = Struct(code.args[0] + sizeof(InstructionHeader), PointwiseArgs)
    frame = Struct(code.args[1], Frame)
    addresses = fields.address + sizeof(PointwiseArgs)
    slices = [
        resolve_address(frame, Struct(addresses + i * sizeof(Address), Address)) for i in range(len(indirect))
    ]
    emitter = _RowEmitter(
        code, instructions, pair_width or target.vector_width, fields.width, len(slices), pair_width > 0
    )
    if nest:
        emitter.load_nest(nest, addresses + len(slices) * sizeof(Address))
    count = frame.last - frame.first
    first, last = (frame.first + count * part // ROW_FRACTION_SCALE for part in (fields.first, fields.last))
    with code.for_range(first, last) as row:
        emitter.emit_row(
            [
                base + (code.load_word(cursor, row) if is_indirect else cursor + row) * stride
                for (base, stride, cursor), is_indirect in zip(slices, indirect)
            ]
        )
    code.finish()
    return code.module


class _RowEmitter:
    """Emits the code for one row. A flat loop is a nest with no outer axis and contiguous slices."""

    def __init__(
        self,
        code: FunctionBuilder,
        instructions: tuple[Instruction, ...],
        vector_width: int,
        width: Int,
        slice_count: int,
        is_paired: bool,
    ) -> None:
        self.code, self.instructions, self.vector_width, self.width = code, instructions, vector_width, width
        self.modes, self.is_paired = ("contiguous",) * slice_count, is_paired
        self.accesses: list[StridedAccess] = []
        self.outer_axes: list[list[Int]] = []  # the size, and each slice's stride

    def load_nest(self, nest: LoopNest, address: Int) -> None:
        def load_words(count: int) -> list[Any]:
            nonlocal address
            words = [self.code.load_word(address, index) for index in range(count)]
            address += count * WORD_BYTES
            return words

        self.modes = nest.access_modes
        self.accesses = [StridedAccess(*load_words(len(StridedAccess._fields))) for _ in self.modes]
        self.outer_axes = [load_words(1 + len(self.modes)) for _ in range(nest.outer_axis_count)]

    def emit_row(self, row_addresses: list[Int]) -> None:
        code, scatters = self.code, [inst for inst in self.instructions if inst.op in SCATTERS]
        for inst in scatters:
            for column, size, mask, *_ in self._iterate_vectors(code.int(self.accesses[inst.attr].width)):
                identity = code.constant(REDUCERS[inst.op][0], size)
                code.store(row_addresses[inst.attr], column * FLOAT_BYTES, identity, mask)
        row_totals = self._create_totals([inst for inst in self.instructions if inst.op in REDUCTIONS])
        row_invariants = self._emit_invariants(row_addresses, {}, is_innermost=False)

        with contextlib.ExitStack() as loops:
            addresses = [
                a + access.offset for a, access in zip(row_addresses, self.accesses)
            ] or row_addresses
            for extent, *strides in self.outer_axes:
                index = loops.enter_context(code.for_range(0, extent))
                addresses = [address + index * stride for address, stride in zip(addresses, strides)]
            invariants = self._emit_invariants(addresses, row_invariants, is_innermost=True)
            totals = self._create_totals([inst for inst in scatters if self.modes[inst.attr] == "broadcast"])
            for lanes in self._iterate_pairs() if self.is_paired else self._iterate_vectors(self.width):
                self._emit_vector(addresses, invariants, row_totals | totals, *lanes)
            for inst, total in totals.items():
                combine, address = REDUCERS[inst.op][1], addresses[inst.attr]
                code.store(address, 0, combine(code.load(address, 0, 1), total.get().fold(combine, 1)))
        for inst, total in row_totals.items():
            code.store(row_addresses[inst.attr], 0, total.get().fold(REDUCERS[inst.op][1], 1))

    def _create_totals(self, reductions: list[Instruction]) -> dict[Instruction, Variable[Vec]]:
        return {i: Variable(self.code.constant(REDUCERS[i.op][0], self.vector_width)) for i in reductions}

    def _iterate_vectors(self, width: Int) -> Iterator[_Lanes]:
        """Yield the columns of each piece of code to emit."""
        code, size = self.code, self.vector_width
        vector_end = width & -size
        if "scalar" in self.modes:
            with code.for_range(0, vector_end, size) as column:
                yield _Lanes(column, size)
        else:  # two vectors per iteration, so that their long dependency chains overlap
            with code.for_range(0, unrolled_end := width & -2 * size, 2 * size) as column:
                yield _Lanes(column, 2 * size)
            with code.if_then(unrolled_end < vector_end):
                yield _Lanes(unrolled_end, size)
        with code.if_then(vector_end < width):
            yield _Lanes(
                vector_end, size, code.make_prefix_mask(width - vector_end, size), width - vector_end
            )

    def _iterate_pairs(self) -> Iterator[_Lanes]:
        """Yield one piece of code for the whole row. A vector that would pass its end moves back."""
        code, size = self.code, self.vector_width
        with code.for_range(0, self.width, 2 * size) as start:
            lower, upper = ((start + offset).minimum(self.width - size) for offset in (0, size))
            lower_mask, upper_mask = (
                code.make_prefix_mask(count, size) for count in (start - lower, start + size - upper)
            )
            order = ir.VectorType(I32, 2 * size)([*range(2 * size)])
            repeated = Int(code, code.builder.shuffle_vector(lower_mask.value, upper_mask.value, order))
            yield _Lanes(lower, 2 * size, repeated=repeated, upper_column=upper)

    def _emit_invariants(
        self, addresses: list[Int], known: dict[int, Vec], is_innermost: bool
    ) -> dict[int, Vec]:
        """Emit the instructions that do not vary along the row, or along the vectorized axis."""
        values = dict(known)
        for index, inst in enumerate(self.instructions):
            if index in values:
                continue
            is_broadcast = is_innermost and inst.op == "load" and self.modes[inst.attr] == "broadcast"
            if is_broadcast or inst.op == "load_scalar":
                values[index] = self.code.broadcast(addresses[inst.attr], 0, self.vector_width)
            elif inst.op == "const":
                values[index] = self.code.constant(inst.attr, self.vector_width)
            elif inst.op in vector_math.ELEMENTWISE and all(arg in values for arg in inst.args):
                values[index] = vector_math.ELEMENTWISE[inst.op](*(values[arg] for arg in inst.args))
        return values

    def _emit_vector(
        self,
        addresses: list[Int],
        invariants: dict[int, Vec],
        totals: dict[Instruction, Variable[Vec]],
        column: Int,
        size: int,
        mask: Int | None,
        active_count: Int | None,
        repeated: Int | None,
        upper_column: Int | None,
    ) -> None:
        code, offset = self.code, column * FLOAT_BYTES
        values: dict[int, Vec] = {}
        for index, inst in enumerate(self.instructions):
            args = [values[arg] for arg in inst.args]
            if index in invariants:
                lanes = [lane % self.vector_width for lane in range(size)]
                values[index] = invariants[index].shuffle(invariants[index], lanes)
            elif inst.op != "load" and inst.op not in WRITE_OPS:
                values[index] = vector_math.ELEMENTWISE[inst.op](*args)
            elif inst in totals:
                identity, combine = REDUCERS[inst.op]
                part = mask.select(args[0], identity) if mask else args[0]
                part = repeated.select(identity, part) if repeated else part
                totals[inst].set(combine(totals[inst].get(), part.fold(combine, self.vector_width)))
            elif self.modes[inst.attr] == "scalar":
                values[index] = self._emit_lanes(inst, args, addresses[inst.attr], column, active_count)
            elif upper_column is not None:
                values[index] = self._emit_halves(inst, args, addresses[inst.attr], [column, upper_column])
            elif inst.op == "store":
                code.store(addresses[inst.attr], offset, args[0], mask)
            else:
                values[index] = code.load(addresses[inst.attr], offset, size, mask)
                if inst.op != "load":
                    code.store(
                        addresses[inst.attr], offset, REDUCERS[inst.op][1](values[index], args[0]), mask
                    )

    def _emit_halves(self, inst: Instruction, args: list[Vec], address: Int, columns: list[Int]) -> Vec:
        """Emit a load or a store of two vectors, which start at `columns`."""
        code, size = self.code, self.vector_width
        if inst.op == "load":
            lower, upper = (code.load(address, column * FLOAT_BYTES, size) for column in columns)
            return lower.shuffle(upper, range(2 * size))
        for start, column in zip((0, size), columns):
            code.store(address, column * FLOAT_BYTES, args[0].shuffle(args[0], range(start, start + size)))
        return args[0]

    def _emit_lanes(
        self, inst: Instruction, args: list[Vec], address: Int, column: Int, active_count: Int | None
    ) -> Vec:
        """Emit a strided or indexed access lane by lane, in order, so that a repeated index accumulates."""
        code, builder, access = self.code, self.code.builder, self.accesses[inst.attr]
        result, indices = code.constant(0, self.vector_width).value, None
        if len(args) > (inst.op != "load"):  # the comparisons also replace NaN, whose conversion is undefined
            indices = (args[-1] > 0.0).select((args[-1] < 2.0**30).select(args[-1], 2.0**30), 0.0)
        for lane in range(self.vector_width):
            # The inactive lanes of a load repeat the last active one.
            lane_column = column + (lane if active_count is None else (active_count - 1).minimum(lane))
            pointer = address + lane_column * access.stride
            if indices:
                index = Int(code, builder.fptosi(builder.extract_element(indices.value, I32(lane)), I64))
                pointer += index.minimum(access.max_index) * access.index_stride
            if inst.op == "load":
                result = builder.insert_element(
                    result, builder.load(code.pointer(pointer), typ=F32), I32(lane)
                )
                continue
            with code.if_then(active_count > lane) if active_count and lane else contextlib.nullcontext():
                value = args[0].shuffle(args[0], [lane])
                if inst.op != "store":
                    value = REDUCERS[inst.op][1](code.load(pointer, 0, 1), value)
                code.store(pointer, 0, value)
        return Vec(code, result)
